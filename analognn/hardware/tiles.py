"""Cutting a layer's matrix into tiles, and a convolution's input into patches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from analognn._torch_private import outside_transforms, without_function_modes
from analognn.graph import Product


@cache
def cut(length: int, limit: int | None) -> tuple[int, ...]:
    """The sizes of the fewest near-equal pieces of at most `limit`, the larger ones first."""
    count = max(1, -(-length // limit)) if limit else 1
    size, larger = divmod(length, count)
    return (size + 1,) * larger + (size,) * (count - larger)


class Tiles(NamedTuple):
    """A product whose matrix is cut along its rows. Each tile has `sizes[k]` rows, and all the outputs."""

    product: Product
    sizes: tuple[int, ...]

    def split(self, matrix: Tensor) -> Sequence[Tensor]:
        """A view for each tile, along the last axis."""
        return (matrix,) if len(self.sizes) == 1 else matrix.split_with_sizes(self.sizes, -1)

    def placed(self, matrix: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Each tile of the matrix, with the number of its first row."""
        return zip(self.split(matrix), itertools.accumulate(self.sizes, initial=0), strict=False)

    def stacks(self, matrix: Tensor) -> list[Tensor]:
        """The matrix as one or two views `[outputs, tiles, rows]` of equal tiles, so that one call serves many."""
        larger, smaller = self.sizes[0], self.sizes[-1]
        if larger == smaller:
            return [matrix.reshape(len(matrix), len(self.sizes), larger)]
        edge = self.sizes.count(larger) * larger
        return [matrix[:, :edge].unflatten(1, (-1, larger)), matrix[:, edge:].unflatten(1, (-1, smaller))]


def patches_of(x: Tensor, product: Product) -> tuple[Tensor, tuple[int, ...]]:
    """A convolution's input vectors as `[images, groups, rows, positions]`, and the shape of those positions."""
    dim = product.channel_dim
    options = tuple((name, tuple(one) if isinstance(one, list) else one) for name, one in product.options.items())
    taps = _taps(x.shape[dim + 1 :], product.shape[2:], product.transposed, options, x.device)
    pixels = F.pad(x.flatten(dim + 1), (1, 0)).flatten(0, -2)  # the first stands for all padding
    patches = pixels.gather(1, taps.view(1, -1).expand(len(pixels), -1))
    rows = x.shape[dim] // product.groups * product.rows_per_channel
    return patches.view(x.shape[:dim].numel(), product.groups, rows, taps[0].numel()), taps.shape[1:]


@lru_cache(maxsize=64)
def _taps(
    size: tuple[int, ...], kernel: tuple[int, ...], transposed: bool, options: Any, device: torch.device
) -> Tensor:
    """`[kernel positions, *output positions]`: the pixel that each reads, counted from 1, or 0 for padding.

    The convolution itself says so, when it is given the pixels' numbers and a kernel for each position.
    """
    with torch.inference_mode(False), without_function_modes(), outside_transforms():
        one = Product("", (1, 1, *kernel), transposed=transposed, options=dict(options))
        pixels = torch.arange(1, 1 + torch.Size(size).numel(), dtype=torch.float64, device="cpu").view(1, *size)
        return one(pixels, torch.eye(one.rows, dtype=torch.float64, device="cpu")).round().long().to(device)
