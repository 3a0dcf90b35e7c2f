"""Counting multiply-accumulates below torch's Python functions, so that the count does not miss what the search for
products misses. Every way to write a product ends in one of a few ATen operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from analognn._torch_private import TransparentMode, memory, without_function_modes


def _matrix_product(left: Tensor, right: Tensor) -> int:
    return left.numel() * (right.shape[-1] if right.dim() > 1 else 1)


def _convolution(args: Any, result: Tensor) -> int:
    x, weight, transposed = args[0], args[1], args[6]
    return (x if transposed else result).numel() * math.prod(weight.shape[1:])


def _attention(args: Any, result: Any) -> int:
    query, key, value = args[:3]
    return query.numel() // query.shape[-1] * key.shape[-2] * (query.shape[-1] + value.shape[-1])


_COUNTS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), lambda a, _: _matrix_product(*a[:2])),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_sparse_addmm"), lambda a, _: _matrix_product(*a[1:3])),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "grouped_mm_fallback"), lambda a, _: _matrix_product(*a[:2])),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "_trilinear": lambda args, result: result.numel() * math.prod(args[1].shape[1:]),
    "_euclidean_dist": lambda args, result: result.numel() * args[0].shape[-1],
    "_cdist_forward": lambda args, result: result.numel() * args[0].shape[-1],
}


class Work(NamedTuple):
    multiply_accumulates: int
    operands: set[int]  # their memory


class WorkCounter(TransparentMode):
    def __init__(self) -> None:
        super().__init__()
        self._work: list[Work] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            result = func(*args, **(kwargs or {}))
            self._count(func, args, result)
        return result

    def _count(self, func: Any, args: Any, result: Any) -> None:
        name = func.__name__.partition(".")[0]
        is_attention = name.startswith("_scaled_dot_product") and "backward" not in name
        if (count := _attention if is_attention else _COUNTS.get(name.removesuffix("_"))) is not None:
            operands = [x for x in args if isinstance(x, Tensor)]
            if not any(x.is_nested for x in operands):
                self._work.append(Work(count(args, result), set(map(memory, operands))))

    def take(self) -> list[Work]:
        """What was done since this was last asked."""
        work, self._work = self._work, []
        return work
