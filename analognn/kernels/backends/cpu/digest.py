"""The Numba code that hashes a stretch of memory as fast as it can be read. `launch.block_hashes` packs its arguments.

Each block gets two hashes NH (Black et al., UMAC, CRYPTO 1999) with independent keys. Whatever two blocks differ in,
one such hash is the same for both with a chance of at most 2⁻³² over the keys.
"""

from __future__ import annotations

from numba import int64, uint32, uint64

from analognn.kernels.backends.cpu.driver import share
from analognn.kernels.backends.cpu.intrinsics import helper, pointer
from analognn.kernels.backends.cpu.layout import HASH_BLOCK

_THREAD_NUMBER, _THREAD_COUNT, _PAIRS, _SOURCE, _KEYS, _HASHES = range(6)


@helper
def _product(pair: int, key: int) -> int:
    low, high = uint32(uint32(pair) + uint32(key)), uint32(uint32(pair >> uint64(32)) + uint32(key >> uint64(32)))
    return uint64(low) * uint64(high)


def block_hashes(arguments: int) -> None:
    given = pointer(arguments, int64)
    pairs, keys, hashes = given[_PAIRS], pointer(given[_KEYS], uint64), pointer(given[_HASHES], uint64)
    first, last = share((pairs + HASH_BLOCK - 1) // HASH_BLOCK, given[_THREAD_NUMBER], given[_THREAD_COUNT])
    for block in range(first, last):
        source, one, other = pointer(given[_SOURCE] + 8 * HASH_BLOCK * block, uint64), uint64(0), uint64(0)
        for i in range(min(HASH_BLOCK, pairs - HASH_BLOCK * block)):
            one += _product(source[i], keys[i])
            other += _product(source[i], keys[HASH_BLOCK + i])
        hashes[2 * block], hashes[2 * block + 1] = one, other
