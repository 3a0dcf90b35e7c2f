"""Find everything outside its arguments that some code can read, so that a trace is dropped when any of it changes.

The search follows the names in the code: attributes of objects, globals, closures, and the functions that those lead
to. It errs on the side of watching too much. What it cannot watch makes a formula run unfused, and a model unrecorded.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import itertools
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
MUTATORS = {"append", "extend", "insert", "pop", "add", "update", "setdefault", "clear", "remove", "popitem"}
MUTATORS |= {"sort", "reverse", "setitem", "__setitem__"}
DYNAMIC_NAMES = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "__match_args__"}
_MAX_ITEMS = 256


class Untraceable(NotImplementedError):
    """The message completes "the formula ..." or "the module ..."."""


class _Code(NamedTuple):
    names: frozenset[str]
    globals: frozenset[str]
    literals: frozenset[tuple[type, float]]
    writes: frozenset[str]  # attributes, globals and variables of an enclosing function
    writes_items: bool
    imports: frozenset[str]
    dotted: frozenset[
        tuple[str, ...]
    ]  # each global or enclosed name, with the attributes that are read from it in turn


@functools.lru_cache(maxsize=1024)
def _scan(code: types.CodeType) -> _Code:
    nested = [_scan(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    own = _Code(
        frozenset([*code.co_names, *("__match_args__" for step in steps if step.opname == "MATCH_CLASS")]),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        frozenset((type(step.argval), step.argval) for step in steps if _is_literal(step)),
        frozenset(
            step.argval
            for step in steps
            if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        ),
        any(step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") for step in steps),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        frozenset(_dotted(steps[at:]) for at, step in enumerate(steps) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")),
    )
    return _Code(*(functools.reduce(operator.or_, parts) for parts in zip(own, *nested, strict=True)))


def _dotted(steps: list[dis.Instruction]) -> tuple[str, ...]:
    attributes = itertools.takewhile(lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[1:])
    return steps[0].argval, *(step.argval for step in attributes)


def _is_literal(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(step.argval, int | float)


def tensor_kind(source: Source, _: object) -> bool | None:
    """All that a trace depends on in a tensor: that it is one, and whether it is a mask."""
    tensor = source[0](source[1], source[2])
    return tensor.dtype is torch.bool if isinstance(tensor, Tensor) else None


def _same_tensor(a: Source, b: Source) -> bool:
    return a[0](a[1], a[2]) is b[0](b[1], b[2])


def _hooked(module: nn.Module, _: object) -> bool:
    return has_hooks(module)


class Reads:
    """The search itself. It leaves `guards`, which hold for as long as the code would read the same.

    Raises `Untraceable` at the first thing that it cannot watch. `within` is then the module whose code led there.
    """

    trusted: tuple[str, ...] = ("analognn.kernels",)  # the parts of this package that are not searched
    max_values = _MAX_ITEMS
    class_attributes: Callable[[type], Any] = staticmethod(vars)

    def __init__(self, names: set[str], subject: object = None) -> None:
        self.guards: list[Guard] = []
        self.within: object = None
        self._subject = subject  # an object of which only the `names` are called
        self._names = names
        self._seen: dict[int, Any] = {}
        self._owners: list[tuple[Any, set[str], object]] = []
        self._mutable: str | None = None
        self._mutable_within: object = None
        self._writes_items = False

    def _tensor(self, guard: Guard, label: str) -> None:
        """Watch a tensor. `guard` holds while it is the very same one."""
        raise NotImplementedError

    def _check_code(self, function: types.FunctionType, code: _Code) -> None:
        raise NotImplementedError

    def _search(self) -> None:
        # A function that is found brings new names, and a name may lead to a new function.
        while sum([self._attributes(*owner) for owner in list(self._owners)]):
            pass

    def _is_pure(self, module: object) -> bool:
        """Whether a module's functions depend on their arguments alone. A tracer itself sees what torch's do."""
        if not isinstance(module, str) or "random" in module.split("."):
            return False
        return module.partition(".")[0] in _PURE_PACKAGES or module.startswith(self.trusted)

    def _add_owner(self, owner: Any) -> None:
        self._owners.append((owner, set(), self.within))

    def _follow(self, read: Callable[[Any, Any], Any], owner: Any, key: Any, label: str) -> None:
        value = read(owner, key)
        if isinstance(value, Tensor):
            self._tensor((read, owner, key, value), label)
        else:
            self.guards.append((read, owner, key, value))
            self._value(value, label)

    def _attribute(self, owner: Any, name: str) -> None:
        self._follow(getattr, owner, name, name)

    def _names_in(self, owner: Any, names: set[str]) -> set[str]:
        """Those of the `names` that need watching on `owner`."""
        return names

    def _value(self, value: Any, label: str) -> None:
        if isinstance(value, _VALUES) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > self.max_values:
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
            if not self._is_pure(value.__module__ if isinstance(value, type) else value.__name__):
                self._add_owner(value)
        elif not isinstance(value, Tensor | frozenset | torch.finfo | torch.iinfo):
            self._instance(value, label)

    def _builtin(self, function: Any, label: str) -> None:
        owner = getattr(function, "__self__", None)
        if not (owner is None or isinstance(owner, types.ModuleType | type)):
            self._value(owner, label)
        module = getattr(function, "__module__", None) or getattr(function, "__objclass__", type(owner)).__module__
        if not self._is_pure(module):
            raise Untraceable(f"calls {label}")

    def _container(self, container: Any, label: str) -> None:
        if len(container) > _MAX_ITEMS:
            raise Untraceable(f"reads {label}, which has more than {_MAX_ITEMS} items")
        if not isinstance(container, tuple):
            self._mutable, self._mutable_within = label, self.within
            self.guards.append((has_length, container, len(container), True))
        if not self._is_pure(type(container).__module__):
            self._add_owner(container)
        for key in container if isinstance(container, dict) else range(len(container)):
            if not isinstance(container, tuple) or not isinstance(container[key], _VALUES):
                self._follow(operator.getitem, container, key, label)

    def _instance(self, value: Any, label: str) -> None:
        if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            raise Untraceable(f"reads {label}, a {type(value).__name__} whose changes cannot be seen")
        self.guards.append((getattr, value, "__class__", type(value)))
        self._add_owner(value)

    def _function(self, function: types.FunctionType) -> None:
        if self._is_pure(function.__globals__.get("__name__")):
            self._value(getattr(function, "__wrapped__", None), function.__name__)
            return
        code = _scan(function.__code__)
        self._check_code(function, code)
        if impure := [name for name in code.imports if not self._is_pure(name)]:
            raise Untraceable(f"imports {min(impure)}")
        self._names |= code.names
        for name in sorted(code.globals & function.__globals__.keys()):
            self._follow(operator.getitem, function.__globals__, name, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(getattr, cell, "cell_contents", name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(default, f"a default of {function.__name__}()")

    def _attributes(self, owner: Any, done: set[str], within: object) -> bool:
        """Watch the attributes of `owner` that the code found so far may read. True if there were new names."""
        self.within = within
        is_instance = not isinstance(owner, type | types.ModuleType)
        stores = attribute_stores(owner) if isinstance(owner, nn.Module) else (getattr(owner, "__dict__", {}),)
        lineage = (owner if isinstance(owner, type) else type(owner)).__mro__
        classes = {cls: self.class_attributes(cls) for cls in lineage if not self._is_pure(cls.__module__)}
        names = set(self._names)
        if not isinstance(owner, types.ModuleType) and owner is not self._subject:
            # Python calls special methods without their names. A class may also be called, to make an instance.
            is_made = not is_instance and not issubclass(owner, nn.Module)
            special = {
                name
                for own in classes.values()
                for name, item in own.items()
                if name[:2] == "__" and isinstance(item, _CODE)
            }
            names |= {"forward"} | (special - _NOT_CALLED - (set() if is_made else _MAKERS))
        # Code that is not searched may read any attribute of its own objects, and so may getattr.
        foreign = is_instance and any(self._is_pure(cls.__module__) for cls in lineage if cls not in _PLAIN_BASES)
        if (names & DYNAMIC_NAMES) or (foreign and owner is not self._subject):
            if not done & {""}:
                self.guards += [(has_length, store, len(store), True) for store in stores]
            names |= {
                "",
                *(name for store in stores for name in store if name not in _MODULE_INTERNALS and name[:2] != "__"),
            }
            names |= {name for own in classes.values() for name in own if names & DYNAMIC_NAMES and name[:2] != "__"}
        names -= done | {"__dict__", "__class__", "_field_defaults"}
        done |= names
        for name in sorted(self._names_in(owner, names)):
            found = [attributes[name] for attributes in classes.values() if name in attributes]
            own = not isinstance(owner, type) and any(name in store for store in stores)
            for item in found:  # all of them, since super() may be called
                if isinstance(item, _CODE):
                    self._value(item, name)
            if found and isinstance(found[0], _CODE) and (not own or isinstance(found[0], property)):
                home = next(cls for cls in classes if name in classes[cls])
                if isinstance(found[0], types.FunctionType | property):  # which the class gives as they are
                    self.guards.append((getattr, lineage[0], name, found[0]))
                else:
                    self.guards.append((operator.getitem, vars(home), name, found[0]))
                if is_instance and not own:
                    self.guards.append((operator.contains, stores[0], name, False))
            elif (own or found) and hasattr(owner, name):
                self._attribute(owner, name)
        return bool(names)


class Dependencies(Reads):
    """The guards for one effect's formula, and where each tensor within its reach was found."""

    def __init__(self, effect: nn.Module) -> None:
        super().__init__({"formula", "__getattr__"}, effect)
        self.tensors: dict[int, Source] = {}
        self.literals: set[tuple[type, float]] = set()
        self._value(effect, "self")
        self._search()
        if impure := self._names & _IMPURE_NAMES:
            raise Untraceable(f"uses {min(impure)}")
        if self._mutable and self._names & MUTATORS:
            raise Untraceable(f"may change {self._mutable}")

    def _tensor(self, guard: Guard, label: str) -> None:
        source, tensor = guard[:3], guard[3]
        self.guards.append((tensor_kind, source, None, tensor.dtype is torch.bool))
        if (first := self.tensors.setdefault(id(tensor), source)) is not source:
            self.guards.append((_same_tensor, first, source, True))

    def _instance(self, value: Any, label: str) -> None:
        if isinstance(value, nn.Module) and value is not self._subject:
            if has_hooks(value):
                raise Untraceable(f"uses {label}, which has hooks")
            self.guards.append((_hooked, value, None, False))
        super()._instance(value, label)

    def _check_code(self, function: types.FunctionType, code: _Code) -> None:
        if code.writes or code.writes_items:
            raise Untraceable(f"assigns to an attribute, an item or a global in {function.__name__}()")
        self.literals |= code.literals


_CODE = (types.FunctionType, property, staticmethod, classmethod, functools.cached_property)
_MAKERS = {"__new__", "__init__", "__post_init__"}
_NOT_CALLED = {"__repr__", "__str__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
_NOT_CALLED |= {"__setattr__", "__delattr__", "__init_subclass__", "__class_getitem__", "__del__", "__getnewargs__"}
_PLAIN_BASES = (object, nn.Module)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
