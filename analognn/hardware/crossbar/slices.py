"""The weights that a crossbar's layer multiplies by in one call: as programmed, or as training expects them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from analognn.hardware.crossbar.ageing import Aged
from analognn.hardware.crossbar.array import CrossbarArray
from analognn.hardware.crossbar.programming import expected_readings
from analognn.hardware.tiles import Tiles
from analognn.kernels import Chain
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr
from analognn.kernels.surrogate import straight_through_shared

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer


class Slice(NamedTuple):
    """A part of the weights that has arrays and ADCs of its own. A layer's slices add up to its weights."""

    matrix: Tensor  # what gets the gradient. Only the top slice's, which comes last, leads to the trained weights
    held: Tensor  # in the model's units
    scales: Tensor | None  # [outputs, tiles]: the weight that the tile's unit stands for. None if it is digital
    columns: dict[object, tuple[Tensor, ...]] | None = None  # those of `ProgrammedTiles`, if nothing changes `held`


def slices_of(layer: CrossbarLayer, matrix: Tensor, tiles: Tiles, aged: Aged | None) -> list[Slice]:
    site = layer.weight_site(tiles.product)
    if layer.training or not layer.needs_programming:
        slices = expected_slices(layer, matrix, tiles)
    else:
        *lower, top = (chip := layer.programmed(matrix.detach(), tiles.product)).slices
        # An array that someone has swapped in may derive something else each time.
        columns = chip.columns if type(layer.array) is CrossbarArray and not site.is_open else None
        slices = [
            *(Slice(held, held, scales, columns) for held, scales in lower),
            Slice(matrix, top[0], top[1], columns),
        ]
    noise = layer.weights if layer.training else None
    if layer.mapping.is_direct:
        return [_disturbed(layer, slices[0], "", tiles, aged, noise, site)]
    slices = [_disturbed(layer, one, f" {number}", tiles, aged, noise) for number, one in enumerate(slices)]
    offset = layer.mapping.recombination(*layer.hardware.window)[1]
    if offset or site.is_open:
        (unit,) = layer.made_once("unit", lambda: unit_of_each_weight(_scales(layer, matrix, tiles), tiles))
    if offset:
        slices.insert(0, Slice(digital := (offset * unit).to(matrix.dtype), digital, None))
    if site.is_open:  # it sees whole weights, and the top slice takes what it makes of them
        whole = straight_through_shared(slices[-1].held, slices[-1].matrix) + (rest := sum(s.held for s in slices[:-1]))
        changed = site(whole, unit, None, None) - rest
        slices[-1] = Slice(changed, changed.detach() if site.changes_values else slices[-1].held, slices[-1].scales)
    return slices


def expected_slices(layer: CrossbarLayer, matrix: Tensor, tiles: Tiles) -> list[Slice]:
    """With perfect devices, and without the digital part."""
    scales = _scales(layer, matrix, tiles)
    if layer.mapping.is_direct and layer.hardware.wires is None:
        return [Slice(matrix, matrix.detach(), scales)]
    factors = layer.mapping.recombination(*layer.hardware.window)[0]

    def mapped() -> tuple[Tensor, ...]:
        (unit,) = unit_of_each_weight(scales, tiles)
        readings = zip(expected_readings(layer, matrix / unit, tiles), factors, strict=True)
        *lower, top = ((one * (unit if factor == 1 else factor * unit)).to(matrix.dtype) for one, factor in readings)
        return *(one.detach() for one in lower), top

    pairs = zip(layer.made_once("mapped", mapped), factors, strict=True)
    return [Slice(one, one.detach(), scales * factor) for one, factor in pairs]


def _scales(layer: CrossbarLayer, matrix: Tensor, tiles: Tiles) -> Tensor:
    return layer.made_once("scales", lambda: (layer.mapping.scales(matrix.detach(), tiles),))[0]


def _disturbed(
    layer: CrossbarLayer,
    one: Slice,
    suffix: str,
    tiles: Tiles,
    aged: Aged | None,
    noise: Chain | None,
    site: Any = None,
) -> Slice:
    """With training's drift and noise, and then through `site`."""
    matrix, held, scales, columns = one
    assert scales is not None
    noise_scales, is_open = scales, site is not None and site.is_open
    if aged is not None:
        # Drift weakens the weights beside the tile's bound and noises. Compensation then magnifies all alike.
        if layer.hardware.drift_compensation:
            noise_scales, scales = _compensated(scales, numbers=(aged.error, aged.strength))
        else:
            (matrix,) = layer.made_once(f"drifted{suffix}", partial(_scaled, matrix, aged.strength))
            held, noise_scales = matrix.detach(), scales * (aged.error * aged.strength)
    # Unequal tiles draw their noise in two groups, which cannot share a kernel with a splice.
    if noise is not None and not (is_open and tiles.sizes[0] == tiles.sizes[-1]):
        (held,), noise = layer.made_once(f"noisy{suffix}", partial(_noisy, noise, held, noise_scales, tiles)), None
    if is_open:
        (unit,) = size = layer.made_once("unit", partial(unit_of_each_weight, scales, tiles))
        size = size if aged is None else layer.made_once("size", partial(unit_of_each_weight, noise_scales, tiles))
        matrix = site(straight_through_shared(held, matrix), unit, noise, None, unit=size[0])
        held = matrix.detach()
    return Slice(matrix, held, scales, columns)


@Calculation
def _compensated(scale: Expr, error: Expr, strength: Expr) -> tuple[Expr, Expr]:
    return scale * error, scale / strength


def _scaled(matrix: Tensor, factor: float) -> tuple[Tensor]:
    return (matrix * factor,)


def unit_of_each_weight(scales: Tensor, tiles: Tiles) -> tuple[Tensor]:
    return (torch.cat([s[:, None].expand(-1, n) for s, n in zip(scales.T, tiles.sizes, strict=True)], 1),)


def _noisy(noise: Chain, matrix: Tensor, scales: Tensor, tiles: Tiles) -> tuple[Tensor]:
    if len(tiles.sizes) == 1:
        return (noise(matrix, unit=scales),)
    stacks = tiles.stacks(matrix)
    units = scales[..., None].split([stack.shape[1] for stack in stacks], 1)
    pieces = [noise(stack, unit=unit).flatten(1) for stack, unit in zip(stacks, units, strict=True)]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1),)
