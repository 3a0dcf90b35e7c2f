"""Start a compiled loop."""

from __future__ import annotations

import ctypes
import struct
import threading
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
_PARALLEL_PEAKS = 1 << 16  # elements


def _compiler() -> Any:
    from analognn.kernels.backends.cpu import compiler  # imports Numba

    return compiler


def row_peaks(dtype: torch.dtype) -> Callable[[Tensor, Tensor, float], None]:
    """A function that writes the largest magnitude of each row of a contiguous tensor, or a least value, to another."""
    real, pack = TYPES[dtype], struct.Struct("6qd").pack
    routine = Routine(native.address_of(f"row peaks {real}", lambda: _compiler().compile_row_peaks(real)))

    def launch(x: Tensor, peaks: Tensor, least: float) -> None:
        arguments, worth = (
            (peaks.numel(), x.shape[-1], _address(x), _address(peaks), least),
            x.numel() / _PARALLEL_PEAKS,
        )
        if not (worth >= 1 and routine.run_shared(lambda *share: pack(*share, *arguments), worth)):
            routine.run(pack(0, 0, *arguments))

    return launch


def same_bytes() -> Callable[[Tensor, Tensor], bool]:
    """A function that compares the memory of two dense tensors with one layout, whose size is a multiple of 4 bytes."""
    routine, pack = (
        Routine(native.address_of("same words", lambda: _compiler().compile_same_words())),
        struct.Struct("6q").pack,
    )

    def launch(a: Tensor, b: Tensor) -> bool:
        differs, words = ctypes.c_int64(), a.nbytes // 4
        arguments, worth = (words, _address(a), _address(b), ctypes.addressof(differs)), words / _PARALLEL_PEAKS
        if not (worth >= 1 and routine.run_shared(lambda *share: pack(*share, *arguments), worth)):
            routine.run(pack(0, 0, *arguments))
        return not differs.value

    return launch


def body_address(loop: Loop) -> int:
    """Of the machine code that runs a loop on one block of contiguous values."""
    source = body_source(loop)
    return native.address_of(source, lambda: _compiler().compile_body(source))


def build(loop: Loop) -> Prepare:
    return _with_reductions(loop) if loop.reductions() else _elementwise(loop)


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
        found = [largest_magnitude(tensors[slot]) for slot in peaks]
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
