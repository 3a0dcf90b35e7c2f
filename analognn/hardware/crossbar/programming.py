"""Writing a layer's tiles to the devices of one chip, and reading them back at an age."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.crossbar.circuit.compensation import compensation
from analognn.hardware.crossbar.circuit.tile_cost import row_conductances
from analognn.hardware.crossbar.circuit.wires import ArrayGrid
from analognn.hardware.crossbar.devices import PCM, MeasuredDevice, ReRAM
from analognn.hardware.crossbar.mapping import WeightMapping
from analognn.hardware.statistics import wide
from analognn.hardware.tiles import Tiles, cut
from analognn.kernels import straight_through
from analognn.kernels.ir.loop import MAX_ELEMENTS
from analognn.kernels.rng.draws import draw_from

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer

# Of programming through the wires. Each leaves about a fifth of the error, in the largest usual array.
_ROUNDS, _ROUNDS_IN_TRAINING = 12, 2
_SLAB = 2**17  # weights that are programmed at a time. That takes about twenty times their memory

Slab = tuple[int, int] | None  # where some outputs lie in their tile: the first one's index, and the tile's outputs


class ProgrammedTiles(NamedTuple):
    slices: list[tuple[Tensor, Tensor]]  # the weights that the chip holds now and their scales, with drift compensation
    row_conductances: Tensor  # [arrays, rows] in µS: all devices that a row drives, which sets the array's energy
    columns: dict[object, tuple[Tensor, ...]]  # what `CrossbarArray.columns` has made of the weights, for reuse


def program_tiles(layer: CrossbarLayer, matrix: Tensor, tiles: Tiles) -> ProgrammedTiles:
    chip, now, new = layer.hardware, layer.age, layer.earliest_age
    if layer.measured is not None:
        layer.measured.check(layer.name, chip, matrix)
    scales, columns = layer.mapping.scales(matrix, tiles), array_columns(chip, tiles.product)
    slices = [(torch.empty_like(matrix), scales * factor) for factor in layer.mapping.recombination(*chip.window)[0]]
    rows, compensates = [], chip.drift_compensation and now != new
    for index, (tile, start) in enumerate(tiles.placed(matrix)):
        # These are views, except in half precision: that is worked out in single, and rounded only at the end.
        aged = [wide(held.narrow(1, start, tile.shape[1])) for held, _ in slices]
        fresh = [part.new_empty(part.shape) for part in aged] if compensates else []
        rows.append(tile.new_zeros(len(columns), tile.shape[1], dtype=wide(scales).dtype))
        for slab in _slabs(layer, tile):
            targets = targets_of(layer, tile[slab] / scales[slab, index, None], columns)
            planes = present(layer, targets, index, start, now, (slab.start, len(tile)))
            rows[-1] += row_conductances(planes, _within(columns, slab)) * chip.microsiemens
            for part, values in zip(aged, _seen(layer, planes, columns), strict=True):
                part[slab] = values
            if compensates:
                planes = _written(layer, targets, index, new, (slab.start, len(tile)))
                for part, values in zip(fresh, _seen(layer, planes, columns), strict=True):
                    part[slab] = values
        for weights, (held, slice_scales) in zip(aged, slices, strict=True):
            scale = slice_scales[:, index, None]
            if compensates:
                scale *= compensation(layer, fresh.pop(0), weights, index, tiles.product)
            held.narrow(1, start, tile.shape[1]).copy_(weights.mul_(scale))
    return ProgrammedTiles(slices, torch.cat(rows, 1), {})


def _slabs(layer: CrossbarLayer, tile: Tensor) -> list[slice]:
    """Some of a tile's outputs at a time, where each device is written by itself. It changes no number."""
    chip, count = layer.hardware, max(_SLAB // max(tile.shape[1], 1), 1)
    is_local = chip.wires is None and layer.measured is None and type(layer.mapping) is WeightMapping
    is_local = is_local and type(chip.device) in (type(None), PCM, ReRAM, MeasuredDevice)
    if not is_local or 2 * chip.slices * tile.numel() > MAX_ELEMENTS:
        return [slice(0, len(tile))]
    return [slice(first, min(first + count, len(tile))) for first in range(0, len(tile), count)]


def _within(columns: Sequence[int], slab: slice) -> list[int]:
    """How many outputs of each array lie in the slab."""
    edges = (min(max(edge, slab.start), slab.stop) for edge in itertools.accumulate(columns, initial=0))
    return [last - first for first, last in itertools.pairwise(edges)]


def array_columns(chip: Any, product: Product) -> tuple[int, ...]:
    """The outputs of each array of a tile. The groups of a convolution have inputs, and so arrays, of their own."""
    return cut(product.outputs // product.groups, chip.cols) * product.groups


def targets_of(layer: CrossbarLayer, weights: Tensor, columns: Sequence[int]) -> Tensor:
    """What the devices of one tile are set to for `weights` in [-1, 1], in the unit of the chip's window."""
    chip = layer.hardware
    planes = layer.mapping.to_conductances(weights, *chip.window)
    if chip.wires is None or chip.wires.programming == "blind":
        return planes
    grid = ArrayGrid([weights.shape[1]], columns)
    return grid.to_planes(_raised(chip, grid.to_arrays(planes), _ROUNDS)[0])


def expected_readings(layer: CrossbarLayer, weights: Tensor, tiles: Tiles) -> list[Tensor]:
    """What each slice of a whole layer holds for `weights` in [-1, 1], with perfect devices. It has a gradient."""
    chip = layer.hardware
    planes = layer.mapping.to_conductances(weights, *chip.window)
    if chip.wires is not None:
        grid = ArrayGrid(tiles.sizes, array_columns(chip, tiles.product))
        arrays = grid.to_arrays(planes)
        if chip.wires.programming == "blind":
            planes = planes * grid.to_planes(_shares(chip, arrays))
        else:
            planes = grid.to_planes(torch.mul(*_raised(chip, arrays, _ROUNDS_IN_TRAINING)))
    return [layer.mapping.to_weights(part, *chip.window) for part in planes.chunk(chip.slices)]


def present(layer: CrossbarLayer, targets: Tensor, index: int, start: int, age: float, slab: Slab = None) -> Tensor:
    """What the devices of the tile from row `start` on hold at `age`, or were measured to hold."""
    planes = _written(layer, targets, index, age, slab)
    if layer.measured is None:
        return planes
    measured = layer.measured.planes.narrow(2, start, planes.shape[2]).to(planes) / layer.hardware.microsiemens
    return torch.where(measured.isnan(), planes, measured)


def _written(layer: CrossbarLayer, planes: Tensor, index: int, age: float, slab: Slab) -> Tensor:
    chip, (count, outputs, rows), like = layer.hardware, planes.shape, (planes.dtype, planes.device)
    first, whole = slab or (0, outputs)

    def draw(name: str, kind: str = "normal") -> Tensor:
        key = layer.key(f"tile {index}: {name}")
        if whole == outputs:
            return draw_from(kind, (count, outputs, rows), key, 0, *like)
        starts = ((plane * whole + first) * rows for plane in range(count))
        return torch.stack([draw_from(kind, (outputs, rows), key, start, *like) for start in starts])

    if chip.device is not None:
        planes = chip.device.conductance(planes, age, draw)
    if chip.stuck_off or chip.stuck_on:
        fate, (low, high) = draw("stuck", "uniform"), chip.window
        low = low if chip.on_off_ratio is None else high / chip.on_off_ratio
        planes = planes.masked_fill(fate < chip.stuck_off, low).masked_fill(fate > 1 - chip.stuck_on, high)
    return planes


def _seen(layer: CrossbarLayer, planes: Tensor, columns: Sequence[int]) -> list[Tensor]:
    """What each slice of one tile adds to its columns' sums, through the exact wires."""
    chip = layer.hardware
    if chip.wires is not None:
        grid = ArrayGrid([planes.shape[2]], columns)
        arrays = grid.to_arrays(planes) * chip.microsiemens
        planes = grid.to_planes(chip.wires.transfer(_paired(chip, arrays)).view(arrays.shape)) / chip.microsiemens
    return [layer.mapping.to_weights(part, *chip.window) for part in planes.chunk(chip.slices)]


def _paired(chip: Any, arrays: Tensor) -> Tensor:
    return arrays.unflatten(-3, (-1, 2)) if chip.wires.topology == "B" else arrays


def _shares(chip: Any, arrays: Tensor) -> Tensor:
    return chip.wires.shares(_paired(chip, arrays), chip.microsiemens).reshape(arrays.shape)


def _raised(chip: Any, targets: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """The conductances that read as `targets` through the ladders, as far as the window allows, and their shares."""
    raised = targets
    for _ in range(rounds):
        shares = _shares(chip, raised.detach())
        raised = (targets.detach() / shares).clamp_max(chip.window[1])
    # A device at the top of its window keeps its gradient, or a column's largest weight could never shrink.
    return straight_through(raised, targets / shares), shares
