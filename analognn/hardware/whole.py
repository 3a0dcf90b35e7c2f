"""A small dense layer as one autograd node.

Its step is so short that module calls, autograd nodes and their checks cost more than the effects. A `Pass` makes the
launches and products of the layer's `forward`, in the same order, and so gives the same bits. It is kept for as long
as nothing changes that it has built in. Whatever could see inside the layer sends the call through `forward`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from analognn._torch_private import children_by_name, direct_apply, lookalike_check, saved_tensor_hook
from analognn.graph import Product
from analognn.hardware.dense import is_dense
from analognn.kernels import straight_through
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.context import backend_for, local
from analognn.kernels.guards import Guard, compiled
from analognn.kernels.pinned import Pinned, Unpinnable

# Of the input, the matrix and the result. Above it Python no longer counts, and one node would hold more at once.
_MAX_ELEMENTS = 1 << 20
_MAX_PASSES = 4
_PAUSE = 200  # calls between two attempts at a pass, which may not pay if shapes or settings keep changing

Saved = Sequence[Tensor | None]


class Pass:
    """A layer's two directions for tensors like those that it was made for: x, the matrix, and perhaps others."""

    def __init__(self, layer: nn.Module, x: Tensor, **operands: Tensor) -> None:
        self._children = children_by_name(layer)
        self.guards: list[Guard] = []
        self.wants_x = x.requires_grad
        self.inputs = self.pin("inputs", x, **operands)

    def pin(self, name: str, x: Tensor, **operands: Tensor) -> Pinned:
        children = self._children
        if children.get(name) is None:
            raise Unpinnable
        pinned = Pinned(children[name], x, **operands)
        self.guards += [(operator.getitem, children, name, children[name]), *pinned.guards]
        return pinned

    def forward(self, product: Product, *tensors: Any) -> tuple[Tensor, Saved]:
        """The result, and what to save: x and the matrix as the chip gets them, the mask of x, and then the rest."""
        raise NotImplementedError

    def backward(self, grad: Tensor, *saved: Any) -> Saved:
        raise NotImplementedError


def like_sums(x: Tensor, matrix: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(matrix)).requires_grad_()


class _Kept(NamedTuple):
    arity: int
    alike: Callable[..., bool]
    holds: Callable[[], bool]
    run: Pass


class _Passes:
    def __init__(self) -> None:
        self.kept: list[_Kept] = []
        self.pause = 2


class WholeLayer(nn.Module):
    # A slot, so that the passes are no part of the module's state: pickles and copies leave them behind.
    __slots__ = ("_passes",)
    _passes: _Passes

    def _as_one_node(self, kind: Callable[..., Pass], product: Product, *tensors: Tensor) -> Tensor | None:
        """The layer's result, or None if `forward` must do the work."""
        if is_dynamo_compiling() or type(product) is not Product or not is_grad_enabled():
            return None
        if local.observers or has_torch_function(tensors) or saved_tensor_hook() or product.shape != tensors[1].shape:
            return None
        try:
            passes = self._passes
        except AttributeError:
            object.__setattr__(self, "_passes", passes := _Passes())
        passes.pause -= 1
        for arity, alike, holds, run in passes.kept:
            if arity == len(tensors) and alike(*tensors) and holds():
                return _apply((run, product), *tensors)
        if passes.pause <= 0:
            passes.pause = _PAUSE
            if (kept := _made(kind, self, product, tensors)) is not None:
                passes.kept = [kept, *(other for other in passes.kept if other.holds())][:_MAX_PASSES]
        return None


def _made(kind: Callable[..., Pass], layer: nn.Module, product: Product, tensors: Sequence[Tensor]) -> _Kept | None:
    x, matrix = tensors[:2]
    if not (_suits(x, matrix, product) and all(_is_alike(x, tensor) for tensor in tensors)):
        return None
    try:
        run = kind(layer, *tensors)
    except Unpinnable:
        return None
    backend = (_uses_backend, x.device, backend_for(x.device), True)
    return _Kept(len(tensors), lookalike_check(*tensors), compiled([backend, *run.guards]), run)


def _suits(x: Tensor, matrix: Tensor, product: Product) -> bool:
    if x.ndim < 2 or not matrix.requires_grad or product.transposed or not is_dense(x, matrix, product):
        return False
    sizes = x.numel(), x.shape[:-1].numel() * len(matrix), matrix.numel()
    fused = x.dtype in (torch.float32, torch.float64) and backend_for(x.device) != "torch"
    return fused and min(sizes) > 0 and max(sizes) <= _MAX_ELEMENTS


def _is_alike(x: Tensor, tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_contiguous() and (tensor.dtype, tensor.device) == (x.dtype, x.device)


def _uses_backend(device: torch.device, backend: str) -> bool:
    return backend_for(device) == backend


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Pass, Product], *tensors: Tensor) -> Tensor:
        run, product = call
        ctx.run = run
        y, saved = run.forward(product, *tensors)
        ctx.save_for_backward(*(tensors[:2] if run.wants_x else (None, None)), *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.run
        x, matrix, driven, held, mask, *rest = ctx.saved_tensors
        if x is not None and is_grad_enabled():  # for a second derivative, each gets its history back
            driven, held = straight_through(driven, run.inputs.backward(mask, x)[0]), straight_through(held, matrix)
        return None, *run.backward(grad, driven, held, mask, *rest)


_apply = direct_apply(_Whole)
