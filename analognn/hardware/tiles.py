"""Cutting a layer's matrix into tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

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
