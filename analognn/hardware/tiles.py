"""Cutting a matrix into tiles, and writing a tile's weights to pairs of devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.crossbar.devices import Device
from analognn.kernels import normal, uniform


@cache
def cut(length: int, limit: int | None) -> tuple[int, ...]:
    """The sizes of the fewest near-equal pieces of at most `limit`, the larger ones first."""
    count = max(1, -(-length // limit)) if limit else 1
    size, larger = divmod(length, count)
    return (size + 1,) * larger + (size,) * (count - larger)


def parts(tensor: Tensor, sizes: tuple[int, ...]) -> Sequence[Tensor]:
    """One view for each tile, along the last axis."""
    return (tensor,) if len(sizes) == 1 else tensor.split_with_sizes(sizes, -1)


def stacks(matrix: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """The matrix as one or two views `[outputs, tiles, rows]` of equal tiles, so that one call serves many tiles."""
    if sizes[0] == sizes[-1]:
        return [matrix.reshape(len(matrix), len(sizes), sizes[0])]
    edge = sizes.count(sizes[0]) * sizes[0]
    larger, smaller = matrix.split([edge, matrix.shape[1] - edge], 1)
    return [larger.unflatten(1, (-1, sizes[0])), smaller.unflatten(1, (-1, sizes[-1]))]


def feeds(x: Tensor, sizes: tuple[int, ...], product: Product) -> Sequence[Callable[[Tensor], Tensor]]:
    """For each tile, the function that multiplies its part of `x` by a matrix of the tile's shape."""
    if len(sizes) == 1:
        return [lambda matrix: product(x, matrix)]
    step = product.rows_per_channel
    if product.groups > 1 or sizes[0] % step or sizes[-1] % step:
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [lambda matrix, start=start: product(x, matrix, start=start) for start in starts]
    # One split has a backward of one pass. Each slice of its own would fill a whole tensor with zeros.
    slices = x.split([size // step for size in sizes], product.channel_dim)
    return [lambda matrix, part=part: _narrowed(product, matrix)(part, matrix) for part in slices]


def _narrowed(product: Product, tile: Tensor) -> Product:
    channels = tile.shape[1] // product.rows_per_channel
    head = (channels, product.outputs) if product.transposed else (product.outputs, channels)
    return dataclasses.replace(product, shape=head + product.shape[2:])


def write_pairs(
    weights: Tensor, device: Device | None, age: float, stuck: tuple[float, float], key: Callable[[str], int]
) -> Tensor:
    """Write weights in [-1, 1] as differences of two conductances, and read them back at `age`.

    The idle device of each pair is written to the lowest conductance, and is as imperfect as the other.
    `stuck` holds the shares of devices that stay at the lowest and at the highest conductance.
    """
    low, high = (0.0, 1.0) if device is None else device.window
    pairs = low + (high - low) * torch.stack([weights, -weights]).clamp_min(0)
    if device is not None:
        pairs = device.conductance(
            pairs, age, lambda name: normal((2, *weights.shape), key(name), dtype=weights.dtype, device=weights.device)
        )
    if any(stuck):
        fate = uniform(pairs.shape, key("stuck"), dtype=weights.dtype, device=weights.device)
        pairs = pairs.masked_fill(fate < stuck[0], low).masked_fill(fate > 1 - stuck[1], high)
    return (pairs[0] - pairs[1]) / (high - low)
