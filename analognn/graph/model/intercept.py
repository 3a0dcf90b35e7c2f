"""Sending the calls of a model's modules through a handler, for the length of one call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from analognn._torch_private import CALL_OVERRIDE, plain_call

Handler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepted(modules: Iterable[nn.Module], handler: Handler) -> Iterator[None]:
    """Send this thread's calls of `modules` to `handler(module, proceed, args, kwargs)`.

    Hooks would not do: they cannot skip a module, and they miss `module.forward(x)`.
    """
    saved = []
    try:
        for module in modules:
            attributes = vars(module)
            saved.append((attributes, {key: attributes.get(key) for key in (CALL_OVERRIDE, "forward")}))
            attributes[CALL_OVERRIDE], attributes["forward"] = _entrances(module, handler)
        yield
    finally:
        for attributes, previous in reversed(saved):
            for key, value in previous.items():
                if value is None:
                    attributes.pop(key, None)
                else:
                    attributes[key] = value


def _entrances(module: nn.Module, handler: Handler) -> tuple[Callable[..., Any], Callable[..., Any]]:
    thread, forward, call = threading.get_ident(), module.forward, plain_call(module)
    announced = False  # the next `forward` belongs to a call that the handler has seen

    def with_hooks(*args: Any, **kwargs: Any) -> Any:
        nonlocal announced
        announced = True
        try:
            return call(*args, **kwargs)
        finally:
            announced = False

    def on_call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return call(*args, **kwargs)
        return handler(module, with_hooks, args, kwargs)

    def on_forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal announced
        if threading.get_ident() != thread:
            return forward(*args, **kwargs)
        if announced:
            announced = False
            return forward(*args, **kwargs)
        return handler(module, forward, args, kwargs)

    on_forward.__wrapped__ = forward  # type: ignore[attr-defined]  # for code that inspects the signature
    return on_call, on_forward
