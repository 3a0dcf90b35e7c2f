"""The counter-based generator, written once in tensor operations.

The torch back end runs these functions on tensors, and the others on expression nodes. They use only integer
arithmetic and correctly rounded float32 operations, so every back end draws the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from analognn.kernels.ir.expr import Expr

T = TypeVar("T", Tensor, Expr)

# Highest power first. log2(1 + f) / f for f in [sqrt(1/2) - 1, sqrt(2) - 1]; the logarithm is within 2.5e-6.
_LOG2 = (-0.205298295, 0.322085496, -0.367703982, 0.479324359, -0.721122539, 1.44271577)
# A minimax fit of sqrt(2) erfinv(x) / x as a ratio of polynomials in w = -log2(1 - x^2), for w in [0, 31].
_ABOVE = (29.0791259, 1436.57231, 24613.7818, 268532.52, 1950270.54, 7789605.84)
_BELOW = (1.0, 243.559697, 4733.54028, 97596.0972, 428257.46, 6215205.53)
_SQRT_HALF_BITS = 0x3F3504F3


class GraphKey(int):
    """A key inside a CUDA graph. Its halves are combined by XOR with the two int32 in `fresh`, a tensor on the GPU."""

    fresh: Tensor

    def __new__(cls, key: int, fresh: Tensor) -> GraphKey:
        made = super().__new__(cls, key)
        made.fresh = fresh
        return made

    def __deepcopy__(self, memo: object) -> GraphKey:
        return self


def halves(key: int) -> tuple[int, int]:
    """A key as two signed 32-bit integers."""
    return (key & 0xFFFFFFFF ^ 0x80000000) - 0x80000000, (key >> 32 & 0xFFFFFFFF ^ 0x80000000) - 0x80000000


def _shift(x: T, bits: int) -> T:
    return (x >> bits) & (2 ** (32 - bits) - 1)  # torch has no unsigned shift


def _scramble(x: T) -> T:
    x = (x ^ _shift(x, 16)) * 0x21F0AAAD
    return (x ^ _shift(x, 15)) * 0x735A2D97


def random_bits(index: T, low: int | T, high: int | T) -> T:
    """32 random bits for each int32 index. Products wrap."""
    x = _scramble(_scramble(index + low) ^ high)
    return x ^ _shift(x, 15)


def horner(coefficients: Sequence[float], x: T) -> T:
    y = x if coefficients[0] == 1 else x * coefficients[0]
    for c in coefficients[1:-1]:
        y = (y + c) * x
    return y + coefficients[-1]


def split_exponent(x: T) -> tuple[T, T]:
    """(e, f) with x = 2^e (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), for positive normal float32."""
    bits = x.view(torch.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    return exponent.to(torch.float32), (bits - (exponent << 23)).view(torch.float32) - 1.0


def to_uniform(bits: T) -> T:
    return (_shift(bits, 9).to(torch.float32) + 0.5) * 2.0**-23


def to_normal(bits: T) -> T:
    """The inverse of the normal distribution function. All 32 bits reach the tails, which end at 6.3 sigma."""
    signed = (bits.to(torch.float32) + 0.5) * 2.0**-31
    tail = signed.abs()
    exponent, fraction = split_exponent(tail * (2.0 - tail))
    w = -exponent - fraction * horner(_LOG2, fraction)
    return ((1.0 - tail) * horner(_ABOVE, w) / horner(_BELOW, w)).copysign(signed)


DISTRIBUTIONS: dict[str, Callable[[Any], Any]] = {"normal": to_normal, "uniform": to_uniform}
