"""A fused operation with its settings, for tensors of one layout. It keeps the launches of its first call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled, uint8

from analognn._torch_private import direct_apply, is_plain_eager, lookalike_check
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.ir.loop import Launch
from analognn.kernels.runtime import reference
from analognn.kernels.runtime.fused_op import FusedOp

# Up to here, copying the input to get autograd's built-in identity node is cheaper than a Python Function.
_COPY_ELEMENTS = 1 << 16


class FusedCall:
    """Whoever calls it again must know that the tensors are like those that it was made for."""

    def __init__(self, fused_op: FusedOp, numbers: Sequence[float], tensors: Sequence[Tensor]) -> None:
        self.fused_op, self.numbers = fused_op, numbers
        self._shapes = [tensor.shape for tensor in tensors]
        self._sums = [
            None if self._shapes[slot] == self._shapes[0] else self._shapes[slot] for slot in fused_op.targets
        ]
        self._forward: Launch | None = None
        self._backward: tuple[Callable[..., bool], Launch] | None = None
        # What makes the output, where that needs no Function.
        self._allocate: Callable[[Tensor], Tensor] | None = None
        if not fused_op.differentiable:
            self._allocate = empty_like
        elif fused_op.identity and tensors[0].numel() <= _COPY_ELEMENTS:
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

    def forward(self, keys: Sequence[int], tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `backward` needs. Autograd is not told."""
        fused_op, x = self.fused_op, tensors[0]
        y = empty_like(x)
        saved = [empty_like(x, dtype=uint8)] if fused_op.masked else []
        (self._forward or self._first)((*tensors, y, *saved), self.numbers, keys)
        for slot in fused_op.saved:
            saved.append(tensors[slot])
        return y, saved

    def _first(self, tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> None:
        self._forward = self.fused_op.forward_kernel.run(tensors, numbers, keys)
        if self._forward is None:  # the keys are already taken, so the effects cannot start again
            count = len(self._shapes)
            with torch.no_grad():
                values = reference.evaluate(self.fused_op.forward, tensors[:count], numbers, keys)
                for output, value in zip(tensors[count:], values, strict=True):
                    output.detach().copy_(value)

    def backward(self, keys: Sequence[int], saved: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        """The gradient of each tensor."""
        fused_op = self.fused_op
        results: list[Tensor | None] = [None] * len(self._shapes)
        for slot in fused_op.passed:
            results[slot] = grad
        if fused_op.targets:
            inputs = list(saved)
            inputs.insert(fused_op.grad_position, grad)
            outputs = self._gradients(keys if fused_op.redraws else (), inputs, grad)
            for index, slot in enumerate(fused_op.targets):
                results[slot] = outputs[index]
        return results

    def _gradients(self, keys: Sequence[int], inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
        fused_op, known = self.fused_op, self._backward
        if known is not None and not known[0](*inputs):
            known = None
        if not is_grad_enabled() and (known or (is_plain_eager() and _readable(inputs, grad, fused_op))):
            outputs = []
            for shape in self._sums:
                outputs.append(empty_like(inputs[0], dtype=grad.dtype) if shape is None else grad.new_empty(shape))
            if known:
                known[1](inputs + outputs, self.numbers, keys)
                return outputs
            if launch := fused_op.backward_kernel.run(inputs + outputs, self.numbers, keys):
                self._backward = lookalike_check(*inputs), launch
                return outputs
        values = zip(fused_op.targets, reference.evaluate(fused_op.backward, inputs, self.numbers, keys), strict=True)
        return [value.expand(grad.shape).sum_to_size(self._shapes[slot]) for slot, value in values]


def _readable(inputs: list[Tensor], grad: Tensor, fused_op: FusedOp) -> bool:
    """Saved-tensor hooks may have handed back anything."""
    for i, tensor in enumerate(inputs):
        dtype = uint8 if fused_op.masked and i == 0 else fused_op.backward.dtype
        if not is_plain(tensor) or tensor.dtype is not dtype or tensor.device != grad.device:
            return False
    return True


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedCall, Sequence[int]], *tensors: Tensor) -> Tensor:
        fused_call, keys = ctx.call = call
        y, saved = fused_call.forward(keys, tensors)
        if saved:
            ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fused_call, keys = ctx.call
        return None, *fused_call.backward(keys, ctx.saved_tensors, grad)


_apply = direct_apply(_Fused)
