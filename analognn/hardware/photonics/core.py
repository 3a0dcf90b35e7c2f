"""What the two photonic cores share: one pass of light, its gradient and its detection."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from analognn._torch_private import children_by_name
from analognn.graph import Product
from analognn.graph.introspect import ChipPoint
from analognn.hardware.analog_product import Array, analog_product
from analognn.hardware.crossbar.effects import Normalize, Rescale
from analognn.hardware.layer import ProgrammedLayer
from analognn.hardware.photonics.detector import Receiver
from analognn.hardware.statistics import TINY, wide
from analognn.hardware.targets import matrix_for_the_chip
from analognn.hardware.tiles import Tiles
from analognn.kernels import Chain, Elementwise, straight_through
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr, where
from analognn.precision import Quantize, ReducePrecision

R = TypeVar("R", bound=Receiver)
_ARRAY = Array()


class Transfer(NamedTuple):
    """What the optics does to light during one call."""

    matrix: Tensor  # [outputs, rows], in the units of the trained weights
    gains: Tensor  # [outputs, tiles]: the digital factor on each detector's reading
    spill: Tensor  # [outputs, rows]: for the shot noise, in a form of the core's choosing


class PhotonicLayer(ProgrammedLayer[R]):
    """A core defines `realise` and `transfer`, `illumination` for its detectors, and `controls` for the read-out."""

    def __init__(self, hardware: R, product: Product) -> None:
        super().__init__(hardware, product)
        self.configure(hardware)

    def configure(self, hardware: R) -> None:
        super().configure(hardware)
        self.detector = hardware.detector()
        chip: Any = hardware
        self.input_dac = None if chip.dac_bits is None else Chain(Normalize(), Quantize(chip.dac_bits), Rescale())
        self.adc = None if chip.adc_bits is None else Chain(Normalize(), Quantize(chip.adc_bits), Rescale())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in ("input_dac", "adc"):
            if name not in children_by_name(self):
                setattr(self, name, None)

    def chip_points(self, product: Product) -> dict[str, ChipPoint]:
        """They are only drawn."""
        weights = nn.Sequential(*(part for part in (self.dac, self.jitter) if isinstance(part, Elementwise)))
        sums = nn.Sequential(*(part for part in (self.detector, self.adc) if part is not None))
        inputs = {} if self.input_dac is None else {"inputs": ChipPoint(self.input_dac, tensors=0)}
        return inputs | {"weights": ChipPoint(weights, tensors=0), "sums": ChipPoint(after=sums, tensors=0)}

    def controls(self, matrix: Tensor, product: Product) -> dict[str, Tensor]:
        """What the controller writes to the chip for this matrix."""
        raise NotImplementedError

    def transfer(self, matrix: Tensor, product: Product) -> Transfer:
        raise NotImplementedError

    def illumination(self, x: Tensor, transfer: Transfer, product: Product, first: int = 0) -> tuple[Tensor, Tensor]:
        """`DetectorNoise`'s operands `light` and `readings`, for inputs in [-1, 1] and the rows from `first` on."""
        raise NotImplementedError

    @property
    def largest_reading(self) -> float:
        """Of one detector, for inputs in [-1, 1] and before its digital gain. It is the ADC's full scale."""
        raise NotImplementedError

    def passes(self, x: Tensor, product: Product) -> list[tuple[Tensor, Tensor | float]]:
        """The inputs that are applied and read one after another, each with the factor on its reading."""
        return [(x, 1.0)]

    def _applied(self, matrix: Tensor, product: Product) -> tuple[Tensor, ...]:
        """The weights that the light meets, followed by the `Transfer`."""
        with torch.no_grad(), torch.autocast(matrix.device.type, enabled=False):
            transfer = self.transfer(matrix, product)
            # No chip can hold a NaN. It was programmed as 0, and is put back so that a diverged run shows.
            return _where_finite(matrix, transfer.matrix.to(matrix.dtype)), *transfer

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        held, *parts = self.made_once("transfer", partial(self._applied, matrix, product))
        transfer = Transfer(*parts)
        product.report(held, bias)
        if self.input_dac is not None:
            x = self.input_dac(x, unit=_peak(x, product).clamp_min(TINY))
        (y,) = analog_product(_ARRAY, x, matrix, held, Tiles(product, (product.rows,)), bias)
        if self.detector is None and self.adc is None:
            return y
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            signal = finite(x.to(transfer.matrix.dtype))
            peak = _peak(signal, product)
            signal = signal / torch.where(peak > 0, peak, 1)
            if self.adc is None:
                light, readings = (one * peak.square() for one in self.illumination(signal, transfer, product))
            else:
                read = peak * self._converted(signal, transfer, product)
                read = torch.where(y.isfinite(), read if bias is None else read + product.per_output(bias), y)
        if self.adc is not None:
            return straight_through(read.to(y.dtype), y)
        assert self.detector is not None
        return self.detector(y, light=light, readings=readings).to(y.dtype)

    def _converted(self, x: Tensor, transfer: Transfer, product: Product) -> Tensor:
        """The sum of every detector's reading, each with its own noise and rounding, for inputs in [-1, 1]."""
        assert self.adc is not None
        size, total = self.hardware.size, x.new_zeros(())  # type: ignore[attr-defined]
        for (drive, factor), first in itertools.product(self.passes(x, product), range(0, product.rows, size)):
            rows, gains = slice(first, first + size), transfer.gains[:, first // size, None]
            part = Transfer(transfer.matrix[:, rows], gains, transfer.spill[:, rows])
            reading = product(drive, part.matrix, start=first)
            if self.detector is not None:
                light, readings = self.illumination(drive, part, product, first)
                reading = self.detector(reading, light=light, readings=readings)
            unit = product.per_output(gains[:, 0] * self.largest_reading).clamp_min(TINY)
            total = total + factor * self.adc(reading, unit=unit)
        return total


def _where_finite(matrix: Tensor, held: Tensor) -> Tensor:
    return torch.where(matrix.isfinite(), held, matrix) if matrix.is_complex() else _held_if_finite(held, matrix)[0]


@Calculation
def _held_if_finite(held: Expr, weight: Expr) -> tuple[Expr]:
    return (where(weight.abs() < math.inf, held, weight),)


def _peak(x: Tensor, product: Product) -> Tensor:
    return wide(finite(x.detach()).abs().amax(sample_axes(product), keepdim=True))


def sample_axes(product: Product) -> tuple[int, ...]:
    """The axes that share one input gain: a vector, or for a convolution one whole sample."""
    return tuple(range(product.channel_dim, 0))


def working_dtype(matrix: Tensor) -> torch.dtype:
    return torch.promote_types(matrix.dtype, torch.float32)


def finite(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().nan_to_num(0.0, 0.0, 0.0)


def converter(bits: int | None) -> nn.Module:
    """A DAC with 2**bits codes from 0 to 1."""
    # Just above a half, because a phase of exactly π is common, and rounding errors should not pick its code.
    return nn.Identity() if bits is None else ReducePrecision(2**bits - 1, divide=0.500001)


def read_phases(net: nn.Module, only: Any = None) -> dict[str, dict[str, Tensor]]:
    """Read the settings that put the trained weights on each photonic layer.

    They are what a controller would write: rounded to its resolution, before any error of the chip and before `param`
    splices. With `MZIMesh(correction=True)` they make up for the splitters of the chip that `program` has picked.

    Args:
        net: A network with layers on an `MZIMesh` or a `RingBank`.
        only: Modules with their descendants, or the name of a layer. None means all.

    Returns:
        A dict of tensors for each layer, with phases and detunings in radians.

        For an `MZIMesh`, light meets `v_theta` and `v_phi` (one for each MZI), `v_output` (one for each waveguide),
        attenuators that pass `cos(psi)` of the field, and then `u_theta`, `u_phi` and `u_output`. `gain` multiplies a
        block's readings. These have the leading axes `[groups, output blocks, input blocks]`. `mode` and `column` place
        each MZI.

        For a `RingBank`, there are `detuning`, as `[outputs, rows]`, and each bank's digital `gain`.

    Raises:
        ValueError: No such layer is found.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.RingBank(), x)
        >>> ann.hardware.read_phases(net)["0"]["detuning"].shape
        torch.Size([8, 4])
    """
    from analognn.graph import converted_layers

    layers: list[Any] = [layer for layer in converted_layers(net, only) if isinstance(layer.module, PhotonicLayer)]
    if not layers:
        among = "" if only is None else f" among {only!r}"
        raise ValueError(f"read_phases found no layer on an MZIMesh or a RingBank{among}. Convert the model first.")
    with torch.no_grad():
        return {layer.name: layer.module.controls(matrix_for_the_chip(layer), layer.product) for layer in layers}
