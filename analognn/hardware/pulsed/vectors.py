"""A layer's input as the vectors that its array is driven with, one after another. A convolution's are its patches."""

from __future__ import annotations

from torch import Tensor

from analognn.graph import Product
from analognn.hardware.tiles import patches_of


def to_vectors(x: Tensor, product: Product) -> tuple[Tensor, tuple[int, ...]]:
    """`[vectors, rows]`, or `[groups, vectors, rows]` if there are several groups, and the axes that they came from."""
    dim = product.channel_dim
    if x.ndim < -dim or x.shape[dim] != product.channels:
        product(x, x.new_zeros(product.outputs, product.rows))  # for torch's own error
    if dim == -1:
        return x if x.ndim == 2 else x.reshape(-1, product.rows), x.shape[:-1]
    patches, positions = patches_of(x, product)
    patches = patches.permute(1, 0, 3, 2).reshape(product.groups, len(patches) * patches.shape[3], product.rows)
    return patches[0] if product.groups == 1 else patches, (*x.shape[:dim], *positions)


def from_vectors(y: Tensor, axes: tuple[int, ...], product: Product) -> Tensor:
    """The layer's result, from one for each vector."""
    if product.channel_dim == -1:
        return y if len(axes) == 1 else y.view(*axes, product.outputs)
    y = y if y.ndim == 2 else y.transpose(0, 1)
    return y.reshape(*axes, product.outputs).movedim(-1, product.channel_dim).contiguous()
