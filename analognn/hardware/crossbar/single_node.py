"""A small dense layer that trains on a crossbar, as one autograd node."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.functional import linear

from analognn.graph import Product
from analognn.hardware.dense import tile_gradients
from analognn.hardware.statistics import TINY
from analognn.hardware.tiles import cut, parts
from analognn.hardware.whole import Pass, Saved, like_sums
from analognn.kernels.pinned import Unpinnable
from analognn.kernels.reductions import ScaledPeaks

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer


class CrossbarPass(Pass):
    """On the CPU, for equal tiles, past the range's warm-up, without read noise and IR drop."""

    def __init__(
        self, layer: CrossbarLayer, x: Tensor, matrix: Tensor, limit: Tensor, bias: Tensor | None = None
    ) -> None:
        self.sizes = sizes = cut(matrix.shape[1], layer.hardware.rows)
        if layer.magnitude is not None or sizes[0] != sizes[-1] or not matrix.is_cpu:
            raise Unpinnable
        self.stacked = len(matrix), len(sizes), sizes[0]
        self.scales = ScaledPeaks(*self.stacked, TINY, matrix.dtype)
        if self.scales.routine is None:
            raise Unpinnable
        super().__init__(layer, x, unit=limit.detach())
        self.guards.append((operator.getitem, vars(layer), "hardware", layer.hardware))
        self.guards.append((operator.getitem, self._children, "range", layer.range))
        self.guards.append((getattr, layer.range, "learns", layer.range.learns))
        self.wants_limit, self.learns = limit.requires_grad, limit.requires_grad and layer.range.learns
        self.has_bias = bias is not None
        stack = matrix.detach().view(self.stacked if len(sizes) > 1 else matrix.shape)
        self.weights = self.pin("weights", stack, unit=stack[..., :1])
        sums, unit = like_sums(x, matrix), matrix.detach()[:, 0]
        self.first = self.pin("outputs", sums, unit=unit, **({} if bias is None else {"total": bias}))
        self.later = self.pin("outputs", sums, unit=unit, total=like_sums(x, matrix)) if len(sizes) > 1 else self.first

    def forward(self, product: Product, x: Tensor, matrix: Tensor, limit: Tensor, *total: Any) -> tuple[Tensor, Saved]:
        sizes, tiled = self.sizes, len(self.sizes) > 1
        scales, unit, units = self.scales(matrix, limit)
        held = self.weights.forward(matrix.view(self.stacked) if tiled else matrix, scales)[0]
        held = held.view_as(matrix) if tiled else held
        product.report(held, *total)
        driven, inside = self.inputs.forward(x, unit)
        saved = [driven, held, inside, limit if self.wants_limit else None, x if self.learns else None]
        outputs = self.first
        for part, tile, unit in zip(parts(driven, sizes), parts(held, sizes), units, strict=True):
            y, mask = outputs.forward(linear(part, tile), unit, *total)
            outputs, total = self.later, (y,)
            saved.append(mask)
        return y, saved

    def backward(
        self, grad: Tensor, driven: Tensor, held: Tensor, inside: Any, limit: Any, raw: Any, *masks: Any
    ) -> Saved:
        first = self.first.backward(masks[0], grad)
        grads = [first[0]]
        for mask in masks[1:]:
            grads.append(self.later.backward(mask, grad)[0])
        grad_x, grad_matrix, grad_limit = tile_gradients(
            grads, driven, held, self.sizes, self.wants_x, True, limit, raw
        )
        if self.wants_x:
            grad_x = self.inputs.backward(inside, grad_x)[0]
        return (grad_x, grad_matrix, grad_limit, first[2]) if self.has_bias else (grad_x, grad_matrix, grad_limit)
