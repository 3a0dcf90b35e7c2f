"""The light that reaches each output of a mesh, added up over the blocks that share that output."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.tiles import patches_of
from analognn.kernels.reductions import block_squares

_PATCHES = 2**20  # elements that are copied out of the images at a time, on the CPU. They then stay in its cache


def block_powers(x: Tensor, matrices: Sequence[Tensor], product: Product, first: int, size: int) -> Tensor:
    """Σ |product(x, block)|², over the blocks of `size` rows of each matrix. These begin at the row `first`."""
    rows, dim = slice(first, first + matrices[0].shape[1]), product.channel_dim
    if dim == -1:
        vectors = x.reshape(-1, product.rows)[:, rows]
        total = block_squares([vectors] * len(matrices), [one.T[None] for one in matrices], size)
        return total.reshape(*x.shape[:-1], product.outputs)
    if matrices[0].shape[1] < product.rows:  # a tile needs the patches of its own channels only
        x, first = product.tile_operands(x, matrices[0], first)[0], first % product.rows_per_channel
        rows = slice(first, first + matrices[0].shape[1])
    images, totals = x.reshape(-1, *x.shape[dim:]), []
    count = _PATCHES // (images.shape[1:].numel() * product.rows_per_channel) if x.is_cpu else len(images) // 8
    groups = list(zip(*(one.chunk(product.groups) for one in matrices), strict=True))
    for some in images.split(max(count, 1)):
        patches, positions = patches_of(some, product)
        parts = [block_squares(own, [patches[:, at, rows]] * len(own), size) for at, own in enumerate(groups)]
        totals.append(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
    return torch.cat(totals).view(*x.shape[:dim], product.outputs, *positions)
