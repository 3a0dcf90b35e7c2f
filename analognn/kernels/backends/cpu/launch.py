"""Start a compiled loop, on the threads of torch's own OpenMP pool."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import native_library_path
from analognn.kernels import context
from analognn.kernels.backends.cpu import layout, native
from analognn.kernels.backends.cpu.render import TYPES, body_source
from analognn.kernels.ir.loop import Launch, Loop, Prepare

_address = Tensor.data_ptr
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
# Below this many operations (about 10 microseconds' worth), waking other threads costs more than it saves.
_PARALLEL_OPERATIONS = 500_000
_MEMORY_OPERATIONS = 10  # what moving an element costs, in the same unit
_PARALLEL_PEAKS = 1 << 16  # elements


@functools.cache
def _openmp() -> tuple[Any, int, int] | None:
    """Torch's entry to a parallel region, and its two functions that tell a thread its share.

    A pool of our own would compete with torch's, whose threads spin while they wait.
    """
    try:
        library = ctypes.CDLL(native_library_path())
        start, functions = library.GOMP_parallel, (library.omp_get_thread_num, library.omp_get_num_threads)
    except (OSError, AttributeError):
        return None
    start.restype, start.argtypes = None, (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    number, count = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return start, number, count


def _compiler() -> Any:
    from analognn.kernels.backends.cpu import compiler  # imports Numba

    return compiler


def row_peaks(dtype: torch.dtype) -> Callable[[Tensor, Tensor, float], None]:
    """A function that writes the largest magnitude of each row of a contiguous tensor, or a least value, to another."""
    real, pack = TYPES[dtype], struct.Struct("6qd").pack
    address = native.address_of(f"row peaks {real}", lambda: _compiler().compile_row_peaks(real))
    run = _Entry(address)

    def launch(x: Tensor, peaks: Tensor, least: float) -> None:
        arguments = peaks.numel(), x.shape[-1], _address(x), _address(peaks), least
        large = x.numel() >= _PARALLEL_PEAKS and not context.forked
        if large and (threads := torch.get_num_threads()) > 1 and (openmp := _openmp()):
            openmp[0](address, pack(*openmp[1:], *arguments), threads, 0)
        else:
            run(pack(0, 0, *arguments))

    return launch


def build(loop: Loop) -> Prepare:
    real, source = TYPES[loop.dtype], body_source(loop)
    driver = native.address_of(f"driver {real}", lambda: _compiler().compile_driver(real))
    body = native.address_of(source, lambda: _compiler().compile_body(source))
    run = _Entry(driver)
    words = layout.ADDRESSES + len(loop.inputs) + len(loop.outputs)
    pack = struct.Struct(f"{words}q{loop.numbers}d{loop.keys}q").pack
    openmp = _openmp()
    parallel_size = _PARALLEL_OPERATIONS // (len(loop.lowered()[0]) + _MEMORY_OPERATIONS)

    def prepare(tensors: Sequence[Tensor]) -> Launch:
        plan = layout.describe(loop, tensors)
        # All of torch's threads or one: OpenMP ends the threads that a smaller team leaves out.
        shared = plan.size >= parallel_size and plan.parts > 1 and openmp is not None
        start, number, count = openmp or (None, 0, 0)

        def launch(tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> None:
            table, scratch = plan.address, plan.scratch
            if scratch:
                sums = (ctypes.c_double * scratch)()
                scratch = ctypes.addressof(sums)
            rest = (scratch, *map(_address, tensors), *numbers, *keys)
            if shared and not context.forked and (threads := torch.get_num_threads()) > 1:
                start(driver, pack(table, body, number, count, *rest), threads, 0)  # type: ignore[misc]
                if scratch:
                    run(pack(table, body, 0, -1, *rest))
            else:
                run(pack(table, body, 0, 0, *rest))

        return launch

    return prepare
