"""A program with its settings, for tensors of one layout. It keeps the launches that its first call worked out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled, uint8

from analognn._torch_private import direct_apply, is_plain_eager, lookalike_check
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.ir.loop import Launch
from analognn.kernels.runtime import reference
from analognn.kernels.runtime.fused_op import Program

# Up to here, copying the input to get autograd's built-in identity node is cheaper than a Python Function.
_COPY_ELEMENTS = 1 << 16


class Bound:
    """Whoever calls it again must know that the tensors are like those that it was made for."""

    def __init__(self, program: Program, numbers: Sequence[float], tensors: Sequence[Tensor]) -> None:
        self.program, self.numbers = program, numbers
        self._shapes = [tensor.shape for tensor in tensors]
        self._sums = [None if self._shapes[slot] == self._shapes[0] else self._shapes[slot] for slot in program.targets]
        self._forward: Launch | None = None
        self._backward: tuple[Callable[..., bool], Launch] | None = None
        # What makes the output, where that needs no Function.
        self._allocate: Callable[[Tensor], Tensor] | None = None
        if not program.differentiable:
            self._allocate = empty_like
        elif program.identity and tensors[0].numel() <= _COPY_ELEMENTS:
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
        program, x = self.program, tensors[0]
        y = empty_like(x)
        saved = [empty_like(x, dtype=uint8)] if program.masked else []
        (self._forward or self._first)((*tensors, y, *saved), self.numbers, keys)
        for slot in program.saved:
            saved.append(tensors[slot])
        return y, saved

    def _first(self, tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> None:
        self._forward = self.program.forward_kernel.run(tensors, numbers, keys)
        if self._forward is None:  # the keys are already taken, so the effects cannot start again
            count = len(self._shapes)
            with torch.no_grad():
                values = reference.evaluate(self.program.forward, tensors[:count], numbers, keys)
                for output, value in zip(tensors[count:], values, strict=True):
                    output.detach().copy_(value)

    def backward(self, keys: Sequence[int], saved: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        """The gradient of each tensor."""
        program = self.program
        results: list[Tensor | None] = [None] * len(self._shapes)
        for slot in program.passed:
            results[slot] = grad
        if program.targets:
            inputs = list(saved)
            inputs.insert(program.grad_position, grad)
            outputs = self._gradients(keys if program.redraws else (), inputs, grad)
            for index, slot in enumerate(program.targets):
                results[slot] = outputs[index]
        return results

    def _gradients(self, keys: Sequence[int], inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
        program, known = self.program, self._backward
        if known is not None and not known[0](*inputs):
            known = None
        if not is_grad_enabled() and (known or (is_plain_eager() and _readable(inputs, grad, program))):
            outputs = []
            for shape in self._sums:
                outputs.append(empty_like(inputs[0], dtype=grad.dtype) if shape is None else grad.new_empty(shape))
            if known:
                known[1](inputs + outputs, self.numbers, keys)
                return outputs
            if launch := program.backward_kernel.run(inputs + outputs, self.numbers, keys):
                self._backward = lookalike_check(*inputs), launch
                return outputs
        values = zip(program.targets, reference.evaluate(program.backward, inputs, self.numbers, keys), strict=True)
        return [value.expand(grad.shape).sum_to_size(self._shapes[slot]) for slot, value in values]


def _readable(inputs: list[Tensor], grad: Tensor, program: Program) -> bool:
    """Saved-tensor hooks may have handed back anything."""
    for i, tensor in enumerate(inputs):
        dtype = uint8 if program.masked and i == 0 else program.backward.dtype
        if not is_plain(tensor) or tensor.dtype is not dtype or tensor.device != grad.device:
            return False
    return True


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Bound, Sequence[int]], *tensors: Tensor) -> Tensor:
        bound, keys = ctx.call = call
        y, saved = bound.forward(keys, tensors)
        if saved:
            ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bound, keys = ctx.call
        return None, *bound.backward(keys, ctx.saved_tensors, grad)


_apply = direct_apply(_Fused)
