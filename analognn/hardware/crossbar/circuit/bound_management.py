"""Repeating a product that has clipped, with a smaller input (Gokmen et al., Front. Neurosci. 11, 538, 2017)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from analognn._torch_private import transform_depth

_LARGEST_FACTOR, _LEAST_STEPS = 1000, 0.25  # aihwkit's limits: on the factor, and on that times the DAC's step


def factors(dac_bits: int | None) -> list[int]:
    """By which the input is divided in each attempt. Each doubling costs it a bit, and doubles the output noise."""
    limit = _LARGEST_FACTOR if dac_bits is None else min(_LARGEST_FACTOR, _LEAST_STEPS * (2 ** (dac_bits - 1) - 1))
    found = [1]
    while found[-1] <= limit:
        found.append(2 * found[-1])
    return found


def saturation(top: float, dtype: torch.dtype) -> float:
    """From which a reading counts as one at the ADC's end, `top`, after it was scaled and rounded."""
    return top * (1 - 2 * torch.finfo(dtype).eps)


class TileSums:
    """Takes the place of the digital sum. It keeps the tiles apart, and notes which readings were at the ADC's ends."""

    def __init__(self, top: float) -> None:
        self._top = top
        self.sums: dict[int, Tensor] = {}
        self.clipped: dict[int, Tensor] = {}

    def add(self, tile: int, read: Callable[[Tensor | None], Tensor], unit: Tensor | None) -> None:
        reading = read(None)
        self.sums[tile] = self.sums[tile] + reading if tile in self.sums else reading
        if unit is not None:
            at_an_end = reading.detach().abs() >= unit * saturation(self._top, reading.dtype)
            self.clipped[tile] = self.clipped[tile] | at_an_end if tile in self.clipped else at_an_end


def managed(
    attempt: Callable[[int, dict[int, Tensor]], TileSums], dac_bits: int | None, columns: Sequence[int], axis: int
) -> Tensor:
    """The sum over the tiles of each input vector's first attempt in which no output of that array clipped.

    `columns` are the arrays' numbers of outputs, which lie along `axis`. An attempt is told its factor, and for each
    tile the outputs that still wait for it.
    """
    sums: dict[int, Tensor] = {}
    waiting: dict[int, Tensor] = {}
    for factor in factors(dac_bits):
        made = attempt(factor, waiting)
        for tile, clipped in made.clipped.items():
            arrays = [part.any(axis, keepdim=True).expand(part.shape) for part in clipped.split(list(columns), axis)]
            if tile in sums:
                sums[tile] = torch.where(waiting[tile], made.sums[tile], sums[tile])
                waiting[tile] = waiting[tile] & torch.cat(arrays, axis)
            else:
                sums[tile], waiting[tile] = made.sums[tile], torch.cat(arrays, axis)
        can_look = not transform_depth() and not sums[0].is_meta
        if can_look and not torch.stack([one.any() for one in waiting.values()]).any():
            break
    return torch.stack(list(sums.values())).sum(0)
