"""Sending the calls of a model's modules through a handler, for the length of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from analognn._torch_private import CALL_OVERRIDE, plain_call
from analognn.graph.model.overlay import overlaid

Handler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepted(modules: Iterable[nn.Module], handler: Handler) -> Iterator[None]:
    """Send this thread's calls of `modules` to `handler(module, proceed, args, kwargs)`.

    Hooks would not do: they cannot skip a module, and they miss `module.forward(x)`.
    """
    announced: set[int] = set()  # the modules whose next `forward` belongs to a call that the handler has seen
    is_open = True  # the model may keep a method that it was given

    def call(module: nn.Module, _: Any) -> Callable[..., Any]:
        def with_hooks(*args: Any, **kwargs: Any) -> Any:
            announced.add(id(module))
            try:
                return plain_call(module)(*args, **kwargs)
            finally:
                announced.discard(id(module))

        return lambda *args, **kwargs: handler(module, with_hooks, args, kwargs)

    def forward(module: nn.Module, own: Callable[..., Any]) -> Callable[..., Any]:
        if id(module) in announced:
            announced.discard(id(module))
            return own

        def on_forward(*args: Any, **kwargs: Any) -> Any:
            return handler(module, own, args, kwargs) if is_open else own(*args, **kwargs)

        on_forward.__wrapped__ = own  # type: ignore[attr-defined]  # for code that inspects the signature
        return on_forward

    entrances = (CALL_OVERRIDE, call), ("forward", forward)
    try:
        with overlaid((module, name, partial(entrance, module)) for module in modules for name, entrance in entrances):
            yield
    finally:
        is_open = False
