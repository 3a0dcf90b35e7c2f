"""Noticing that a module has set one of its own attributes."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

from torch import nn

from analognn._torch_private import MODULE_INTERNALS, buffer_store

COLLECTIONS = (list, dict, set, deque)


class Attributes:
    """A module's buffers and Python attributes at one moment, one level deep."""

    def __init__(self, module: nn.Module) -> None:
        self.values = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
        self.buffers = dict(buffer_store(module))
        self.contents = {name: copy.copy(v) for name, v in self.values.items() if isinstance(v, COLLECTIONS)}

    def first_change(self, later: Attributes) -> str | None:
        for old, new in (self.values, later.values), (self.buffers, later.buffers):
            for name in (*old, *new) if len(old) != len(new) else old:
                if name not in old or name not in new or not same(old[name], new[name]):
                    return name
        return next((name for name, old in self.contents.items() if not same_items(old, later.contents[name])), None)


def same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def same_items(old: Any, new: Any) -> bool:
    if isinstance(old, set):
        return old == new
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(same(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(same, old, new))
