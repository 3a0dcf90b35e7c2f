"""A chip's matrix product as one autograd node, for every kind of layer.

The node multiplies by the weights that the chip holds, tile by tile, and sends the gradient to the trained weights.
Built from slices, autograd would copy the tiles' gradients together, which costs a wide layer a third of its step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn._torch_private import direct_apply, is_plain_eager, transform_depth
from analognn.graph import GraphError, Product
from analognn.hardware.tiles import Tiles
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.surrogate import straight_through_shared


class Array(nn.Module):
    """The three products of a layer, as an exact array makes them. A subclass may override any of them.

    All tensors are in the model's units. `x` is the input as the array is driven with it, `matrix` the weights that it
    holds, and `grads` the gradient of each tile's sums. Autograd does not look inside these methods.
    """

    def forward(self, x: Tensor, matrix: Tensor, tiles: Tiles, bias: Tensor | None = None) -> list[Tensor]:
        """The sums of each tile. A `bias` is given only with a single tile."""
        product = tiles.product
        if len(tiles.sizes) == 1 or x.shape[product.channel_dim] != product.channels:  # torch's error is the clearer
            return [product(x, matrix, bias)]
        if product.channel_dim == -1:
            return list(map(F.linear, tiles.split(x), tiles.split(matrix)))
        return [product(x, tile, start=start) for tile, start in tiles.placed(matrix)]

    def backward(self, grads: Sequence[Tensor], x: Tensor | None, matrix: Tensor, tiles: Tiles) -> Tensor:
        """The gradient of the input. A linear layer with frozen weights does not keep `x`."""
        product, dim = tiles.product, tiles.product.channel_dim
        if x is None or dim == -1:
            result = _side_by_side([_rows(grad) for grad in grads], matrix, tiles)
            return result if grads[0].ndim == 2 else result.reshape(*grads[0].shape[:-1], result.shape[1])
        if len(grads) == 1:
            return _convolution_gradients(product, grads[0], x, matrix, of_matrix=False)[0]
        grouped = (*x.shape[:dim], product.groups, -1, *x.shape[dim + 1 :])
        total = grads[0].new_zeros(x.shape)
        for grad, (tile, start) in zip(grads, tiles.placed(matrix), strict=True):
            part = _convolution_gradients(product, grad, *product.tile_operands(x, tile, start), of_matrix=False)[0]
            if part.numel():  # neighbouring tiles may share a channel
                part = part.reshape(grouped)
                total.view(grouped).narrow(dim, start // product.rows_per_channel, part.shape[dim]).add_(part)
        return total

    def accumulate(self, grads: Sequence[Tensor], x: Tensor, matrix: Tensor, tiles: Tiles) -> Tensor:
        """The gradient of the weights: the outer products of `grads` and `x`, added up over the batch."""
        product = tiles.product
        if product.channel_dim == -1:
            return _side_by_side([_rows(grad).t() for grad in grads], _rows(x), tiles)
        parts = []
        for grad, (tile, start) in zip(grads, tiles.placed(matrix), strict=True):
            padded = _convolution_gradients(product, grad, *product.tile_operands(x, tile, start), of_input=False)[1]
            parts.append(padded.narrow(1, start % product.rows_per_channel, tile.shape[1]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def _side_by_side(lefts: Sequence[Tensor], right: Tensor, tiles: Tiles) -> Tensor:
    """Each of `lefts` times its tile of `right`, joined along the rows of the matrix."""
    if len(lefts) == 1:
        return torch.mm(lefts[0], right)
    pairs = zip(lefts, tiles.split(right), strict=True)
    if torch.is_grad_enabled() or not is_plain(lefts[0]):
        return torch.cat([left.mm(part) for left, part in pairs], 1)
    result = right.new_empty(len(lefts[0]), right.shape[1])
    for (left, part), out in zip(pairs, tiles.split(result), strict=True):
        torch.mm(left, part, out=out)
    return result


def _convolution_gradients(
    product: Product, grad: Tensor, x: Tensor, matrix: Tensor, of_input: bool = True, of_matrix: bool = True
) -> tuple[Any, Any]:
    """The gradients of `x` and of `matrix` in the convolution `product(x, matrix)`, as far as they are wanted."""
    weight, shape = product.to_weight(matrix), x.shape
    options = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0} | product.options
    stride, padding, dilation, output_padding = (
        [value] * (weight.ndim - 2) if not isinstance(value, list | tuple) else list(value)
        for value in options.values()
    )
    if isinstance(padding[0], str):  # "same" puts an odd amount's extra at the far end
        pairs = zip(dilation * weight.ndim, weight.shape[2:], strict=False)
        totals = [step * (size - 1) if padding[0] == "same" else 0 for step, size in pairs]
        padding, x = [total // 2 for total in totals], F.pad(x, [n for total in totals[::-1] for n in (0, total % 2)])
    if x.ndim < weight.ndim:
        grad, x = grad[None], x[None]
    settings = stride, padding, dilation, product.transposed, output_padding, product.groups
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *settings, (of_input, of_matrix, False)
    )
    if of_input:
        padded = grad_x if grad_x.ndim == len(shape) else grad_x.squeeze(0)
        grad_x = padded if padded.shape == shape else padded[tuple(map(slice, shape))]
    return grad_x if of_input else None, product.to_matrix(grad_weight) if of_matrix else None


def is_exact(array: Array) -> bool:
    """Whether all three of its products are those of `Array`."""
    kind = type(array)
    return (kind.forward, kind.backward, kind.accumulate) == (Array.forward, Array.backward, Array.accumulate)


class _AnalogProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, held: Tensor, array: Array, tiles: Tiles
    ) -> tuple[Tensor, ...]:
        ctx.array, ctx.tiles = array, tiles
        wants_x, wants_matrix = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            x if wants_matrix or len(tiles.product.shape) > 2 else None, held, matrix if wants_x else None
        )
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            # Torch 2.8 would keep their casts, which have no gradient in here, for the model's other uses of them.
            x, held, bias = x.detach(), held.detach(), None if bias is None else bias.detach()
        if x.ndim > 2 and not x.is_contiguous():  # torch then picks its way to multiply, and so to round, by this flag
            held = held.detach().requires_grad_(matrix.requires_grad)
        return tuple(array.forward(x, held, tiles, bias))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, held, matrix), array, tiles, first = ctx.saved_tensors, ctx.array, ctx.tiles, grads[0]
        wants_x, wants_matrix, wants_bias = ctx.needs_input_grad[:3]
        if wants_x and torch.is_grad_enabled():  # for a second derivative
            held = straight_through_shared(held, matrix)
        if held.dtype != first.dtype or (x is not None and x.dtype != first.dtype):  # the forward pass was autocast
            x, held = None if x is None else x.to(first.dtype), held.to(first.dtype)
        if wants_x and len(grads) == 1 and tiles.product.channel_dim < -1 and is_exact(array):  # both in one call
            grad_x, grad_matrix = _convolution_gradients(tiles.product, first, x, held, of_matrix=wants_matrix)
        else:
            grad_x = array.backward(grads, x, held, tiles) if wants_x else None
            grad_matrix = array.accumulate(grads, x, held, tiles) if wants_matrix else None
        axes = [axis for axis in range(-first.ndim, 0) if axis != tiles.product.channel_dim]
        grad_bias = None if not wants_bias else first.sum(axes) if axes else first
        return grad_x, grad_matrix, grad_bias, None, None, None


_apply = direct_apply(_AnalogProduct)


def analog_product(
    array: Array, x: Tensor, matrix: Tensor, held: Tensor, tiles: Tiles, bias: Tensor | None = None
) -> Sequence[Tensor]:
    """Each tile's sums of `x` times `held`. The gradient of `held` goes to `matrix`."""
    if is_plain(x) and x.is_floating_point() and not x.is_nested and is_plain_eager():
        return _apply(x, matrix, bias, held, array, tiles)
    # Under torch.func, and for sparse or complex tensors, autograd knows the products of an exact array itself.
    if not is_exact(array):
        if transform_depth():
            raise GraphError(
                f"{type(array).__name__} has products of its own, which torch.func cannot follow. Use backward()."
            )
        return _AnalogProduct.apply(x, matrix, bias, held, array, tiles)
    return array.forward(x, held if held is matrix else straight_through_shared(held, matrix), tiles, bias)
