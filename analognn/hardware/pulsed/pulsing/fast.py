"""Starting the CPU's loop. It is compiled once for all devices, and calls their formulas as compiled kernels."""

from __future__ import annotations

import functools
import importlib
import struct
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import flatten_descr
from torch import Tensor

from analognn.hardware.pulsed.pulsing.formulas import OPERANDS, Dice, Formula
from analognn.hardware.pulsed.pulsing.job import Devices, Job, PulsePlan
from analognn.kernels.backends.cpu import layout
from analognn.kernels.backends.kernel import report_failure
from analognn.kernels.context import backend_for
from analognn.kernels.guards import compiled
from analognn.kernels.ir.expr import FLOAT, leaf
from analognn.kernels.ir.loop import Loop
from analognn.kernels.trace.tracer import TensorOperand, TracedFormula, trace

# A compiled formula is a list of words. It starts with these, and ends with the numbers and keys that its kernel reads.
ADDRESS, FIRST_KEY, DRAWS = range(3)
INPUTS = 1 + len(OPERANDS)  # all formulas take as many, so that they share their buffers

_CPU = torch.device("cpu")
_WORD, _REAL = np.int64, np.float64
_DEVICES = np.dtype(
    [
        *((name, _WORD) for name in ("constants", "states", "weights", "pulse", "write", "stream", "sent")),
        ("step", _REAL),
    ]
)
_PLAN = np.dtype(
    [(name, _REAL if isinstance(one, float) else _WORD) for name, one in PulsePlan._field_defaults.items()]
)
_WORDS = """
    key waited transfers dice reading buffer mean past_mean choppers peaks blocks block_count
    x grad samples rows outputs scratch counted counts values index streams
"""
ARGUMENTS = np.dtype(
    [("plan", _PLAN), ("slow", _DEVICES), ("fast", _DEVICES), *((one, _WORD) for one in _WORDS.split())]
)
_pack = struct.Struct("".join("d" if one == _REAL else "q" for _, one in flatten_descr(ARGUMENTS))).pack


@functools.cache
def _routine() -> Any:
    try:
        from analognn.kernels.backends.cpu import native
        from analognn.kernels.backends.cpu.threads import Routine

        folder = Path(__file__).parent
        source = "".join(
            path.read_text("utf-8") for path in [*sorted(folder.glob("*.py")), folder.parent / "devices.py"]
        )
        return Routine(native.address_of(source, lambda: importlib.import_module(f"{__package__}.loop").compiled()))
    except Exception as error:
        report_failure("numba", error)
        return None


def _traced(formula: Any) -> TracedFormula:
    return trace(formula, FLOAT, _CPU, dict.fromkeys(formula.operands, TensorOperand(False)))


def _words(traced: TracedFormula) -> array[int] | None:
    from analognn.kernels.backends.cpu.launch import body_address

    if traced.output is None or not all(isinstance(source, str) for source in traced.tensors):
        return None
    inputs = tuple(leaf("tensor", FLOAT, slot) for slot in range(INPUTS))
    address = body_address(Loop(FLOAT, inputs, (traced.output,), frozenset(), len(traced.numbers), traced.draws))
    first_number = layout.ADDRESSES + INPUTS + 1
    words = array("q", [address, first_number + len(traced.numbers), traced.draws, *[0] * (first_number - 3)])
    words.frombytes(array("d", [*traced.numbers, *[0] * traced.draws]).tobytes())
    return words


class CpuLoop:
    """Belongs to one layer, and one set of formulas, since the loop writes its keys into their words."""

    def __init__(self) -> None:
        self._dice = Dice()
        self._words: list[array[int] | None] = []  # of each formula
        self._addresses: dict[Formula | None, int] = {}  # of those words
        self._holds: Callable[[], bool] = lambda: False  # whether all that the formulas read is as it was

    def serves(self, job: Job) -> bool:
        """False on another device or back end, and for a formula that cannot be compiled."""
        if not job.slow.states.is_cpu or backend_for(_CPU) != "numba" or _routine() is None:
            return False
        if not self._holds():
            formulas = [self._dice, job.slow.pulse, job.slow.write]
            formulas += [] if job.fast is None else [job.fast.pulse, job.fast.write, job.reading]
            traces = {one: _traced(one) for one in formulas if one is not None}
            self._words = list(map(_words, traces.values()))
            self._addresses = {one: _start(words) for one, words in zip(traces, self._words, strict=True) if words}
            self._holds = compiled([guard for traced in traces.values() for guard in traced.guards])
        return len(self._addresses) == len(self._words)

    def send_gradient(self, job: Job, x: Tensor, grad: Tensor) -> tuple[int, int]:
        """As in the reference, for contiguous float32 tensors."""
        (samples, rows), outputs = x.shape[-2:], grad.shape[-1]
        scratch = array("f", bytes(8 * (rows + outputs)))
        return self._run(job, x.data_ptr(), grad.data_ptr(), samples, rows, outputs, _start(scratch), 0, 0)

    def send_counts(self, job: Job, devices: Tensor, counts: Tensor) -> None:
        """As in the reference, for contiguous int64 tensors."""
        if len(devices):
            self._run(job, 0, 0, len(devices), 0, 0, 0, devices.data_ptr(), counts.data_ptr())

    def _run(self, job: Job, *work: int) -> tuple[int, int]:
        blocks, sent = _flat(job.blocks), array("q", (0, 0))
        hidden = job.buffer, job.mean, job.past_mean, job.choppers, job.peaks
        arguments = _pack(
            *job.plan,
            *self._devices(job.slow, _start(sent)),
            *self._devices(job.fast or job.slow, _start(sent) + 8),
            *(job.key, job.waited, job.transfers, self._addresses[self._dice], self._addresses.get(job.reading, 0)),
            *[0 if one is None else one.data_ptr() for one in hidden],
            *(_start(blocks), len(job.blocks), *work),
            *(0, 0, 0),  # the loop notes its buffers here
        )
        _routine().run(arguments)
        return sent[0], sent[1]

    def _devices(self, one: Devices, sent: int) -> tuple[float, ...]:
        tensors = one.constants.data_ptr(), one.states.data_ptr(), one.weights.data_ptr()
        return *tensors, self._addresses[one.pulse], self._addresses.get(one.write, 0), one.stream, sent, one.step


@functools.lru_cache(maxsize=1024)
def _flat(blocks: tuple[tuple[int, ...], ...]) -> array[int]:
    return array("q", [number for block in blocks for number in block])


def _start(values: array[Any]) -> int:
    return values.buffer_info()[0]
