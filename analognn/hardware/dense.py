"""All tiles of a plain matrix product as one autograd node.

Composed from slices, the backward pass would compute each tile's gradients apart and then copy them together, which
costs a wide layer a third of its step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import direct_apply, is_plain_eager
from analognn.graph import Product
from analognn.hardware.crossbar.input_range import gradient_under, range_gradient
from analognn.hardware.statistics import sparse_clipping_pressure
from analognn.hardware.tiles import parts
from analognn.kernels import straight_through
from analognn.kernels.backends.kernel import is_plain


def is_dense(x: Tensor, matrix: Tensor, product: Product) -> bool:
    return (
        len(product.shape) == 2
        and x.shape[-1:] == matrix.shape[1:]  # torch's own error is the clearer one
        and is_plain(x)
        and is_plain(matrix)
        and is_plain_eager()
        and not _autocasts(x)
    )


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


class _DenseTiles(torch.autograd.Function):
    """Each tile's sums of `x` times `held`, with the gradient of `held` going to `matrix`.

    It also does the work of `InputRange.learn`, from the result of `InputRange.operands`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        limit: Tensor | None,
        raw: Tensor | None,
        held: Tensor,
        sizes: tuple[int, ...],
    ) -> tuple[Tensor, ...]:
        ctx.sizes = sizes
        ctx.save_for_backward(x, matrix, limit, raw, held)
        tiles = zip(parts(x, sizes), parts(held, sizes), strict=True)
        return tuple([torch.nn.functional.linear(part, tile) for part, tile in tiles])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix, limit, raw, held = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            held = straight_through(held, matrix)
        wants_x, wants_matrix = ctx.needs_input_grad[:2]
        return *tile_gradients(grads, x, held, ctx.sizes, wants_x, wants_matrix, limit, raw), None, None, None


def tile_gradients(
    grads: Sequence[Tensor],
    x: Tensor,
    held: Tensor,
    sizes: tuple[int, ...],
    wants_x: bool,
    wants_matrix: bool,
    limit: Tensor | None = None,
    raw: Tensor | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `x`, the matrix and `limit`, from those of each tile's sums."""
    shape, flat = x.shape, x.ndim == 2
    if not flat:
        x, grads = x.reshape(-1, shape[-1]), [grad.reshape(-1, grad.shape[-1]) for grad in grads]
    grad_x = grad_matrix = grad_limit = None
    if limit is not None and raw is not None and not wants_x:
        # A first layer needs the gradient of its input only where that clips.
        pressure = sparse_clipping_pressure(raw, limit, grads, held, sizes)
        grad_limit = None if pressure is None else gradient_under(limit.detach(), raw, *pressure)
    if wants_x or (raw is not None and grad_limit is None):
        grad_x = _side_by_side(grads, held, x, sizes)
        grad_x = grad_x if flat else grad_x.reshape(shape)
    if wants_matrix:
        grad_matrix = _side_by_side([grad.t() for grad in grads], x, held, sizes)
    if limit is not None and grad_limit is None:
        grad_limit = range_gradient(limit, raw, grad_x)
    return grad_x if wants_x else None, grad_matrix, grad_limit


def _side_by_side(lefts: Sequence[Tensor], right: Tensor, like: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Each of `lefts` times its part of `right`, joined into the shape of `like`."""
    if len(sizes) == 1:
        return torch.mm(lefts[0], right)
    pairs = zip(lefts, parts(right, sizes), strict=True)
    if torch.is_grad_enabled() or not is_plain(lefts[0]) or _autocasts(right):
        return torch.cat([left.mm(part) for left, part in pairs], 1)
    result = torch.empty_like(like)
    for (left, part), out in zip(pairs, parts(result, sizes), strict=True):
        torch.mm(left, part, out=out)
    return result


dense_tiles = direct_apply(_DenseTiles)
