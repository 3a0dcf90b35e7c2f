"""A crossbar's array: the product, and what its wires and devices do to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn.hardware.analog_product import Array
from analognn.hardware.crossbar.effects import IRDrop, Magnitude, ReadNoise
from analognn.hardware.crossbar.part import Part
from analognn.hardware.tiles import Tiles

_WIRES, _DEVICES = {"load", "exposed", "rows"}, {"power"}  # the operands that IR drop and read noise take
_magnitude = Magnitude()


class CrossbarArray(Part, Array):
    """Multiplies exactly, and describes IR drop and read noise as effects on each tile's sums.

    Override `forward`, `backward` or `accumulate` to change the product, the input's gradient or the weights'.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_array`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.CrossbarArray):
        ...     def backward(self, grads, x, matrix, tiles):  # only the weights' signs go backwards
        ...         return super().backward(grads, x, matrix.sign(), tiles)
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_array(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    provides = frozenset(_WIRES | _DEVICES)  # an effect on the sums gets those of these that its formula names

    def effects(self) -> list[nn.Module]:
        """What happens to a tile's sums inside the array, in the tile's units."""
        sizes = {IRDrop: self.chip.ir_drop, ReadNoise: self.chip.read_noise}
        return [effect(size) for effect, size in sizes.items() if size]

    def columns(self, needs: Collection[str], tile: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        """What `operands` takes from a tile's weights: their magnitudes and, if needed, their exposure to IR drop."""
        return _columns(needs, (tile / scale[:, None]).to(tile.dtype))

    def operands(
        self, needs: Collection[str], x: Tensor, limit: Tensor, columns: Iterator[tuple[Tensor, ...]], tiles: Tiles
    ) -> Iterator[dict[str, Any]]:
        """For each tile, the sums down its `columns` that the effects name in `needs`. They have no gradient."""
        x = x.detach()
        size = _magnitude(x, unit=limit)
        signed = size if _WIRES.isdisjoint(needs) else size.copysign(x)
        drives = [(signed, size, size if _DEVICES.isdisjoint(needs) else size * size)] * len(tiles.sizes)
        del signed, size  # so that they are freed with the last tile
        for start in itertools.accumulate(tiles.sizes[:-1], initial=0):
            yield _column_sums(needs, next(columns), *(partial(tiles.product, d, start=start) for d in drives.pop()))

    def probe(self, needs: Collection[str], weights: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """A tile's sums and operands when its rows are driven one at a time, which makes each sum one element."""
        return weights.T.contiguous(), _column_sums(needs, _columns(needs, weights), torch.t, torch.t, torch.t)


def _columns(needs: Collection[str], weights: Tensor) -> tuple[Tensor, ...]:
    if "exposed" not in needs:
        return (weights.abs(),)
    return weights.abs(), (weights * IRDrop.exposure(weights.shape[1], weights)).to(weights.dtype)


def _column_sums(
    needs: Collection[str], columns: tuple[Tensor, ...], signed: Any, size: Any, square: Any
) -> dict[str, Any]:
    """The last three multiply a matrix by x, |x| and x²."""
    magnitudes = columns[0]
    sums: dict[str, Callable[[], Any]] = {
        "exposed": lambda: signed(columns[1]),
        "load": lambda: size(magnitudes),
        "rows": lambda: float(magnitudes.shape[1]),
        "power": lambda: square(magnitudes),
    }
    return {name: compute() for name, compute in sums.items() if name in needs}
