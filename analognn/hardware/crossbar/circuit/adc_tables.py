"""ADCs whose thresholds are not evenly spaced."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from analognn._tables import read_points
from analognn.hardware.description import Description, setting
from analognn.kernels import Elementwise, Noise, straight_through

MAX_BITS = 12


@dataclass(frozen=True)
class TableADC(Description):
    """The base of ADCs that are given by their thresholds, for `Crossbar(adc=...)`.

    With b bits there are 2**b - 1 thresholds, in shares of `out_bound`. A sum's code is the number of thresholds below
    it, and code k reads as `out_bound * ((2 * k + 1) / 2**b - 1)`. So zero is not a level.

    Raises:
        ValueError: `TableADC` itself is made, and not a subclass.

    Example:
        >>> isinstance(ann.hardware.SARADC(), ann.hardware.TableADC)
        True
    """

    def check(self) -> None:
        if type(self) is TableADC:
            raise ValueError("TableADC is only a base. Use MeasuredADC, SARADC or a subclass.")

    @property
    def columns_each(self) -> int | None:
        """How many neighbouring columns share one converter. None if all converters are alike."""
        return None

    def check_bits(self, bits: int) -> None:
        """Raise `ValueError` if it cannot have this many bits."""

    def tables(self, bits: int, count: int, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """Give the rising thresholds of several converters.

        Args:
            bits: Of each.
            count: The number of converters.
            draw: `draw(shape)` gives standard normal numbers, which are fixed for one chip.

        Returns:
            `[count, 2**bits - 1]`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class MeasuredADC(TableADC):
    """An ADC from your own measurements, which every column of the chip has.

    Args:
        thresholds: The sums at which the code steps up, in shares of `out_bound`: 2**adc_bits - 1 values from -1 to 1
            that do not fall. Two equal ones are a missing code.

    Raises:
        ValueError: Their number is not one less than a power of two, or they fall or lie outside -1 to 1.
        TypeError: They are not a list of numbers.

    Example:
        >>> chip = ann.hardware.Crossbar(adc_bits=2, adc=ann.hardware.MeasuredADC([-0.45, 0.02, 0.55]))
    """

    thresholds: tuple[float, ...]

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str], *, full_scale: float = 1.0, decimal: str | None = None) -> Self:
        """Read the thresholds from a file, as instruments and spreadsheets save it.

        Args:
            path: A text file of at most 16 MiB with two columns: a code, and the input at which it begins. The codes
                are consecutive whole numbers, in any order. A title and a header are skipped.
            full_scale: The input that stands for `out_bound`, in the file's unit.
            decimal: The decimal mark, "." or ",". It is needed only where the file does not show which it uses.

        Returns:
            The ADC.

        Raises:
            ValueError: A line is not two finite numbers, a code is missing, or the thresholds are not allowed.
            OSError: The file cannot be opened.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("adc.csv").write_text("code,mV\\n1,-90\\n2,4\\n3,110\\n")
            >>> ann.hardware.MeasuredADC.from_csv("adc.csv", full_scale=200)
            MeasuredADC(thresholds=(-0.45, 0.02, 0.55))
        """
        if not 0 < full_scale < math.inf:
            raise ValueError(f"full_scale is {full_scale}. Give the input that stands for out_bound, above 0.")
        codes, thresholds = read_points(path, ("code", "threshold"), decimal)
        try:
            for low, high in itertools.pairwise(codes):
                if high != low + 1 or low % 1:
                    raise ValueError(
                        f"code {high:g} follows {low:g}. Save consecutive whole codes first, and then their thresholds."
                    )
            return cls(tuple(threshold / full_scale for threshold in thresholds))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def check(self) -> None:
        if (count := len(self.thresholds)) & (count + 1) or not count:
            raise ValueError(f"MeasuredADC got {count} thresholds. An ADC of b bits has 2**b - 1, such as 15 or 255.")
        for index, (low, value) in enumerate(itertools.pairwise((-1, *self.thresholds))):
            if not -1 <= value <= 1:
                raise ValueError(
                    f"MeasuredADC: thresholds[{index}] is {value:g}. Give them in shares of full scale, from -1 to 1; "
                    "from_csv divides them by its full_scale."
                )
            if value < low:
                raise ValueError(f"MeasuredADC: the threshold {value:g} follows {low:g}. They must not fall.")

    def check_bits(self, bits: int) -> None:
        if (own := len(self.thresholds).bit_length()) != bits:
            raise ValueError(f"This MeasuredADC has {own} bits, but adc_bits is {bits}. Give adc_bits={own}.")

    def tables(self, bits: int, count: int, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        return torch.tensor(self.thresholds, dtype=torch.float64, device="cpu").expand(count, -1)


@dataclass(frozen=True)
class SARADC(TableADC):
    """A successive-approximation ADC with mismatched capacitors (Spear et al., IEEE JxCDC 2023).

    Each converter of a chip has its own errors, which `program` draws. The defaults are examples, and not measured.

    Args:
        mismatch: The standard deviation of the smallest capacitor, as a share of it.
        offset: The standard deviation of the comparator's offset, as a share of `out_bound`.
        gain: The amplifier's gain without feedback.
        columns: How many neighbouring columns share one converter.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits.

    Example:
        >>> chip = ann.hardware.Crossbar(adc=ann.hardware.SARADC(mismatch=0.15, offset=0.01))
    """

    mismatch: float = setting(0.05, at_least=0, at_most=0.25)
    offset: float = setting(0.0, at_least=0)
    gain: float = setting(1e5, above=0)
    columns: int = setting(8, at_least=1)

    @property
    def columns_each(self) -> int:
        return self.columns

    def tables(self, bits: int, count: int, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        draws = draw((count, bits + 2))
        places = torch.arange(bits, device=draws.device)
        nominal = 2.0 ** torch.cat([places, places[-1:]]).to(draws.dtype)  # the last is the feedback capacitor
        capacitors = nominal + self.mismatch * draws[:, :-1] * nominal.sqrt()
        signed = torch.arange(1, 2**bits, device=draws.device) - 2 ** (bits - 1)
        switched = capacitors[:, :-1] @ (signed.abs() >> places[:, None] & 1).to(draws.dtype)
        largest, feedback, half_step = capacitors[:, -2:-1], capacitors[:, -1:], 2.0**-bits
        settled = (signed.sign() * switched / largest + half_step) / (
            1 + (feedback + switched) / (self.gain * feedback)
        )
        return _as_searched(settled - half_step - self.offset * draws[:, -1:], bits)


def _as_searched(thresholds: Tensor, bits: int) -> Tensor:
    """Rising thresholds with the codes of a binary search, which meets each only between those that led to it."""
    table = F.pad(F.pad(thresholds, (1, 0), value=-math.inf), (0, 1), value=math.inf)
    for step in (2**bit for bit in reversed(range(bits))):
        table[:, step :: 2 * step].clamp_(table[:, : -step : 2 * step], table[:, 2 * step :: 2 * step])
    return table[:, 1:-1].contiguous()


class Thresholds(Elementwise):
    """An ADC within ±`bound`. `tables` has one row of thresholds, or one for each output along `axis`."""

    on_complex = "refuse"

    def __init__(self, bits: int, bound: float) -> None:
        super().__init__()
        self.bits, self.bound = bits, bound

    def extra_repr(self) -> str:
        return f"bits={self.bits}, bound={self.bound}"

    def formula(self, x: Tensor, noise: Noise, tables: Tensor, axis: int) -> Tensor:
        inside = x.clamp(-self.bound, self.bound)
        shares = (inside.detach() / self.bound).movedim(axis, 0)
        codes = torch.searchsorted(tables.contiguous(), shares.reshape(len(tables), -1).contiguous()).view(shares.shape)
        reading = self.bound * ((2 * codes.movedim(0, axis) + 1).to(x.dtype) / 2**self.bits - 1)
        return straight_through(torch.where(x.isnan(), x, reading), inside)

    def clipped(self, x: Tensor, **operands: object) -> Tensor:
        return x.abs() > self.bound
