"""The state that a model can reach: its modules' attributes, and what lies in the collections and objects there."""

from __future__ import annotations

import argparse
import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from analognn._torch_private import HOOK_ATTRIBUTES, MODULE_INTERNALS, buffer_store, parameter_store
from analognn.graph.model.attributes import COLLECTIONS
from analognn.graph.model.overlay import class_attributes

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
MAX_ITEMS = 100_000  # a larger collection is taken for a data set, and is not looked into


@functools.cache
def is_users(module_name: str | None) -> bool:
    """A library's objects, such as a trainer or a logger, may be in use by other threads. They are left alone."""
    if not isinstance(module_name, str) or module_name.partition(".")[0] in ("analognn", *sys.builtin_module_names):
        return False
    return not (getattr(sys.modules.get(module_name), "__file__", None) or "").startswith(_INSTALLED)


def reachable(modules: Iterable[nn.Module], through_code: bool) -> Iterator[tuple[str, Any]]:
    """Each value once, with the name of the attribute that leads to it. An object is given as its `vars`.

    With `through_code`, it includes the user's hooks and classes, and what their code's closures and globals hold.
    """
    pending: deque[tuple[str, Any]] = deque()
    for module in modules:
        for store in vars(module), buffer_store(module), parameter_store(module):
            if isinstance(store, dict):  # TorchScript's are not
                yield "", store
            pending += [pair for pair in store.items() if pair[0] not in MODULE_INTERNALS]
        if through_code:
            pending += [("a hook", hook) for name in HOOK_ATTRIBUTES for hook in vars(module)[name].values()]
            pending += [("forward", type(module))]
    seen: set[int] = set()
    while pending:
        label, value = pending.popleft()
        if isinstance(value, nn.Module) or (isinstance(value, (*COLLECTIONS, tuple)) and len(value) > MAX_ITEMS):
            continue
        if id(value) not in seen:
            seen.add(id(value))
            yield label, value
            pending += [(label, inner) for inner in _inside(value, through_code)]


def global_names(function: types.FunctionType) -> list[str]:
    names = function.__code__.co_names if is_users(function.__module__) else ()
    return [name for name in names if name in function.__globals__]


def attribute_places(value: Any) -> list[tuple[Any, str]]:
    """The attributes of a user's class, Python module or slotted object. It has no `vars` that could be refilled."""
    if isinstance(value, types.ModuleType):
        return [(value, name) for name in vars(value) if name[:2] != "__"] if is_users(value.__name__) else []
    classes = [cls for cls in (value if isinstance(value, type) else type(value)).__mro__ if is_users(cls.__module__)]
    found = [(cls, name, one) for cls in classes for name, one in class_attributes(cls).items() if name[:2] != "__"]
    if isinstance(value, type):
        return [
            (cls, name)
            for cls, name, one in found
            if isinstance(one, types.FunctionType) or not hasattr(one, "__get__")
        ]
    return [
        (value, name) for _, name, one in found if isinstance(one, types.MemberDescriptorType) and hasattr(value, name)
    ]


def _inside(value: Any, through_code: bool) -> Iterable[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, types.FunctionType):
        if not through_code or not is_users(value.__module__):
            return ()
        return [vars(value), *(value.__closure__ or ()), *(value.__globals__[name] for name in global_names(value))]
    if isinstance(value, type | types.ModuleType):
        found = [getattr(owner, name) for owner, name in attribute_places(value)] if through_code else []
        if isinstance(value, types.ModuleType):
            return [one for one in found if not callable(one)]
        # Python calls special methods, such as `__enter__`, without their being named.
        special = (one for name, one in vars(value).items() if name[:2] == "__" and name != "__init__")
        return found + [one for one in special if through_code and isinstance(one, types.FunctionType)]
    if isinstance(value, types.CellType):
        return () if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    is_record = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if is_record or (is_users(type(value).__module__) and not isinstance(value, type)):
        state = [vars(value)] if hasattr(value, "__dict__") else [getattr(*at) for at in attribute_places(value)]
        return [*state, type(value)] if through_code else state
    return ()


def fingerprint(modules: Iterable[nn.Module]) -> int:
    """Changes when a value within reach does. It keeps nothing alive, so it may miss an object's successor."""
    plain = int | float | str | bool | None
    found = (value for _, value in reachable(modules, through_code=False) if isinstance(value, COLLECTIONS))
    groups = (group.values() if isinstance(group, dict) else group for group in found)
    return hash(tuple(repr(value) if isinstance(value, plain) else id(value) for group in groups for value in group))
