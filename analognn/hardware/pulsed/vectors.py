"""A layer's input as the vectors that its array is driven with, one after another. A convolution's are its patches."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from analognn._torch_private import without_function_modes
from analognn.graph import Product


def to_vectors(x: Tensor, product: Product) -> tuple[Tensor, tuple[int, ...]]:
    """`[vectors, rows]`, or `[groups, vectors, rows]` if there are several groups, and the axes that they came from."""
    dim = product.channel_dim
    if x.ndim < -dim or x.shape[dim] != product.channels:
        product(x, x.new_zeros(product.outputs, product.rows))  # for torch's own error
    if dim == -1:
        return x if x.ndim == 2 else x.reshape(-1, product.rows), x.shape[:-1]
    options = tuple((name, tuple(one) if isinstance(one, list) else one) for name, one in product.options.items())
    taps = _taps(x.shape[dim + 1 :], product.shape[2:], product.transposed, options, x.device)
    pixels = F.pad(x.flatten(dim + 1), (1, 0))  # the first stands for all padding
    patches = pixels.index_select(-1, taps.flatten())
    images = x.shape[:dim].numel()
    patches = patches.view(images, product.groups, product.rows, taps[0].numel()).permute(1, 0, 3, 2)
    patches = patches.reshape(product.groups, images * taps[0].numel(), product.rows)
    return patches[0] if product.groups == 1 else patches, (*x.shape[:dim], *taps.shape[1:])


def from_vectors(y: Tensor, axes: tuple[int, ...], product: Product) -> Tensor:
    """The layer's result, from one for each vector."""
    if product.channel_dim == -1:
        return y if len(axes) == 1 else y.view(*axes, product.outputs)
    y = y if y.ndim == 2 else y.transpose(0, 1)
    return y.reshape(*axes, product.outputs).movedim(-1, product.channel_dim).contiguous()


@functools.lru_cache(maxsize=64)
def _taps(
    size: tuple[int, ...], kernel: tuple[int, ...], transposed: bool, options: Any, device: torch.device
) -> Tensor:
    """`[kernel positions, *output positions]`: the pixel that each reads, counted from 1, or 0 for padding.

    The convolution itself says so, when it is given the pixels' numbers and a kernel for each position.
    """
    with torch.inference_mode(False), without_function_modes():
        one = Product("", (1, 1, *kernel), transposed=transposed, options=dict(options))
        pixels = torch.arange(1, 1 + torch.Size(size).numel(), dtype=torch.float64, device="cpu").view(1, *size)
        return one(pixels, torch.eye(one.rows, dtype=torch.float64, device="cpu")).round().long().to(device)
