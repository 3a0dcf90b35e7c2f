"""Attributes of modules that read differently during one call, and only in the thread that makes it.

A network must give a module noisy weights, and must see the calls of its children. Writing those into the module would
show them to other threads, and Ctrl-C could leave them there. So the module is never written to. Its class gets a
descriptor, which asks a context variable what to do, and otherwise finds what Python would have found without it.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from analognn._torch_private import mode_stacks, restore_modes
from analognn.kernels.context import local

T = TypeVar("T")
Reader = Callable[[Any], Any]  # from an attribute's own value to what it reads as

_ABSENT: Any = object()
_readers = contextvars.ContextVar[Mapping[tuple[int, str], Reader]]("readers")
_lock = threading.RLock()
_installed: list[_Lookup] = []
_users: dict[int, int] = {}  # the thread of each open scope. The descriptors go when the last one closes
_numbers = itertools.count()


def read(module: nn.Module, name: str, value: Any) -> Any:
    """What the attribute reads as here, given its own `value`."""
    readers = _readers.get(None)
    reader = readers and readers.get((id(module), name))
    return reader(value) if reader else value


class Readers(NamedTuple):
    readers: Mapping[tuple[int, str], Reader]
    names: set[tuple[type, str]]


class _Lookup:
    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name, self.own = cls, name, vars(cls).get(name, _ABSENT)
        self.found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)
        while isinstance(self.found, _Lookup):
            self.found = self.found.found
        self.is_property = hasattr(type(self.found), "__set__")

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self._from_class(None, owner)
        if owner is not self.cls and next(base for base in owner.__mro__ if self.name in vars(base)) is not self.cls:
            return self._from_class(module, owner)  # asked through super()
        value = _ABSENT if self.is_property else vars(module).get(self.name, _ABSENT)
        if value is _ABSENT:
            is_stored = self.found is _ABSENT and owner is self.cls  # as a parameter is
            value = module.__getattr__(self.name) if is_stored else self._from_class(module, owner)
        return read(module, self.name, value)

    def _from_class(self, module: Any, owner: type) -> Any:
        if self.own is _ABSENT:
            return getattr(super(self.cls, owner if module is None else module), self.name)
        return self.own.__get__(module, owner) if hasattr(type(self.own), "__get__") else self.own

    def __set__(self, module: Any, value: Any) -> None:
        if self.is_property:
            self.found.__set__(module, value)
        else:
            vars(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        if self.is_property:
            self.found.__delete__(module)
        elif vars(module).pop(self.name, _ABSENT) is _ABSENT:
            raise AttributeError(self.name)

    def remove(self) -> None:
        if vars(self.cls).get(self.name) is not self:
            return
        if self.own is _ABSENT:
            delattr(self.cls, self.name)
        else:
            setattr(self.cls, self.name, self.own)


def class_attributes(cls: type) -> dict[str, Any]:
    """`vars(cls)` as it is when no network runs."""
    found = {name: value.own if isinstance(value, _Lookup) else value for name, value in vars(cls).copy().items()}
    return {name: value for name, value in found.items() if value is not _ABSENT}


class overlaid:
    """Within it, each `(module, name, reader)` makes that attribute read as `reader(value)`.

    Those in `unseen` show only to `read`.
    """

    def __init__(
        self, entries: Iterable[tuple[nn.Module, str, Reader]], unseen: Callable[[type], bool] | None = None
    ) -> None:
        self._readers: dict[tuple[int, str], Reader] = {}
        self._names: set[tuple[type, str]] = set()
        for module, name, reader in entries:
            self._readers[id(module), name] = reader
            self._names.add((type(module), name))
        if unseen is not None:
            self._names = {(cls, name) for cls, name in self._names if not unseen(cls)}

    def __enter__(self) -> None:
        if not self._readers:
            return
        self._number = _open()
        with _lock:
            for cls, name in self._names:
                if not isinstance(vars(cls).get(name), _Lookup):
                    _installed.append(lookup := _Lookup(cls, name))
                    setattr(cls, name, lookup)
        self._token = _readers.set({**_readers.get({}), **self._readers})

    def __exit__(self, *exception: object) -> None:
        if self._readers:
            _readers.reset(self._token)
            _close([self._number])


def readers_in_force() -> Readers:
    return Readers(_readers.get({}), {(lookup.cls, lookup.name) for lookup in list(_installed)})


def with_readers(readers: Readers) -> overlaid:
    """Put back in force, at a later time or on another thread, what `readers_in_force` gave."""
    context = overlaid(())
    context._readers, context._names = dict(readers.readers), readers.names
    return context


def reader_of(module: nn.Module, name: str) -> Reader:
    """The one in force, for another to build on."""
    return _readers.get({}).get((id(module), name), lambda value: value)


def _open() -> int:
    _users[number := next(_numbers)] = threading.get_ident()
    return number


def _close(numbers: Iterable[int]) -> None:
    for number in numbers:
        _users.pop(number, None)
    if _installed:
        with _lock:
            while _installed and not _users:
                _installed[-1].remove()
                _installed.pop()


def isolated(function: Callable[..., T], *args: Any) -> T:
    """Call `function` so that nothing of ours stays in force afterwards, at whatever moment it is interrupted.

    Ctrl-C can strike between a change and the `try` that would undo it. So the call gets a copy of the context, which
    Python drops by itself, and after an exception the thread's modes are set back from here.
    """
    context, modes, first, handled = contextvars.copy_context(), mode_stacks(), next(_numbers), sys.exception()
    grad, scope = torch.is_grad_enabled(), local.scope
    try:
        number = _open()
        result = context.run(function, *args)
        _close([number])
    except BaseException as error:
        was_interrupted = context.run(_unwind, error, handled)
        restore_modes(modes)
        torch.set_grad_enabled(grad)
        local.scope = scope
        thread = threading.get_ident()
        _close([number for number, user in _users.copy().items() if number > first and user == thread])
        if was_interrupted and not isinstance(error, KeyboardInterrupt):  # a half-entered scope has failed to close
            raise KeyboardInterrupt from error
        raise
    for variable, value in context.items():  # what the user's code has set
        if variable.get(_ABSENT) is not value:
            variable.set(value)
    return result


def _unwind(error: BaseException | None, handled: BaseException | None) -> bool:
    """Whether Ctrl-C led to `error`.

    A `with` block that it struck on the way in or out would be closed only when its traceback is dropped, which in a
    notebook may be hours later. This closes it now.
    """
    while error is not None and error is not handled:
        if isinstance(error, KeyboardInterrupt):
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if frame.f_globals is vars(contextlib) and hasattr(manager := frame.f_locals.get("self"), "gen"):
                    with contextlib.suppress(Exception):
                        manager.gen.close()  # type: ignore[union-attr]
            return True
        error = error.__context__
    return False
