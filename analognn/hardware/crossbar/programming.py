"""Writing a layer's tiles to the devices of one chip, and reading them back at an age."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.crossbar.circuit.tile_cost import row_conductances
from analognn.hardware.crossbar.circuit.wires import ArrayGrid
from analognn.hardware.tiles import Tiles, cut
from analognn.kernels import noise_scope, normal, straight_through, uniform

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer

# Of programming through the wires. Each leaves about a fifth of the error, in the largest usual array.
_ROUNDS, _ROUNDS_IN_TRAINING = 12, 2


class ProgrammedTiles(NamedTuple):
    slices: list[tuple[Tensor, Tensor]]  # the weights that the chip holds now and their scales, with drift compensation
    row_conductances: Tensor  # [arrays, rows] in µS: all devices that a row drives, which sets the array's energy


def program_tiles(layer: CrossbarLayer, matrix: Tensor, tiles: Tiles) -> ProgrammedTiles:
    chip, now, new = layer.hardware, layer.age, layer.earliest_age
    if layer.measured is not None:
        layer.measured.check(layer.name, chip, matrix)
    scales, columns = layer.mapping.scales(matrix, tiles), array_columns(chip, tiles.product)
    slices = [(torch.empty_like(matrix), scales * factor) for factor in layer.mapping.recombination(*chip.window)[0]]
    rows = []
    for index, (tile, start) in enumerate(tiles.placed(matrix)):
        targets = targets_of(layer, tile / scales[:, index, None], columns)
        aged = _seen(layer, planes := present(layer, targets, index, start, now), columns)
        rows.append(row_conductances(planes, columns) * chip.microsiemens)
        del planes
        compensates = chip.drift_compensation and now != new
        fresh = _seen(layer, _written(layer, targets, index, new), columns) if compensates else aged
        for number, (held, slice_scales) in enumerate(slices):
            scale = slice_scales[:, index, None]
            if compensates:
                was = _strength(layer, fresh[number], index, new, tiles.product)
                scale *= was / _strength(layer, aged[number], index, now, tiles.product)
            held.narrow(1, start, tile.shape[1]).copy_(aged[number] * scale)
    return ProgrammedTiles(slices, torch.cat(rows, 1))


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


def present(layer: CrossbarLayer, targets: Tensor, index: int, start: int, age: float) -> Tensor:
    """What the devices of the tile from row `start` on hold at `age`, or were measured to hold."""
    planes = _written(layer, targets, index, age)
    if layer.measured is None:
        return planes
    measured = layer.measured.planes.narrow(2, start, planes.shape[2]).to(planes) / layer.hardware.microsiemens
    return torch.where(measured.isnan(), planes, measured)


def _written(layer: CrossbarLayer, planes: Tensor, index: int, age: float) -> Tensor:
    chip, shape = layer.hardware, planes.shape

    def draw(name: str, distribution: Callable[..., Tensor] = normal) -> Tensor:
        return distribution(shape, layer.key(f"tile {index}: {name}"), dtype=planes.dtype, device=planes.device)

    if chip.device is not None:
        planes = chip.device.conductance(planes, age, draw)
    if chip.stuck_off or chip.stuck_on:
        fate, (low, high) = draw("stuck", uniform), chip.window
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


def _strength(layer: CrossbarLayer, weights: Tensor, index: int, age: float, product: Product) -> Tensor:
    """For each output, the mean magnitude that its tile reads out when the rows are driven one at a time.

    Only the standard tile reads it through its noise and ADC. With an offset or slices, one device is far less than a
    step of the ADC, and a table has no level at zero. Such a chip would drive many rows at once, and resolve the mean.
    """
    readings, operands = layer.array.probe(layer.needs, weights)
    if layer.outputs is not None and layer.mapping.is_direct and layer.hardware.adc is None:
        with noise_scope(layer.key(f"tile {index}: probe at {float(age)}")):
            readings = layer.outputs(readings, unit=weights.new_ones(()), **operands)
    parts = readings.abs().mean(0).split(layer.columns_of_tiles(product))
    return torch.cat([part.mean().expand(len(part)) for part in parts]).clamp_min(1e-4)[:, None]
