"""Reductions of CPU tensors that torch makes slowly. Each returns None if it cannot take the tensors."""

from __future__ import annotations

import functools
import importlib
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import is_plain_eager, lookalike_check
from analognn.kernels.backends.kernel import Kernel, is_plain, report_failure
from analognn.kernels.context import backend_for
from analognn.kernels.ir.expr import Expr, leaf
from analognn.kernels.ir.loop import MAX_ELEMENTS, Loop

_CPU = torch.device("cpu")
_REALS = (torch.float32, torch.float64)
_MAX_SIZES = 256
_PARALLEL = 1 << 16  # elements from which other threads are worth waking
_pack_peaks = struct.Struct("5qd4q").pack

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
            if alike(*tensors) and backend_for(_CPU) == "numba":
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
def _routine(name: str, dtype: torch.dtype) -> Any:
    try:
        return importlib.import_module("analognn.kernels.backends.cpu.launch").Routine(name, dtype)
    except Exception as error:
        report_failure("numba", error)
        return None


def _peaks_routine(x: Tensor) -> Any:
    return _routine("row_peaks", x.dtype) if x.numel() and _readable(x) and x.is_contiguous() else None


def row_peaks(x: Tensor, least: float) -> Tensor | None:
    """The largest magnitude along the last axis, which is kept, or else `least`. NaN is the largest."""
    if (routine := _peaks_routine(x)) is None:
        return None
    size, length, out = x.numel(), x.shape[-1], x.new_empty((*x.shape[:-1], 1))
    routine(_pack_peaks, size >= _PARALLEL, size // length, 1, length, least, x.data_ptr(), out.data_ptr(), 0, 0)
    return out


class ScaledPeaks(threading.local):
    """`row_peaks` of a matrix that is cut into equal parts, again and again, in tensors that are reused.

    Beside a loop that has flushed the caches, one tiny torch operation costs as much as this whole call.
    """

    def __init__(self, rows: int, parts: int, length: int, least: float, dtype: torch.dtype) -> None:
        self.peaks = torch.empty((rows, parts, 1) if parts > 1 else (rows, 1), dtype=dtype, device=_CPU)
        memory = self.peaks.new_empty(parts * rows + 1)
        self.routine = _peaks_routine(memory)
        self._sizes = rows * parts * length >= _PARALLEL, rows, parts, length, least
        self._results = self.peaks, memory[-1], memory[:-1].split(rows)
        self._addresses = self.peaks.data_ptr(), memory.data_ptr()

    def __call__(self, matrix: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """The peaks, the peak of the scalar `factor`, and for each part their product. Nothing is checked."""
        peaks, scaled = self._addresses
        self.routine(_pack_peaks, *self._sizes, matrix.data_ptr(), peaks, factor.data_ptr(), scaled)
        return self._results


def products_at_outliers(
    x: Tensor, limit: Tensor, lefts: Sequence[Tensor], right: Tensor, sizes: Sequence[int], room: int
) -> tuple[float, float] | None:
    """Take a matrix product only at the elements where `|x| >= |limit|`, if no part has more than `room` of them.

    The columns of `x` and `right` are in parts of these `sizes`, and each part has its own left factor. The result is
    the sum of `min(0, product * sign(x))`, and the number of its terms.
    """
    (depth, length), parts, size = right.shape, len(sizes), x.numel()
    if not (size and x.shape[-1] == length == sum(sizes) and _readable(limit, x, right, *lefts)):
        return None
    if not (x.is_contiguous() and right.is_contiguous() and (routine := _routine("products_at_outliers", x.dtype))):
        return None
    table, start = [], 0
    for left, columns in zip(lefts, sizes, strict=True):
        if left.shape != (size // length, depth) or not left.is_contiguous():
            return None
        table += [start, start := start + columns, left.data_ptr()]
    scratch = array("d", bytes(8 * parts * (2 + 3 * room)))  # two totals for each part, and then its lists
    addresses = x.data_ptr(), right.data_ptr(), limit.data_ptr(), scratch.buffer_info()[0]
    routine(
        _pack_words, parts > 1 and size >= _PARALLEL, size // length, length, depth, room, parts, *addresses, *table
    )
    counts = scratch[1 : 2 * parts : 2]
    return None if min(counts) < 0 else (sum(scratch[: 2 * parts : 2]), sum(counts))


def _pack_words(*words: int) -> bytes:
    return array("q", words).tobytes()
