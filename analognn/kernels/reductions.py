"""Reductions that torch lacks, or makes slowly. The fused ones return None if they cannot take the tensors."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import is_plain_eager
from analognn.kernels.backends.kernel import is_plain, report_failure
from analognn.kernels.context import backend_for

_CPU = torch.device("cpu")
_LARGE = 4096  # elements, below which torch compares sooner
_REALS = (torch.float32, torch.float64)


def _readable(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in _REALS and is_plain(x) and is_plain_eager() and backend_for(_CPU) == "numba"


@functools.cache
def _routine(name: str, *arguments: Any) -> Any:
    try:
        return getattr(importlib.import_module("analognn.kernels.backends.cpu.launch"), name)(*arguments)
    except Exception as error:
        report_failure("numba", error)
        return None


def row_peaks(x: Tensor, least: float) -> Tensor | None:
    """The largest magnitude along the last axis, which is kept, or else `least`. NaN is the largest."""
    if not (x.numel() and _readable(x) and x.is_contiguous() and (routine := _routine("row_peaks", x.dtype))):
        return None
    out = x.new_empty((*x.shape[:-1], 1))
    routine(x, out, least)
    return out


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same, NaN included. Version counters miss fused optimisers and writes to `.data`."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    is_flat = a.numel() >= _LARGE and _readable(a) and is_plain(b) and a.stride() == b.stride() and _is_dense(a)
    if is_flat and (routine := _routine("same_bytes")):
        return routine(a, b)
    return torch.equal(bits_of(a), bits_of(b))


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or (x.ndim == 2 and x.T.is_contiguous())


def bits_of(x: Tensor) -> Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.resolve_neg().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
