"""What the two photonic cores share: one pass of light, its gradient and its detection."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from analognn.graph import Product
from analognn.graph.introspect import ChipPoint
from analognn.hardware.analog_product import Array, analog_product
from analognn.hardware.layer import ProgrammedLayer
from analognn.hardware.photonics.detector import Receiver
from analognn.hardware.tiles import Tiles
from analognn.kernels import Elementwise
from analognn.kernels.runtime.sparse import dense
from analognn.precision import ReducePrecision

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

    def chip_points(self, product: Product) -> dict[str, ChipPoint]:
        """They are only drawn: light is neither rounded on its way in, nor read out tile by tile."""
        weights = nn.Sequential(*(part for part in (self.dac, self.jitter) if isinstance(part, Elementwise)))
        return {"weights": ChipPoint(weights, tensors=0), "sums": ChipPoint(after=self.detector, tensors=0)}

    def controls(self, matrix: Tensor, product: Product) -> dict[str, Tensor]:
        """What the controller writes to the chip for this matrix."""
        raise NotImplementedError

    def transfer(self, matrix: Tensor, product: Product) -> Transfer:
        raise NotImplementedError

    def illumination(self, x: Tensor, transfer: Transfer, product: Product) -> tuple[Tensor, Tensor]:
        """`DetectorNoise`'s operands `light` and `readings`, for inputs in [-1, 1]."""
        raise NotImplementedError

    def _applied(self, matrix: Tensor, product: Product) -> tuple[Tensor, ...]:
        """The weights that the light meets, followed by the `Transfer`."""
        with torch.no_grad(), torch.autocast(matrix.device.type, enabled=False):
            transfer = self.transfer(matrix, product)
            # No chip can hold a NaN. It was programmed as 0, and is put back so that a diverged run shows.
            return torch.where(matrix.isfinite(), transfer.matrix.to(matrix.dtype), matrix), *transfer

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        held, *parts = self.made_once("transfer", partial(self._applied, matrix, product))
        transfer = Transfer(*parts)
        product.report(held, bias)
        (y,) = analog_product(_ARRAY, x, matrix, held, Tiles(product, (product.rows,)), bias)
        if self.detector is None:
            return y
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            signal = finite(x.to(transfer.matrix.dtype))
            peak = signal.abs().amax(sample_axes(product), keepdim=True)
            light, readings = self.illumination(signal / torch.where(peak > 0, peak, 1), transfer, product)
            light, readings = light * peak.square(), readings * peak.square()
        return self.detector(y, light=light, readings=readings).to(y.dtype)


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
    splices.

    Args:
        net: A network with layers on an `MZIMesh` or a `RingBank`.
        only: Modules with their descendants, or the name of a layer. None means all.

    Returns:
        A dict of tensors for each layer, with phases and detunings in radians. `MeshLayer.controls` and
        `RingLayer.controls` list the entries.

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
        return {layer.name: layer.module.controls(_to_be_held(layer), layer.product) for layer in layers}


def _to_be_held(layer: Any) -> Tensor:
    matrix, adapted = dense(layer.product.read()), layer.module.digital_corrections
    return matrix if adapted is None else adapted.for_the_chip(matrix, layer.product)[0]
