"""What a crossbar's tiles do in one use of their layer, and the sum of what their parts ask for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.crossbar.part import Part, TileWork
from analognn.hardware.statistics import wide
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate
from analognn.hardware.tiles import Tiles


def row_conductances(planes: Tensor, columns: Sequence[int]) -> Tensor:
    """From `[planes, outputs, rows]`, the sum of the devices on each row of each array, as `[arrays, rows]`."""
    return torch.stack([part.sum((0, 1)) for part in wide(planes).split(list(columns), 1)])


def power_shares(drives: Sequence[Tensor], technology: Technology) -> Tensor:
    """What the passes of each input take together, where one at full scale takes 1."""
    shares = (drive.abs() if technology.inputs == "pulse_width" else drive.abs().square_() for drive in drives)
    return reduce(torch.add, shares)


def loads(
    shares: Tensor, conductances: Tensor, tiles: Tiles, columns: Sequence[int], repeated: dict[int, Tensor] | None
) -> Tensor:
    """`[2, tiles, arrays]`: the number of vectors that each array is given, and its `TileWork.load` in µS."""
    product, found = tiles.product, []
    firsts = torch.tensor(list(itertools.accumulate(columns[:-1], initial=0)), device=shares.device)
    for index, (tile, start) in enumerate(tiles.placed(conductances.to(shares.dtype))):
        each = _by_output(product(shares, tile, start=start), product)
        if repeated is None:
            counts = each.new_full((len(each),), each.shape[1], dtype=torch.float64)
        else:
            is_given = _by_output(repeated[index].index_select(product.channel_dim, firsts), product)
            each, counts = each * is_given, is_given.sum(1, dtype=torch.float64)
        found.append(torch.stack([counts, each.sum(1, dtype=torch.float64)]))
    return torch.stack(found, 1).cpu()


def _by_output(values: Tensor, product: Product) -> Tensor:
    values = values.movedim(product.channel_dim, 0)
    return values.reshape(len(values), values.numel() // len(values))


def tile_estimate(
    applying: Sequence[Part],
    read_out: Part,
    work: TileWork,
    most: tuple[int | None, int | None],
    technology: Technology,
) -> Estimate:
    """One tile of at `most` so many rows and columns, from the parts that apply its inputs and that read it."""
    first, second = sum((part.cost(work, technology) for part in applying), Estimate()), read_out.cost(work, technology)
    both = first.beside(second) if technology.sample_and_hold else first + second
    capacity = (most[0] or work.rows) * (most[1] or work.columns)
    return both.with_overhead(technology) + Estimate(tiles=1, capacity=capacity)
