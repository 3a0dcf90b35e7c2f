"""A fused operation with its settings, for tensors of one layout. It keeps the launches of its first call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled, uint8

from analognn._torch_private import direct_apply, is_plain_eager, lookalike_check
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.ir.loop import Launch, working_type
from analognn.kernels.runtime import reference
from analognn.kernels.runtime.fused_op import FusedOp

# Up to here, copying the input to get autograd's built-in identity node is cheaper than a Python Function.
_COPY_ELEMENTS = 1 << 16


class FusedCall:
    """Whoever calls it again must know that the tensors are like those that it was made for."""

    def __init__(self, op: FusedOp, numbers: Sequence[float], tensors: Sequence[Tensor]) -> None:
        self.op, self.numbers = op, numbers
        self._shapes = [tensor.shape for tensor in tensors]
        # Each gradient's dtype, and its shape if it is a sum. That is never in a half type, and autograd converts it.
        self._results = [
            (tensor.dtype, None) if tensor.shape == tensors[0].shape else (op.backward.dtype, tensor.shape)
            for tensor in map(tensors.__getitem__, op.targets)
        ]
        self._forward: Launch | None = None
        self._backward: tuple[Callable[..., bool], Launch] | None = None
        # What makes the output, where that needs no Function.
        self._allocate: Callable[[Tensor], Tensor] | None = None
        if not op.differentiable:
            self._allocate = empty_like
        elif op.identity and tensors[0].is_cpu and tensors[0].numel() <= _COPY_ELEMENTS:
            self._allocate = Tensor.clone

    @property
    def has_launched(self) -> bool:
        return self._forward is not None

    def run(self, keys: Sequence[int], *tensors: Tensor) -> Tensor:
        if self._allocate is None:
            return _apply((self, keys), *tensors)
        y = self._allocate(tensors[0])
        (self._forward or self._first)((*tensors, y), self.numbers, keys)
        return y

    def _first(self, tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> None:
        self._forward = self.op.forward_kernel.run(tensors, numbers, keys)
        if self._forward is None:  # the keys are already taken, so the effects cannot start again
            count = len(self._shapes)
            with torch.no_grad():
                values = reference.evaluate(self.op.forward, tensors[:count], numbers, keys)
                for output, value in zip(tensors[count:], values, strict=True):
                    output.detach().copy_(value)

    def _gradients(self, keys: Sequence[int], inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
        op, known = self.op, self._backward
        if known is not None and not known[0](*inputs):
            known = None
        if not is_grad_enabled() and (known or (is_plain_eager() and _readable(inputs, grad, op))):
            outputs = [
                empty_like(inputs[0], dtype=dtype) if shape is None else grad.new_empty(shape, dtype=dtype)
                for dtype, shape in self._results
            ]
            if known:
                known[1](inputs + outputs, self.numbers, keys)
                return outputs
            if launch := op.backward_kernel.run(inputs + outputs, self.numbers, keys):
                self._backward = lookalike_check(*inputs), launch
                return outputs
        values = zip(op.targets, reference.evaluate(op.backward, inputs, self.numbers, keys), strict=True)
        return [value.expand(grad.shape).sum_to_size(self._shapes[slot]) for slot, value in values]


def _readable(inputs: list[Tensor], grad: Tensor, op: FusedOp) -> bool:
    """Saved-tensor hooks may have handed back anything."""
    for i, tensor in enumerate(inputs):
        dtype = uint8 if op.masked and i == 0 else op.backward.dtype
        if not is_plain(tensor) or working_type(tensor.dtype) is not dtype or tensor.device != grad.device:
            return False
    return True


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedCall, Sequence[int]], *tensors: Tensor) -> Tensor:
        fused_call, keys = ctx.call = call
        op, y = fused_call.op, empty_like(tensors[0])
        mask = (empty_like(y, dtype=uint8),) if op.masked else ()
        (fused_call._forward or fused_call._first)((*tensors, y, *mask), fused_call.numbers, keys)
        ctx.save_for_backward(*mask, *map(tensors.__getitem__, op.saved))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fused_call, keys = ctx.call
        op = fused_call.op
        results: list[Tensor | None] = [None] * len(fused_call._shapes)
        for slot in op.passed:
            results[slot] = grad
        if op.targets:
            inputs = [*ctx.saved_tensors]
            inputs.insert(op.grad_position, grad)
            outputs = fused_call._gradients(keys if op.redraws else (), inputs, grad)
            for slot, output in zip(op.targets, outputs, strict=True):
                results[slot] = output
        return None, *results


_apply = direct_apply(_Fused)
