"""Numba code between float32 and the bits of float16 and bfloat16. It rounds to the nearest, and ties to even.

LLVM's own conversions would call a library on a processor that lacks the instructions.
"""

from __future__ import annotations

from numba import float32, int32

from analognn.kernels.backends.cpu.intrinsics import bitcast, helper, where

_REBIAS = (127 - 15) << 23  # between the two types' exponents
_LEAST_NORMAL, _OVERFLOW, _INFINITY = 113 << 23, 143 << 23, 255 << 23  # the first two of float16, in float32's bits


@helper
def from_bfloat16(word: int) -> float:
    return bitcast(int32(word << 16), float32)


@helper
def to_bfloat16(value: float) -> int:
    bits = bitcast(value, int32)
    return where(value == value, int32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16), int32(0x7FC0))


@helper
def from_float16(word: int) -> float:
    size = int32((word & 0x7FFF) << 13)
    small = bitcast(bitcast(int32(size + _LEAST_NORMAL), float32) - float32(2.0**-14), int32)
    large = where(size >= 31 << 23, int32(size + 2 * _REBIAS), int32(size + _REBIAS))
    return bitcast(int32(where(size < 1 << 23, small, large) | (word & 0x8000) << 16), float32)


@helper
def to_float16(value: float) -> int:
    bits = bitcast(value, int32)
    size = int32(bits & 0x7FFFFFFF)
    # Next to 0.5, float32 has the spacing of the smallest float16, so the sum does the rounding.
    small = int32(bitcast(bitcast(size, float32) + float32(0.5), int32) - (126 << 23))
    normal = int32((size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13)
    special = where(size > _INFINITY, int32(0x7E00), int32(0x7C00))
    return int32(where(size >= _OVERFLOW, special, where(size < _LEAST_NORMAL, small, normal)) | bits >> 16 & 0x8000)
