"""The Numba code that tells whether two stretches of memory hold the same. `launch.same_bytes` packs its arguments."""

from __future__ import annotations

from numba import int32, int64

from analognn.kernels.backends.cpu.driver import share
from analognn.kernels.backends.cpu.intrinsics import pointer

_THREAD_NUMBER, _THREAD_COUNT, _WORDS, _FIRST, _SECOND, _DIFFERS = range(6)


def same_words(arguments: int) -> None:
    given = pointer(arguments, int64)
    first, last = share(given[_WORDS], given[_THREAD_NUMBER], given[_THREAD_COUNT])
    a, b, difference = pointer(given[_FIRST] + 4 * first, int32), pointer(given[_SECOND] + 4 * first, int32), int32(0)
    for i in range(last - first):
        difference = int32(difference | (a[i] ^ b[i]))
    if difference:
        pointer(given[_DIFFERS], int64)[0] = 1
