"""Recording is a real forward pass. This keeps it from leaving a mark, and notices the marks that it would leave."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import CALL_OVERRIDE, MODULE_INTERNALS, buffer_store, children_by_name, parameter_store
from analognn.graph.model.rng_state import GENERATORS, generators_restored

_IGNORED = MODULE_INTERNALS | {CALL_OVERRIDE, "forward"}
_COLLECTIONS = (list, dict, set, deque)


class Attributes:
    """A module's buffers and Python attributes at one moment, one level deep."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.values = {name: value for name, value in vars(module).items() if name not in _IGNORED}
        self.buffers = dict(buffer_store(module))
        self.contents = {name: copy.copy(v) for name, v in self.values.items() if isinstance(v, _COLLECTIONS)}
        self.size = len(parameter_store(module)), len(children_by_name(module))

    def first_change(self, later: Attributes) -> str | None:
        for old, new in (self.values, later.values), (self.buffers, later.buffers):
            for name in (*old, *new) if len(old) != len(new) else old:
                if name not in old or name not in new or not _same(old[name], new[name]):
                    return name
        return next((name for name, old in self.contents.items() if not _same_items(old, later.contents[name])), None)

    def restore(self) -> None:
        attributes = vars(self.module)
        buffer_store(self.module).update(self.buffers)
        if self.size != (len(parameter_store(self.module)), len(children_by_name(self.module))):
            return  # It built its layers on this first call, and must go on knowing that.
        for name in attributes.keys() - self.values.keys() - _IGNORED:
            del attributes[name]
        attributes.update(self.values)
        for name, contents in self.contents.items():
            if not _same_items(contents, collection := self.values[name]):
                collection.clear()
                (collection.update if isinstance(collection, dict | set) else collection.extend)(contents)


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _same_items(old: Any, new: Any) -> bool:
    if isinstance(old, set):
        return old == new
    if isinstance(old, dict):
        old, new = old.values(), new.values()
    return len(old) == len(new) and all(map(_same, old, new))


@contextmanager
def sandboxed(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Give the modules copies of their buffers and generators, and put everything back afterwards.

    Copying values back instead would count as a write, and break a backward pass that is still to come.
    """
    before = [Attributes(module) for module in modules]
    copies: dict[int, Any] = {}
    try:
        for module in modules:
            for store in buffer_store(module), vars(module):
                for name, value in store.items():
                    if isinstance(value, Tensor) and not value.requires_grad:
                        store[name] = copies.setdefault(id(value), value.clone())
                    elif isinstance(value, GENERATORS):
                        store[name] = copies.setdefault(id(value), copy.deepcopy(value))
        with generators_restored():
            yield
    finally:
        for attributes in before:
            attributes.restore()
