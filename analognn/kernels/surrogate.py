"""A value with another's derivative."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from analognn._torch_private import is_plain_eager


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Give one tensor's value the derivative of another.

    The usual `surrogate + (value - surrogate).detach()` rounds, and turns infinity into NaN.

    Args:
        value: What the forward pass gives.
        surrogate: What the gradient goes to.

    Returns:
        Exactly `value`, with the derivative of `surrogate`.

    Example:
        >>> x = torch.tensor([0.4], requires_grad=True)
        >>> torch.autograd.grad(ann.nn.straight_through(x.round(), x), x)
        (tensor([1.]),)
    """
    if has_torch_function_variadic(value, surrogate):
        return handle_torch_function(straight_through, (value, surrogate), value, surrogate)
    if value.shape != surrogate.shape:
        value, surrogate = torch.broadcast_tensors(value, surrogate)
    if not value.is_floating_point() and not value.is_complex():
        value = value.to(surrogate.dtype)
    if torch.compiler.is_compiling() or not is_plain_eager():
        return _Swap.apply(value.detach(), surrogate.to(value.dtype))
    # A copy's backward is the identity, and costs no Python.
    result = surrogate.to(value.dtype, copy=True)
    result.detach().copy_(value.detach())
    return result


def straight_through_shared(value: Tensor, surrogate: Tensor) -> Tensor:
    """`straight_through` without the copy, for a result that nobody writes to."""
    if is_plain_eager() and (value.shape, value.dtype) == (surrogate.shape, surrogate.dtype):
        return _Shared.apply(value.detach(), surrogate)
    return straight_through(value, surrogate)


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _Swap(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return surrogate.clone()
