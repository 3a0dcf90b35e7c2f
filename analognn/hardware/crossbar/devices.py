"""Memory devices: what conductance is read back, and when, after a target was written. All conductances are in µS."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from analognn._tables import read_points
from analognn.hardware.description import Description, setting

Draw = Callable[[str], Tensor]
DAY = 86_400.0


@dataclass(frozen=True)
class Device(Description):
    """The base of memory devices, which say what conductance a crossbar's cell holds after it was written.

    Give one to `Crossbar(device=...)`. A subclass is a frozen dataclass that defines `window` and `conductance`, and
    also `ages` if the conductance changes with time. Conductances are in µS, and ages in seconds.

    Raises:
        ValueError: `Device` itself is made, and not a subclass.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Flash(ann.hardware.Device):
        ...     spread: float = 0.2  # µS
        ...     window = (0.0, 10.0)
        ...     def conductance(self, target, age, draw):
        ...         return (target + self.spread * draw("programming")).clamp_min(0)
        >>> ann.hardware.Crossbar(device=Flash()).device
        Flash(spread=0.2)
    """

    def check(self) -> None:
        if type(self) is Device:
            raise ValueError("Device is only the base of devices. Use PCM, ReRAM, MeasuredDevice or a subclass.")

    @property
    def window(self) -> tuple[float, float]:
        """The lowest and the highest conductance that is written, in µS."""
        raise NotImplementedError

    def conductance(self, target: Tensor, age: float, draw: Draw) -> Tensor:
        """Work out what devices hold some time after they were written.

        Args:
            target: The conductance that each device was meant to get, in µS.
            age: The time since then, in seconds.
            draw: `draw(name)` gives one standard normal number for each device. On one chip, the same name gives the
                same numbers.

        Returns:
            The conductances in µS, with the shape of `target`.

        Raises:
            ValueError: The model does not cover this age.
        """
        raise NotImplementedError

    @property
    def ages(self) -> bool:
        """Whether the conductances depend on the time since programming."""
        return False

    @property
    def earliest_age(self) -> float:
        """The age of a chip that was just programmed, in seconds."""
        return 0.0

    def check_age(self, seconds: float) -> None:
        """Refuse an age that the model does not cover.

        Args:
            seconds: The time since programming.

        Raises:
            ValueError: The model says nothing about this age.
        """

    def covers(self, seconds: float) -> bool:
        """Whether `check_age` accepts this time since programming."""
        try:
            self.check_age(seconds)
        except ValueError:
            return False
        return True


@dataclass(frozen=True)
class PCM(Device):
    """Phase-change memory, which is written between 0 and 25 µS and loses conductance as it ages.

    This is the model of Nandakumar et al. (ICECS 2019) and Joshi et al. (Nat. Commun. 11, 2473, 2020), with the
    constants that aihwkit uses. Ages count from the first read, 20 s after writing. Each setting is a factor without a
    unit: 1 is as measured, and 0 turns that effect off.

    Args:
        programming_noise: Scales the error of writing, whose standard deviation is 0.26 to 1.1 µS.
        drift: Scales the exponent ν of the decay, in which conductance falls as time to the power -ν.
        flicker_noise: Scales the 1/f noise of reading, which grows slowly with age.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting has the wrong type.

    Example:
        >>> pcm = ann.hardware.PCM(programming_noise=0, flicker_noise=0)
        >>> pcm.conductance(torch.tensor([20.0]), age=86_400, draw=lambda name: torch.zeros(1))  # after a day
        tensor([13.27...])
        >>> chip = ann.hardware.Crossbar(device=pcm)
    """

    programming_noise: float = setting(1.0, off=0.0, at_least=0)
    drift: float = setting(1.0, off=0.0, at_least=0)
    flicker_noise: float = setting(1.0, off=0.0, at_least=0)

    G_MAX = 25.0
    FIRST_READ = 20.0  # seconds after the last pulse; ages count from here
    READ_TIME = 250e-9

    @property
    def window(self) -> tuple[float, float]:
        return 0.0, self.G_MAX

    @property
    def ages(self) -> bool:
        return bool(self.drift or self.flicker_noise)

    def conductance(self, target: Tensor, age: float, draw: Draw) -> Tensor:
        # Each term has a method, which frees its temporaries. They are as large as both planes of a tile.
        time = age + self.FIRST_READ
        held = written = (target + self._programming_error(target) * draw("programming")).clamp_min(0)
        if self.drift and age:
            held = torch.exp(-self._exponent(target, draw) * math.log(time / self.FIRST_READ)) * written
        if not self.flicker_noise:
            return held
        return ((1 + self._flicker(written, time) * draw(f"flicker at {float(age)}")) * held).clamp_min(0)

    def _programming_error(self, target: Tensor) -> Tensor:
        level = target / self.G_MAX
        return self.programming_noise * (0.26348 + level * (1.9650 - 1.1731 * level))

    def _exponent(self, target: Tensor, draw: Draw) -> Tensor:
        log_level = (target / self.G_MAX).clamp_min(1e-7).log()
        exponent = (-0.0059 - 0.0125 * log_level).clamp(0.008, 0.045) * draw("drift")
        exponent += (0.0244 - 0.0155 * log_level).clamp(0.049, 0.1)
        return self.drift * exponent.abs()

    def _flicker(self, written: Tensor, time: float) -> Tensor:
        # Below a level of 1e-3 the size is at its cap already, and powers of zero are slow.
        size = (0.0088 * torch.exp(-0.65 * (written / self.G_MAX).clamp_min(1e-3).log())).clamp_max(0.2)
        return self.flicker_noise * math.sqrt(math.log((time + self.READ_TIME) / (2 * self.READ_TIME))) * size


_RERAM_FITS = {  # age: the polynomial in target / 40 µS that gives the spread, lowest power first
    1.0: (0.348, 16.030, -43.853, 45.393, -16.815),
    DAY: (0.701, 22.086, -50.773, 47.095, -16.458),
    2 * DAY: (0.782, 20.274, -43.507, 37.062, -11.934),
}


@dataclass(frozen=True)
class ReRAM(Device):
    """Resistive memory, which is written between 0 and 40 µS and misses its target by a normal error.

    This is the model of Wan et al. (Nature, 2022), with the constants that aihwkit uses. It was measured after 1
    second, 1 day and 2 days, and covers only those three ages.

    Args:
        programming_noise: A factor without a unit on the error's standard deviation. 1 is as measured, and 0 turns the
            error off.

    Raises:
        ValueError: The setting is negative or not finite, or another age is asked for.
        TypeError: The setting is not a number.

    Example:
        >>> chip = ann.hardware.Crossbar(device=ann.hardware.ReRAM(programming_noise=0.5))
        >>> chip.device.window
        (0.0, 40.0)
    """

    programming_noise: float = setting(1.0, off=0.0, at_least=0)

    G_MAX = 40.0

    @property
    def window(self) -> tuple[float, float]:
        return 0.0, self.G_MAX

    @property
    def ages(self) -> bool:
        return bool(self.programming_noise)

    @property
    def earliest_age(self) -> float:
        return min(_RERAM_FITS)

    def check_age(self, seconds: float) -> None:
        if seconds not in _RERAM_FITS:
            raise ValueError(
                f"ReRAM has no fit for an age of {seconds:.12g} s. "
                "It was measured at 1 s, 86400 s (1 day) and 172800 s (2 days): use one of those."
            )

    def conductance(self, target: Tensor, age: float, draw: Draw) -> Tensor:
        self.check_age(age)
        level, spread = target / self.G_MAX, torch.zeros_like(target)
        for coefficient in reversed(_RERAM_FITS[age]):
            spread = spread * level + coefficient
        return (target + self.programming_noise * spread * draw(f"spread at {float(age)}")).clamp_min(0)


@dataclass(frozen=True)
class MeasuredDevice(Device):
    """A device from your own measurements: writing `levels[i]` misses by a normal error of size `spread[i]`.

    Weights use the window from the first level to the last, and the spread is linear between levels. The device does
    not age. `from_csv` reads the table from a file.

    Args:
        levels: The conductances that were written, in µS and in rising order. There must be at least two.
        spread: The standard deviation of the result at each level, in µS.

    Raises:
        ValueError: The lists differ in length or are too short, a value is negative or not finite, or the levels do not
            rise.
        TypeError: An argument is not a list of numbers.

    Example:
        >>> device = ann.hardware.MeasuredDevice(levels=[2, 10, 50], spread=[0.1, 0.6, 0.9])
        >>> ann.hardware.Crossbar(device=device).device.window
        (2.0, 50.0)
    """

    levels: tuple[float, ...]
    spread: tuple[float, ...]

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str], *, decimal: str | None = None) -> Self:
        """Read the table from a file, as instruments and spreadsheets save it.

        Args:
            path: A text file of at most 16 MiB with two columns: the level in µS, and then its spread in µS. The rows
                may be in any order. A title and a header are skipped, so it is the columns' order that counts.
            decimal: The decimal mark, "." or ",". It is needed only where the file does not show which it uses.

        Returns:
            The device, with its levels sorted.

        Raises:
            ValueError: A line is not two finite numbers or can be read in two ways, a value is negative, a level has
                two spreads, or a spread is above the highest level, which suggests that the columns are swapped.
            OSError: The file cannot be opened.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("device.csv").write_text("level;spread\\n50;0,9\\n2;0,1\\n")
            >>> ann.hardware.MeasuredDevice.from_csv("device.csv")
            MeasuredDevice(levels=(2.0, 50.0), spread=(0.1, 0.9))
        """
        levels, spread = read_points(path, ("level", "spread"), decimal)
        if max(spread) > levels[-1]:
            raise ValueError(
                f"{os.fspath(path)}: the spread {max(spread):g} is above the highest level, {levels[-1]:g}. "
                "Are the columns swapped? Save the level first and then the spread, both in µS."
            )
        return cls(tuple(levels), tuple(spread))

    def check(self) -> None:
        if len(self.levels) != len(self.spread) or len(self.levels) < 2:
            raise ValueError(
                f"MeasuredDevice got {len(self.levels)} levels and {len(self.spread)} spreads. "
                "Give one spread for each level, and at least two levels."
            )
        for name in ("levels", "spread"):
            for index, value in enumerate(getattr(self, name)):
                if not 0 <= value < math.inf:
                    raise ValueError(f"MeasuredDevice: {name}[{index}] is {value}. It must be finite and at least 0.")
        for low, high in itertools.pairwise(self.levels):
            if high <= low:
                raise ValueError(f"MeasuredDevice: level {high} follows {low}. Sort the table, one row for each level.")

    @property
    def window(self) -> tuple[float, float]:
        return self.levels[0], self.levels[-1]

    def conductance(self, target: Tensor, age: float, draw: Draw) -> Tensor:
        levels, spreads = target.new_tensor(self.levels), target.new_tensor(self.spread)
        above = torch.bucketize(target.contiguous(), levels).clamp(1, len(levels) - 1)
        share = (target - levels[above - 1]) / (levels[above] - levels[above - 1])
        spread = torch.lerp(spreads[above - 1], spreads[above], share)
        return (target + spread * draw("programming")).clamp_min(0)
