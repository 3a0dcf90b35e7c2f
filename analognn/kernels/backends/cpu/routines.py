"""The Numba code of the scans that are no element-wise loops. `kernels/scans.py` packs their arguments.

The first two are OpenMP's functions that tell a thread its share, or else zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba import float64, int64

from analognn.kernels.backends.cpu.driver import helper, share
from analognn.kernels.backends.cpu.intrinsics import FUNCTIONS, bitcast, divide, pointer, prefetch, where

_CHUNK = 32  # elements that are searched at once
_DEPTH = 8  # rows of the right factor that are read side by side
_abs = FUNCTIONS["abs_"]


def row_peaks(real: Any) -> Callable[[int], None]:
    # Magnitudes have the order of their bits, with NaN on top, and a maximum of integers vectorises.
    bits, magnitude = getattr(numba, f"int{real.bitwidth}"), 2 ** (real.bitwidth - 1) - 1

    @helper
    def peak_of(x: Any, start: int, stop: int, peak: Any) -> Any:
        for i in range(start, stop):
            size = bits(x[i] & magnitude)
            peak = where(size > peak, size, peak)
        return bitcast(peak, real)

    def routine(arguments: int) -> None:
        words = pointer(arguments, int64)
        rows, parts, length, least = words[2], words[3], words[4], bitcast(real(bitcast(words[5], float64)), bits)
        x, peaks, scaled = pointer(words[6], bits), pointer(words[7], real), pointer(words[9], real)
        factor = peak_of(pointer(words[8], bits), 0, 1, least) if words[8] else real(0)
        first, last = share(rows * parts, words[0], words[1])
        for i in range(first, last):
            peaks[i] = peak_of(x, i * length, (i + 1) * length, least)
            if words[8]:
                row, part = divide(i, parts)
                scaled[part * rows + row] = factor * peaks[i]
        if words[8] and last == rows * parts:
            scaled[last] = factor

    return routine


def products_at_outliers(real: Any) -> Callable[[int], None]:
    width = real.bitwidth // 8

    @helper
    def search(x: Any, rows: int, length: int, start: int, stop: int, limit: Any, places: Any, room: int) -> int:
        count = 0
        for row in range(rows):
            end = row * length + stop
            for chunk in range(row * length + start, end, _CHUNK):
                found = chunk + _CHUNK > end
                if not found:
                    for i in range(_CHUNK):
                        found |= _abs(x[chunk + i]) >= limit
                for i in range(chunk, where(found, where(chunk + _CHUNK < end, chunk + _CHUNK, end), chunk)):
                    if _abs(x[i]) >= limit:
                        if count == room:
                            return -1
                        places[2 * count], places[2 * count + 1] = row, i - row * length
                        count += 1
        return count

    def routine(arguments: int) -> None:
        words = pointer(arguments, int64)
        rows, length, depth, room, parts = words[2], words[3], words[4], words[5], words[6]
        x, right, limit = pointer(words[7], real), pointer(words[8], real), _abs(pointer(words[9], real)[0])
        first, last = share(parts, words[0], words[1])
        for part in range(first, last):
            start, stop, left = words[11 + 3 * part], words[12 + 3 * part], pointer(words[13 + 3 * part], real)
            own = words[10] + 8 * (2 * parts + 3 * room * part)
            places, products = pointer(own, int64), pointer(own + 16 * room, float64)
            count = search(x, rows, length, start, stop, limit, places, room)
            for block in range(0, depth, _DEPTH):
                size = where(depth - block < _DEPTH, depth - block, _DEPTH)
                for entry in range(count):
                    across, down = places[2 * entry] * depth + block, places[2 * entry + 1] + block * length
                    total = real(0)
                    for j in range(size):
                        prefetch(words[8] + (down + (j + _DEPTH) * length) * width)
                        total += left[across + j] * right[down + j * length]
                    products[entry] += total
            totals = pointer(words[10] + 16 * part, float64)
            for entry in range(count):
                negative = x[places[2 * entry] * length + places[2 * entry + 1]] < 0
                outward = where(negative, -products[entry], products[entry])
                totals[0] += where(outward > 0, 0.0, outward)
            totals[1] = count

    return routine
