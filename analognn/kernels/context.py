"""What surrounds a call: the chosen back end, the noise scope and the observers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

BACKENDS = ("torch", "numba", "triton")
_CPU = torch.device("cpu")
Observer = Callable[[Any, Tensor, Tensor, dict[str, Any]], object]


class _PerThread(threading.local):
    scope: list[int] | None = None  # [key, number of sub-keys handed out]
    observers: tuple[Observer, ...] = ()
    tracing = False


local = _PerThread()
# For the whole process, because autograd recomputes checkpointed CUDA calls on threads of its own.
chosen: str | None = None
forked = False  # OpenMP's threads do not survive a fork, and a child that waited for them would hang


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f'{source} is {name!r}, which is no back end. Use "torch", "numba" or "triton".')
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run effects on one back end inside this context. Tensors that it cannot serve go to the torch back end.

    Args:
        name: "numba" for the CPU, "triton" for CUDA, or "torch" for plain operations anywhere.

    Raises:
        ValueError: There is no such back end.

    Example:
        >>> with ann.kernels.use_backend("torch"):
        ...     ann.nn.Clamp()(torch.tensor([3.0]))
        tensor([1.])
    """
    global chosen
    previous, chosen = chosen, _checked(name, "The argument of use_backend")
    try:
        yield
    finally:
        chosen = previous


def backend_for(device: torch.device) -> str:
    """The back end that serves this device now. Reading the environment is slow, so a repeated call checks `chosen`."""
    name = chosen or os.environ.get("ANALOGNN_BACKEND")
    if device == _CPU:
        return _checked(name or "numba", "ANALOGNN_BACKEND")
    # Meta tensors can go through the motions of a GPU, so that its launches can be counted without one.
    is_served = device.type == "cuda" or (device.type == "meta" and name is not None)
    return "triton" if _checked(name or "triton", "ANALOGNN_BACKEND") == "triton" and is_served else "torch"


def is_capturing() -> bool:
    """Whether this thread's CUDA work is going into a CUDA graph, which will repeat it without any Python."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def observe(callback: Observer) -> Iterator[None]:
    """Watch each effect that this thread runs inside this context. Results stay the same.

    Args:
        callback: Is called as `callback(effect, x, y, operands)`, with the effect's input and output.

    Example:
        >>> with ann.kernels.observe(lambda effect, x, y, operands: print(y)):
        ...     _ = ann.nn.Clamp()(torch.tensor([3.0]))
        tensor([1.])
    """
    previous = local.observers
    local.observers = (*previous, callback)
    try:
        yield
    finally:
        local.observers = previous
