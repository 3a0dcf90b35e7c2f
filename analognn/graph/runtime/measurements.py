"""Results that come from outside the process. They cannot be computed again, so a history keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

Measure = Callable[[], Sequence[Tensor]]
Source = Callable[[Measure], Sequence[Tensor]]

_source: ContextVar[Source | None] = ContextVar("measurements", default=None)


def measured(measure: Measure) -> Sequence[Tensor]:
    """`measure()`; or, while a step is replayed, what it gave in that step."""
    source = _source.get()
    return measure() if source is None else source(measure)


@contextmanager
def measuring_through(source: Source) -> Iterator[None]:
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)
