"""Start a compiled loop."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn.kernels.backends.cpu import layout, native
from analognn.kernels.backends.cpu.render import TYPES, body_source
from analognn.kernels.backends.cpu.threads import Routine
from analognn.kernels.ir.expr import leaf, substitute
from analognn.kernels.ir.loop import Launch, Loop, Prepare, largest_magnitude

_address = Tensor.data_ptr
# Below this many operations (about 10 microseconds' worth), waking other threads costs more than it saves.
_PARALLEL_OPERATIONS = 500_000
_MEMORY_OPERATIONS = 10  # what moving an element costs, in the same unit
_PARALLEL_READ = 1 << 16  # the same for work that only reads, in elements


def _compiler() -> Any:
    from analognn.kernels.backends.cpu import compiler  # imports Numba

    return compiler


def _shared(name: str, layout: str, build: Callable[[], bytes]) -> Callable[..., None]:
    """A compiled routine that threads can share. It takes a thread's number, their count, and then `layout`.

    The result is called with the number of threads that the work is worth, and then the arguments in `layout`.
    """
    routine, pack = Routine(native.address_of(name, build)), struct.Struct(f"2q{layout}").pack

    def launch(worth: float, *arguments: float) -> None:
        if not (worth >= 1 and routine.run_shared(lambda *share: pack(*share, *arguments), worth)):
            routine.run(pack(0, 0, *arguments))

    return launch


@functools.cache
def row_peaks(dtype: torch.dtype) -> Callable[[Tensor, Tensor, float], None]:
    """A function that writes the largest magnitude of each row of a contiguous tensor, or a least value, to another."""
    run = _shared(f"row peaks {TYPES[dtype]}", "4qd", lambda: _compiler().compile_row_peaks(TYPES[dtype]))

    def launch(x: Tensor, peaks: Tensor, least: float) -> None:
        run(x.numel() / _PARALLEL_READ, peaks.numel(), x.shape[-1], _address(x), _address(peaks), least)

    return launch


def same_bytes() -> Callable[[Tensor, Tensor], bool]:
    """A function that compares the memory of two dense tensors with one layout, whose size is a multiple of 4 bytes."""
    run = _shared("same words", "4q", lambda: _compiler().compile_same_words())

    def launch(a: Tensor, b: Tensor) -> bool:
        differs, words = ctypes.c_int64(), a.nbytes // 4
        run(words / _PARALLEL_READ, words, _address(a), _address(b), ctypes.addressof(differs))
        return not differs.value

    return launch


def block_hashes() -> Callable[[Tensor], bytes]:
    """A function that gives 16 bytes for each 8 KiB of a dense tensor's memory, and then its last odd bytes."""
    run = _shared("block hashes", "4q", lambda: _compiler().compile_block_hashes())
    keys = ctypes.create_string_buffer(hashlib.shake_128(b"analognn").digest(16 * layout.HASH_BLOCK))

    def launch(x: Tensor) -> bytes:
        pairs, rest = divmod(x.nbytes, 8)
        hashes = array("q", bytes(16 * -(-pairs // layout.HASH_BLOCK)))
        run(2 * pairs / _PARALLEL_READ, pairs, _address(x), ctypes.addressof(keys), hashes.buffer_info()[0])
        return hashes.tobytes() + ctypes.string_at(_address(x) + 8 * pairs, rest)

    return launch


def block_squares() -> Callable[[Tensor, Tensor, Tensor, int], None]:
    """A function that adds to the total of `reductions.block_squares`, for contiguous float32 in whole patches."""
    run = _shared("block squares", "8q", lambda: _compiler().compile_block_squares())

    def launch(total: Tensor, left: Tensor, right: Tensor, size: int) -> None:
        (batch, rows, columns), inner = total.shape, left.shape[1]
        addresses = _address(total), _address(left), _address(right)
        run(total.numel() * inner / _PARALLEL_OPERATIONS, *addresses, batch, rows, inner, columns, size)

    return launch


def body_address(loop: Loop) -> int:
    """Of the machine code that runs a loop on one block of contiguous values."""
    source = body_source(loop)
    return native.address_of(source, lambda: _compiler().compile_body(source))


def build(loop: Loop) -> Prepare:
    return _with_reductions(loop) if loop.reductions() else _elementwise(loop)


def _peak(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch takes two passes, but shares a large tensor among its threads."""
    if x.dtype is not dtype or not x.is_contiguous() or x.numel() > 16 * _PARALLEL_READ:
        return largest_magnitude(x)
    row_peaks(dtype)(x.view(-1), found := x.new_empty(()), 0.0)
    return found


def _with_reductions(loop: Loop) -> Prepare:
    """One loop makes the sums, and a second, over one element, makes the outputs from them."""
    inputs, reductions = len(loop.inputs), sorted(loop.reductions(), key=lambda node: node.op != "sum")
    terms = tuple(node.args[0] for node in reductions if node.op == "sum")
    peaks = [loop.inputs.index(node.args[0]) for node in reductions[len(terms) :]]
    scalars = [slot for slot, node in enumerate(loop.inputs) if node in loop.scalars]
    wholes = {node: leaf("tensor", loop.dtype, inputs + k) for k, node in enumerate(reductions)}
    known = (*wholes.values(), *(loop.inputs[slot] for slot in scalars))
    outputs = tuple(substitute(loop.outputs, wholes))
    prepare_sums = _elementwise(loop._replace(outputs=terms)) if terms else None
    prepare_rest = _elementwise(loop._replace(inputs=known, outputs=outputs, scalars=frozenset(known)))
    room = threading.local()

    def operands(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if not hasattr(room, "sums"):
            room.sums = [torch.empty((), dtype=loop.dtype, device="cpu") for _ in terms]
        found = [_peak(tensors[slot], loop.dtype) for slot in peaks]
        rest = [*room.sums, *found, *map(tensors.__getitem__, scalars), *tensors[inputs:]]
        return [*tensors[:inputs], *room.sums], rest

    def prepare(tensors: Sequence[Tensor]) -> Launch:
        first, second = operands(tensors)
        add, finish = prepare_sums and prepare_sums(first), prepare_rest(second)

        def launch(tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> None:
            first, second = operands(tensors)
            if add is not None:
                add(first, numbers, keys)
            finish(second, numbers, keys)

        return launch

    return prepare


def _elementwise(loop: Loop) -> Prepare:
    real, body = TYPES[loop.dtype], body_address(loop)
    driver = Routine(native.address_of(f"driver {real}", lambda: _compiler().compile_driver(real)))
    run = driver.run
    words = layout.ADDRESSES + len(loop.inputs) + len(loop.outputs)
    pack = struct.Struct(f"{words}q{loop.numbers}d{loop.keys}q").pack
    parallel_size = _PARALLEL_OPERATIONS // (len(loop.lowered()[0]) + _MEMORY_OPERATIONS)

    def prepare(tensors: Sequence[Tensor]) -> Launch:
        plan = layout.describe(loop, tensors)
        worth = plan.size / parallel_size if plan.parts > 1 else 0

        def launch(tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> None:
            table, scratch = plan.address, plan.scratch
            if scratch:
                sums = (ctypes.c_double * scratch)()
                scratch = ctypes.addressof(sums)
            rest = (scratch, *map(_address, tensors), *numbers, *keys)
            if worth >= 1 and driver.run_shared(lambda *share: pack(table, body, *share, *rest), worth):
                if scratch:
                    run(pack(table, body, 0, -1, *rest))
            else:
                run(pack(table, body, 0, 0, *rest))

        return launch

    return prepare
