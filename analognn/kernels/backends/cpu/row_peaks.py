"""The Numba code that finds the largest magnitude of each row. `launch.row_peaks` packs its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba import float64, int64

from analognn.kernels.backends.cpu.driver import share
from analognn.kernels.backends.cpu.intrinsics import bitcast, pointer, where

_THREAD_NUMBER, _THREAD_COUNT, _ROWS, _LENGTH, _SOURCE, _PEAKS, _LEAST = range(7)


def make_row_peaks(real: Any) -> Callable[[int], None]:
    # Magnitudes have the order of their bits, with NaN on top, and a maximum of integers vectorises.
    bits, magnitude = getattr(numba, f"int{real.bitwidth}"), 2 ** (real.bitwidth - 1) - 1

    def row_peaks(arguments: int) -> None:
        words = pointer(arguments, int64)
        length, least = words[_LENGTH], bitcast(real(bitcast(words[_LEAST], float64)), bits)
        x, peaks = pointer(words[_SOURCE], bits), pointer(words[_PEAKS], real)
        first, last = share(words[_ROWS], words[_THREAD_NUMBER], words[_THREAD_COUNT])
        for row in range(first, last):
            peak = least
            for i in range(row * length, (row + 1) * length):
                size = bits(x[i] & magnitude)
                peak = where(size > peak, size, peak)
            peaks[row] = bitcast(peak, real)

    return row_peaks
