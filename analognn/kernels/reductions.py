"""Reductions that torch lacks, or makes slowly. The fused ones return None if they cannot take the tensors."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from analognn._torch_private import is_plain_eager
from analognn.kernels.backends.cpu.layout import PATCH_COLUMNS, PATCH_ROWS
from analognn.kernels.backends.kernel import is_plain, report_failure
from analognn.kernels.context import backend_for

_CPU = torch.device("cpu")
_LARGE = 4096  # elements, below which torch compares sooner
_REALS = (torch.float32, torch.float64)


def _readable(x: Tensor) -> bool:
    return x.dtype in _REALS and _in_memory(x)


def _in_memory(x: Tensor) -> bool:
    return x.is_cpu and is_plain(x) and is_plain_eager() and backend_for(_CPU) == "numba"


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


def block_squares(lefts: Sequence[Tensor], rights: Sequence[Tensor], size: int) -> Tensor:
    """Σ |left[:, block] @ right[:, block, :]|², over the pairs, and over the blocks of `size` along the inner axis.

    Each left is `[rows, inner]`, and each right `[batch, inner, columns]`. It passes no gradient.
    """
    (rows, _), (batch, _, columns), tensors = lefts[0].shape, rights[0].shape, (*lefts, *rights)
    is_served = all(one.dtype is torch.float32 and _in_memory(one) for one in tensors)
    if not (is_served and (routine := _routine("block_squares"))):
        total = lefts[0].real.new_zeros(())
        for left, right in zip(lefts, rights, strict=True):
            for part in map(torch.matmul, left.split(size, 1), right.split(size, 1)):
                part = part.abs() if part.is_complex() else part
                total = torch.addcmul(total, part, part)
        return total
    more_rows, more_columns = -rows % PATCH_ROWS, -columns % PATCH_COLUMNS
    total = rights[0].new_zeros(batch, rows + more_rows, columns + more_columns)
    for left, right in zip(lefts, rights, strict=True):
        left, right = (
            F.pad(left, (0, 0, 0, more_rows)) if more_rows else left,
            F.pad(right, (0, more_columns)) if more_columns else right,
        )
        routine(total, left.contiguous(), right.contiguous(), size)
    return total[:, :rows, :columns]


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same, NaN included. Version counters miss fused optimisers and writes to `.data`."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    is_flat = a.numel() >= _LARGE and _readable(a) and is_plain(b) and a.stride() == b.stride() and _is_dense(a)
    if is_flat and (routine := _routine("same_bytes")):
        return routine(a, b)
    return torch.equal(bits_of(a), bits_of(b))


def digest_of(x: Tensor) -> tuple[object, object, object, bytes] | None:
    """A quick hash of a tensor's values and layout, or None if it is small or its memory cannot be read here.

    Two tensors that differ have the same one with a chance of 2⁻⁶⁴. Equal values in another layout have another.
    """
    if x.numel() < _LARGE or x.is_conj() or not _in_memory(x) or not (routine := _routine("block_hashes")):
        return None
    x = x if _is_dense(x) else x.contiguous()
    return x.shape, x.stride(), x.dtype, routine(x)


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or (x.ndim == 2 and x.T.is_contiguous())


def bits_of(x: Tensor) -> Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.resolve_neg().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
