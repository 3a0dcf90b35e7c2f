"""Reductions that torch lacks, or makes slowly. The fused ones return None if they cannot take the tensors."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import is_plain_eager, lookalike_check
from analognn.kernels import context
from analognn.kernels.backends.kernel import Kernel, is_plain, report_failure
from analognn.kernels.context import backend_for
from analognn.kernels.ir.expr import Expr, leaf
from analognn.kernels.ir.loop import MAX_ELEMENTS, Loop

_CPU = torch.device("cpu")
_REALS = (torch.float32, torch.float64)
_MAX_SIZES = 256

Terms = Callable[..., tuple[Expr, Expr]]


def _readable(*tensors: Tensor) -> bool:
    dtype = tensors[0].dtype
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.dtype is dtype and is_plain(tensor)):
            return False
    return dtype in _REALS and is_plain_eager() and backend_for(_CPU) == "numba"


class Sums(threading.local):
    """Sums two terms over tensors of one shape, and a last one that is a scalar."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._known: dict[int, tuple[Callable[..., bool], Any, tuple[Tensor, ...], Tensor]] = {}

    def __call__(self, *tensors: Tensor) -> list[float] | None:
        size = tensors[0].numel()
        if size in self._known:
            alike, launch, outputs, both = self._known[size]
            if alike(*tensors) and context.chosen in (None, "numba"):
                launch(tensors + outputs, (), ())
                return both.tolist()
        if not (1 < size <= MAX_ELEMENTS and _readable(*tensors)):
            return None
        both = tensors[0].new_empty(2)
        outputs = both.unbind()
        launch = _kernel(self._terms, len(tensors), both.dtype).run(tensors + outputs, (), ())
        if launch is None:
            return None
        if len(self._known) >= _MAX_SIZES:
            self._known.clear()
        self._known[size] = lookalike_check(*tensors), launch, outputs, both
        return both.tolist()


@functools.cache
def _kernel(terms: Terms, count: int, dtype: torch.dtype) -> Kernel:
    inputs = tuple(leaf("tensor", dtype, slot) for slot in range(count))
    return Kernel(Loop(dtype, inputs, terms(*inputs), frozenset(inputs[-1:]), 0, 0), "numba")


@functools.cache
def _peaks_routine(dtype: torch.dtype) -> Any:
    try:
        return importlib.import_module("analognn.kernels.backends.cpu.launch").row_peaks(dtype)
    except Exception as error:
        report_failure("numba", error)
        return None


def row_peaks(x: Tensor, least: float) -> Tensor | None:
    """The largest magnitude along the last axis, which is kept, or else `least`. NaN is the largest."""
    if not (x.numel() and _readable(x) and x.is_contiguous() and (routine := _peaks_routine(x.dtype))):
        return None
    out = x.new_empty((*x.shape[:-1], 1))
    routine(x, out, least)
    return out


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same, NaN included. Version counters miss fused optimisers and writes to `.data`."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.is_complex():
        a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.resolve_neg().view(bits), b.resolve_neg().view(bits))
