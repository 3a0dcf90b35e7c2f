"""Writing a layer's tiles to the devices of one chip, and reading them back at an age."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from analognn.hardware.tiles import Tiles, cut
from analognn.kernels import noise_scope, normal, uniform

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer


def program_tiles(layer: CrossbarLayer, matrix: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """The weights that the chip holds now and their scales, both with the drift compensation."""
    held, scales = torch.empty_like(matrix), layer.mapping.scales(matrix, tiles).clone()
    now, new = layer.age, layer.earliest_age
    for index, (tile, out) in enumerate(zip(tiles.split(matrix), tiles.split(held), strict=True)):
        scale = scales[:, index, None]
        target = tile / scale
        aged = _written(layer, target, index, now)
        if layer.hardware.drift_compensation and now != new:
            scale *= _strength(layer, _written(layer, target, index, new), index, new) / _strength(
                layer, aged, index, now
            )
        out.copy_(aged * scale)
    return held, scales


def _written(layer: CrossbarLayer, weights: Tensor, index: int, age: float) -> Tensor:
    """What one tile holds at `age` after `weights` in [-1, 1] were written to it."""
    chip = layer.hardware
    low, high = (0.0, 1.0) if chip.device is None else chip.device.window
    planes = layer.mapping.to_conductances(weights, low, high)

    def draw(name: str, distribution: Callable[..., Tensor] = normal) -> Tensor:
        return distribution(
            planes.shape, layer.key(f"tile {index}: {name}"), dtype=weights.dtype, device=weights.device
        )

    if chip.device is not None:
        planes = chip.device.conductance(planes, age, draw)
    if chip.stuck_off or chip.stuck_on:
        fate = draw("stuck", uniform)
        planes = planes.masked_fill(fate < chip.stuck_off, low).masked_fill(fate > 1 - chip.stuck_on, high)
    return layer.mapping.to_weights(planes, low, high)


def _strength(layer: CrossbarLayer, weights: Tensor, index: int, age: float) -> Tensor:
    """For each output, the mean magnitude that its tile reads out when the rows are driven one at a time."""
    readings, operands = layer.array.probe(layer.needs, weights)
    if layer.outputs is not None:
        with noise_scope(layer.key(f"tile {index}: probe at {float(age)}")):
            readings = layer.outputs(readings, unit=weights.new_ones(()), **operands)
    parts = readings.abs().mean(0).split(cut(len(weights), layer.hardware.cols))
    return torch.cat([part.mean().expand(len(part)) for part in parts]).clamp_min(1e-4)[:, None]
