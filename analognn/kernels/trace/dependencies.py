"""Find everything outside its arguments that a formula can read, so that a trace is dropped when any of it changes.

The search follows the names in the formula's code: attributes of the effect, globals, closures, and the functions
that those lead to. It errs on the side of watching too much. What it cannot watch makes the formula run unfused.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import numbers
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from analognn._torch_private import attribute_stores, has_hooks
from analognn.kernels.guards import Guard, Source, has_length

_VALUES = (numbers.Number, str, bytes, type(None), enum.Enum, range, np.generic, np.ufunc, torch.dtype, torch.device)
_PURE_PACKAGES = {"torch", "math", "cmath", "operator", "_operator", "builtins", "functools", "_functools", "itertools"}
_PURE_PACKAGES |= {"numpy", "scipy", "statistics", "typing", "abc", "enum", "dataclasses", "fractions", "collections"}
_IMPURE_NAMES = {"random", "rvs", "is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled", "globals"}
_MUTATORS = {"append", "extend", "insert", "pop", "add", "update", "setdefault", "clear", "remove"}
_DYNAMIC_NAMES = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}
_MAX_ITEMS = 256


class Untraceable(NotImplementedError):
    """The message completes "the formula ..."."""


class _Code(NamedTuple):
    names: frozenset[str]
    globals: frozenset[str]
    literals: frozenset[tuple[type, float]]
    writes: bool
    imports: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _scan(code: types.CodeType) -> _Code:
    nested = [_scan(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    steps = list(dis.get_instructions(code))
    own = _Code(
        frozenset(code.co_names),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        frozenset((type(step.argval), step.argval) for step in steps if _is_literal(step)),
        any(
            step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
            for step in steps
        ),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
    )
    return _Code(*(functools.reduce(operator.or_, parts) for parts in zip(own, *nested, strict=True)))


def _is_literal(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(step.argval, int | float)


def _is_pure(module: object) -> bool:
    """Whether a module's functions depend on their arguments alone. The tracer itself sees what torch's do."""
    if not isinstance(module, str) or "random" in module.split("."):
        return False
    return module.partition(".")[0] in _PURE_PACKAGES or module.startswith("analognn.kernels")


def tensor_kind(source: Source, _: object) -> bool | None:
    """All that a trace depends on in a tensor: that it is one, and whether it is a mask."""
    tensor = source[0](source[1], source[2])
    return tensor.dtype is torch.bool if isinstance(tensor, Tensor) else None


def _same_tensor(a: Source, b: Source) -> bool:
    return a[0](a[1], a[2]) is b[0](b[1], b[2])


def _hooked(module: nn.Module, _: object) -> bool:
    return has_hooks(module)


class Dependencies:
    """The guards for one effect's formula, and where each tensor within its reach was found."""

    def __init__(self, effect: nn.Module) -> None:
        self.guards: list[Guard] = []
        self.tensors: dict[int, Source] = {}
        self.literals: set[tuple[type, float]] = set()
        self._effect = effect
        self._names = {"formula", "__getattr__"}
        self._seen: dict[int, Any] = {}
        self._owners: list[tuple[Any, set[str]]] = []
        self._mutable: str | None = None
        self._value(effect, "self")
        # A function that is found brings new names, and a name may lead to a new function.
        while sum([self._attributes(owner, done) for owner, done in list(self._owners)]):
            pass
        if impure := self._names & _IMPURE_NAMES:
            raise Untraceable(f"uses {min(impure)}")
        if self._mutable and self._names & _MUTATORS:
            raise Untraceable(f"may change {self._mutable}")

    def _follow(self, read: Callable[[Any, Any], Any], owner: Any, key: Any, label: str) -> None:
        value = read(owner, key)
        if isinstance(value, Tensor):
            source = (read, owner, key)
            self.guards.append((tensor_kind, source, None, value.dtype is torch.bool))
            if (first := self.tensors.setdefault(id(value), source)) is not source:
                self.guards.append((_same_tensor, first, source, True))
        else:
            self.guards.append((read, owner, key, value))
            self._value(value, label)

    def _value(self, value: Any, label: str) -> None:
        if isinstance(value, _VALUES) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MAX_ITEMS:
            raise Untraceable("reaches too much Python code and state to watch")
        if isinstance(value, tuple | list | dict):
            self._container(value, label)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._value(value.__self__, label)
            self._value(value.__func__, label)
        elif isinstance(value, functools.partial):
            self._value((value.func, value.args, value.keywords), label)
        elif isinstance(value, property):
            self._value(value.fget, label)
        elif isinstance(value, functools.cached_property):
            self._value(value.func, label)
        elif hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            self._value(value.__wrapped__, label)
        elif inspect.isroutine(value) and not hasattr(value, "__dict__"):
            self._builtin(value, label)
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            raise Untraceable(f"uses the autograd.Function {value.__name__}")
        elif isinstance(value, type | types.ModuleType):
            if not _is_pure(value.__module__ if isinstance(value, type) else value.__name__):
                self._owners.append((value, set()))
        elif not isinstance(value, Tensor | frozenset | torch.finfo | torch.iinfo):
            self._instance(value, label)

    def _builtin(self, function: Any, label: str) -> None:
        owner = getattr(function, "__self__", None)
        if not (owner is None or isinstance(owner, types.ModuleType | type)):
            self._value(owner, label)
        module = getattr(function, "__module__", None) or getattr(function, "__objclass__", type(owner)).__module__
        if not _is_pure(module):
            raise Untraceable(f"calls {label}")

    def _container(self, container: Any, label: str) -> None:
        if len(container) > _MAX_ITEMS:
            raise Untraceable(f"reads {label}, which has more than {_MAX_ITEMS} items")
        if not isinstance(container, tuple):
            self._mutable = label
            self.guards.append((has_length, container, len(container), True))
        if not _is_pure(type(container).__module__):
            self._owners.append((container, set()))
        for key in container if isinstance(container, dict) else range(len(container)):
            if not isinstance(container, tuple) or not isinstance(container[key], _VALUES):
                self._follow(operator.getitem, container, key, label)

    def _instance(self, value: Any, label: str) -> None:
        if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            raise Untraceable(f"reads {label}, a {type(value).__name__} whose changes cannot be seen")
        if isinstance(value, nn.Module) and value is not self._effect:
            if has_hooks(value):
                raise Untraceable(f"uses {label}, which has hooks")
            self.guards.append((_hooked, value, None, False))
        self.guards.append((getattr, value, "__class__", type(value)))
        self._owners.append((value, set()))

    def _function(self, function: types.FunctionType) -> None:
        if _is_pure(function.__globals__.get("__name__")):
            self._value(getattr(function, "__wrapped__", None), function.__name__)
            return
        code = _scan(function.__code__)
        if code.writes:
            raise Untraceable(f"assigns to an attribute, an item or a global in {function.__name__}()")
        if impure := [name for name in code.imports if not _is_pure(name)]:
            raise Untraceable(f"imports {min(impure)}")
        self._names |= code.names
        self.literals |= code.literals
        for name in sorted(code.globals & function.__globals__.keys()):
            self._follow(operator.getitem, function.__globals__, name, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(getattr, cell, "cell_contents", name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(default, f"a default of {function.__name__}()")

    def _attributes(self, owner: Any, done: set[str]) -> bool:
        """Watch the attributes of `owner` that the code found so far may read. True if there were new names."""
        is_instance = not isinstance(owner, type | types.ModuleType)
        stores = attribute_stores(owner) if isinstance(owner, nn.Module) else (getattr(owner, "__dict__", {}),)
        lineage = (owner if isinstance(owner, type) else type(owner)).__mro__
        classes = [cls for cls in lineage if not _is_pure(cls.__module__)]
        names = set(self._names)
        if is_instance and owner is not self._effect:
            names |= {"__call__", "forward", "__getitem__", "__iter__", "__len__", "__float__", "__bool__", "__get__"}
        # Code that is not searched may read any attribute of its own objects, and so may getattr.
        foreign = is_instance and any(_is_pure(cls.__module__) for cls in lineage if cls not in _PLAIN_BASES)
        if (names & _DYNAMIC_NAMES and is_instance) or (foreign and owner is not self._effect):
            if not done & {""}:
                self.guards += [(has_length, store, len(store), True) for store in stores]
            names |= {"", *(name for store in stores for name in store if name not in _MODULE_INTERNALS)}
            names |= {name for cls in classes for name in vars(cls) if names & _DYNAMIC_NAMES and name[:2] != "__"}
        names -= done | {"__dict__", "__class__"}
        done |= names
        for name in sorted(names):
            found = [vars(cls)[name] for cls in classes if name in vars(cls)]
            own = not isinstance(owner, type) and any(name in store for store in stores)
            for item in found:  # all of them, since super() may be called
                if isinstance(item, _CODE):
                    self._value(item, name)
            if found and isinstance(found[0], _CODE) and (not own or isinstance(found[0], property)):
                home = next(cls for cls in classes if name in vars(cls))
                self.guards.append((operator.getitem, vars(home), name, found[0]))
                if is_instance and not own:
                    self.guards.append((operator.contains, stores[0], name, False))
            elif (own or found) and hasattr(owner, name):
                self._follow(getattr, owner, name, name)
        return bool(names)


_CODE = (types.FunctionType, property, staticmethod, classmethod, functools.cached_property)
_PLAIN_BASES = (object, nn.Module)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
