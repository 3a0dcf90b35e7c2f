"""The random generators that a model draws from: putting them back, and giving one thread its own."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from analognn._torch_private import TransparentMode, argument_names, overload_with_generator
from analognn.graph.errors import GraphError

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

_private: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def cpu_generator() -> torch.Generator:
    """The one that this thread's draws come from."""
    private = _private.get()
    return torch.default_generator if private is None else private


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def python_random_state() -> Any:
    """Enough to tell whether Python's or NumPy's generator was used."""
    if _private.get() is not None:
        return None  # another thread may be using them
    _, key, position, *gaussian = np.random.get_state()
    return random.getstate(), key[0], position, gaussian


class GeneratorStates:
    """All global generators at one moment. A thread with a private generator has only that one."""

    def __init__(self) -> None:
        self.cpu = cpu_generator().get_state()
        self._others = None
        if _private.get() is None:
            cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            self._others = random.getstate(), np.random.get_state(), cuda

    def restore(self) -> None:
        cpu_generator().set_state(self.cpu)
        if self._others is not None and _private.get() is None:
            python, numpy, cuda = self._others
            random.setstate(python)
            np.random.set_state(numpy)
            torch.cuda.set_rng_state_all(cuda)


@contextmanager
def generators_restored() -> Iterator[None]:
    states = GeneratorStates()
    try:
        yield
    finally:
        states.restore()


@contextmanager
def private_generator() -> Iterator[None]:
    """This thread draws from a CPU generator of its own. Borrowing the global one would disturb other threads."""
    generator = torch.Generator()
    token = _private.set(generator)
    try:
        with _Redirect(generator):
            yield
    finally:
        _private.reset(token)


class _Redirect(TransparentMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
        if given or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        device = next((x.device for x in args if isinstance(x, Tensor)), kwargs.get("device") or torch.device("cpu"))
        if device.type == "cpu" and (overload := overload_with_generator(func)) is not None:
            return overload(*args, **kwargs | {"generator": self._generator})
        if "attention" in func.name() and not _dropout_rate(func, args, kwargs):
            return func(*args, **kwargs)
        raise GraphError(
            f"{func.name()} draws from the global generator of {device}, which another thread may be using. "
            "Ask from the thread that calls the network."
        )


def _dropout_rate(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    named = dict(zip(argument_names(func), args, strict=False)) | kwargs
    return named.get("dropout_p", 0.0)
