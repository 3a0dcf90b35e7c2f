"""The tiles that one product can serve together.

A tile of a linear layer is a slice of the input times a slice of the matrix, which costs nothing to take. A tile of a
convolution may begin in the middle of a channel, and has to be copied and padded. So all tiles of a convolution are
laid side by side once, and run as the groups of a single one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analognn._torch_private import outside_transforms, without_function_modes
from analognn.graph import Product
from analognn.hardware.tiles import Tiles


@dataclass(frozen=True)
class Windows:
    """Each tile lies within a window of `width` rows of the matrix, which are whole channels."""

    width: int
    starts: tuple[int, ...]  # of the windows in the matrix
    offsets: tuple[int, ...]  # of the tiles in their windows
    sizes: tuple[int, ...]  # of the tiles

    @property
    def are_full(self) -> bool:
        return self.sizes[-1] == self.width


class Bank(NamedTuple):
    """`product(x, matrix)` holds the sums of the tiles from `first` on, by group, then by tile, then by output."""

    product: Product
    x: Tensor
    matrix: Tensor
    first: int
    windows: Windows

    def multiply(self, x: Tensor, matrix: Tensor) -> list[Tensor]:
        """Each tile's sums for another input and other weights, which are laid out like `x` and `tiled()`."""
        return self.split(self.product(x, matrix if matrix.ndim == 2 else matrix.flatten(0, 2)))

    def split(self, sums: Tensor) -> list[Tensor]:
        if (count := len(self.windows.sizes)) == 1:
            return [sums]
        dim, groups = self.product.channel_dim, self.product.groups // count
        if groups == 1:
            return list(sums.unsafe_chunk(count, dim))  # they may be written to, as separate results could
        return [tile.flatten(dim - 1, dim) for tile in sums.unflatten(dim, (groups, count, -1)).unbind(dim - 1)]

    def tiled(self) -> Tensor:
        """The weights as `[groups, tiles, outputs, rows]`, or for a single tile as they are."""
        if (count := len(self.windows.sizes)) == 1:
            return self.matrix
        return self.matrix.view(self.product.groups // count, count, -1, self.windows.width)

    def per_output(self, values: Tensor) -> Tensor:
        """From `[outputs, tiles]` of the layer to a shape that broadcasts against `tiled()`."""
        if (count := len(self.windows.sizes)) == 1:
            return values.narrow(1, self.first, 1)
        return values.unflatten(0, (self.product.groups // count, -1)).transpose(1, 2)[..., None]

    def per_row(self, values: Callable[[int, Tensor], Tensor]) -> Tensor:
        """`values(rows, like)` of each tile, in a shape that broadcasts against `tiled()`."""
        return _per_row(values, self.windows, self.matrix.dtype, self.matrix.device)


def are_joined(tiles: Tiles, x: Tensor) -> bool:
    """An input of the wrong shape is left to torch, whose error is the clearer."""
    product = tiles.product
    return len(tiles.sizes) > 1 and product.channel_dim < -1 and x.shape[product.channel_dim] == product.channels


def banks_of(tiles: Tiles, x: Tensor, matrix: Tensor) -> list[Bank]:
    """Their tensors pass gradients on to `x` and `matrix`."""
    product = tiles.product
    if len(tiles.sizes) == 1:
        return [Bank(product, x, matrix, 0, _windows(tiles.sizes, 1))]
    if product.channel_dim == -1:
        parts = enumerate(zip(tiles.split(x), tiles.split(matrix), tiles.sizes, strict=True))
        return [Bank(_linear(n), part, tile, index, _windows((n,), 1)) for index, (part, tile, n) in parts]
    windows, count, dim = _windows(tiles.sizes, product.rows_per_channel), len(tiles.sizes), product.channel_dim
    if not windows.are_full:
        channels = _channels(windows, product.rows_per_channel, product.groups, product.channels, x.device)
        is_last = x.stride(dim) == 1 < x.stride(-1)
        x = x.movedim(dim, -1).index_select(-1, channels).movedim(-1, dim) if is_last else x.index_select(dim, channels)
    inputs, outputs = windows.width // product.rows_per_channel, product.outputs // product.groups
    sides = (inputs, outputs) if product.transposed else (outputs, inputs)
    groups = product.groups * count
    joined = replace(product, shape=(groups * sides[0], sides[1], *product.shape[2:]), groups=groups)
    return [Bank(joined, x, _SideBySide.apply(matrix, windows, product.groups), 0, windows)]


@lru_cache(maxsize=1024)
def _linear(rows: int) -> Product:
    return Product("", (1, rows))


@lru_cache(maxsize=1024)
def _windows(sizes: tuple[int, ...], per_channel: int) -> Windows:
    firsts = list(itertools.accumulate(sizes[:-1], initial=0))
    reach = max(first % per_channel + size for first, size in zip(firsts, sizes, strict=True))
    width = -(-reach // per_channel) * per_channel
    starts = [min(first - first % per_channel, sum(sizes) - width) for first in firsts]
    return Windows(width, tuple(starts), tuple(a - b for a, b in zip(firsts, starts, strict=True)), sizes)


def _constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Made once on its device, and fit for any later call."""

    @lru_cache(maxsize=1024)
    def made(*arguments: Any) -> Tensor:
        with outside_transforms(), without_function_modes(), torch.inference_mode(False):
            return make(*arguments)

    return made


@_constant
def _channels(windows: Windows, per_channel: int, groups: int, channels: int, device: torch.device) -> Tensor:
    every = torch.arange(channels, device=device).view(groups, -1)
    parts = [every.narrow(1, start // per_channel, windows.width // per_channel) for start in windows.starts]
    return torch.cat(parts, 1).flatten()


@_constant
def _per_row(values: Callable[[int, Tensor], Tensor], windows: Windows, dtype: torch.dtype, device: Any) -> Tensor:
    like, places = torch.empty(0, dtype=dtype, device=device), zip(windows.offsets, windows.sizes, strict=True)
    rows = [torch.nn.functional.pad(values(n, like), (at, windows.width - at - n)) for at, n in places]
    return rows[0] if len(rows) == 1 else torch.stack(rows)[:, None]


def ones(rows: int, like: Tensor) -> Tensor:
    return like.new_ones(rows)


class _SideBySide(torch.autograd.Function):
    """A matrix as its windows, with zeros beside the tiles. Autograd would make a whole gradient for each window."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, windows: Windows, groups: int) -> Tensor:
        grouped = matrix.unflatten(0, (groups, -1))
        result = torch.stack([grouped.narrow(2, start, windows.width) for start in windows.starts], 1)
        if not windows.are_full:
            result *= _per_row(ones, windows, matrix.dtype, matrix.device)
        return result.flatten(0, 2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        windows, groups = ctx.layout
        tiles = grad.reshape(groups, len(windows.sizes), -1, windows.width).unbind(1)
        parts = map(Tensor.narrow, tiles, itertools.repeat(2), windows.offsets, windows.sizes)
        return torch.cat(list(parts), 2).reshape(-1, sum(windows.sizes)), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _SideBySide.forward(tangent, *ctx.layout)
