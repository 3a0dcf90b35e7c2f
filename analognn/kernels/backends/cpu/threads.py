"""Running one piece of machine code on several threads, each of which does its share."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from analognn._torch_private import native_library_path
from analognn.kernels import context
from analognn.kernels.backends.cpu.layout import MAX_OWN_THREADS

# From the two words that tell a thread its share (see `driver.share`) to all the arguments.
Pack = Callable[[int, int], bytes]
# Python's threads take this many times as long to wake as OpenMP's, which spin.
_SLOWER_START = 32


@functools.cache
def _openmp() -> tuple[Any, int, int] | None:
    """Torch's entry to a parallel region, and its two functions that tell a thread its share. Windows has none."""
    try:
        library = ctypes.CDLL(native_library_path())
        start, functions = library.GOMP_parallel, (library.omp_get_thread_num, library.omp_get_num_threads)
    except (OSError, AttributeError):
        return None
    start.restype, start.argtypes = None, (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    number, count = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return start, number, count


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_OWN_THREADS, "analognn")  # it starts a thread only when none is idle


class Routine:
    """Machine code that takes its arguments as one block of bytes."""

    def __init__(self, address: int) -> None:
        self.address, self.run = address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)

    def run_shared(self, pack: Pack, worth: float) -> bool:
        """False if it did nothing, as one thread is the better. `worth` is the work over OpenMP's cost of starting.

        Torch's own threads are used where they can be reached: others would compete with them, as they spin.
        """
        if context.forked or (threads := torch.get_num_threads()) == 1:
            return False
        if openmp := _openmp():
            # All of torch's threads or one: OpenMP ends the threads that a smaller team leaves out.
            openmp[0](self.address, pack(*openmp[1:]), threads, 0)
            return True
        if (threads := min(threads, MAX_OWN_THREADS, 1 + int(worth / _SLOWER_START))) == 1:
            return False
        others = []
        try:
            for number in range(1, threads):
                others.append(_pool().submit(self.run, pack(number, threads)))
            self.run(pack(0, threads))
        finally:
            wait(others)  # also after Ctrl-C, since they write to the caller's tensors
        return True
