"""Cheap checks that what was worked out in an earlier call still holds, and generated code to make them quickly."""

from __future__ import annotations

import functools
import itertools
import keyword
import linecache
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

Source = tuple[Callable[[Any, Any], Any], Any, Any]  # read(owner, key)
Guard = tuple[Callable[[Any, Any], Any], Any, Any, Any]  # holds while read(owner, key) is the last item
DELETED = (AttributeError, LookupError, ValueError)  # what a guard raises when the thing that it reads is gone
_numbers = itertools.count()


def has_length(container: Any, length: int) -> bool:
    return len(container) == length


def is_empty(store: dict[str, Any], key: str) -> bool:
    return not store[key]


def all_hold(guards: Iterable[Guard]) -> bool:
    try:
        return all(read(owner, key) is expected for read, owner, key, expected in guards)
    except DELETED:
        return False


_INLINE: dict[Any, str] = {
    operator.getitem: "{0}[{1}]",
    operator.contains: "({1} in {0})",
    has_length: "(len({0}) == {1})",
    is_empty: "(not {0}[{1}])",
}


class Code:
    """Writes a function that refers to live objects. Equal text is compiled once, whatever the objects are."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._objects: dict[str, Any] = {"DELETED": DELETED}

    def name(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return repr(value)
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._objects[name] = value
        return name

    def read(self, read: Callable[[Any, Any], Any], owner: Any, key: Any) -> str:
        if read is getattr and key.isidentifier() and not keyword.iskeyword(key):
            return f"{self.name(owner)}.{key}"
        template = _INLINE.get(read) or self.name(read) + "({0}, {1})"
        return template.format(self.name(owner), repr(key) if type(key) in (str, int) else self.name(key))

    def holds(self, guards: Iterable[Guard]) -> str:
        tests = (f"{self.read(*guard[:3])} is {self.name(guard[3])}" for guard in guards)
        return " and ".join(dict.fromkeys(tests)) or "True"

    def function(self, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        # The objects are globals, since a closure would touch each of them at every call.
        return define(f"def generated({parameters}):\n" + "".join(f"    {line}\n" for line in lines), self._objects)


def define(source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The one function in `source`, with `namespace` as its globals. Tracebacks and `inspect` can show its lines."""
    filename = f"<analognn generated {next(_numbers)}>"
    namespace.setdefault("__builtins__", __builtins__)  # torch's C code looks for it in its caller, to import a module
    # The code is a copy, since Python specialises it for the globals and types that it meets.
    function = types.FunctionType(_compiled(source).replace(co_filename=filename), namespace)
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> types.CodeType:
    module = compile(source, "<analognn generated>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))


def compiled(guards: Iterable[Guard]) -> Callable[[], bool]:
    """`all_hold`, several times as fast."""
    code = Code()
    return code.function("", ["try:", f"    return {code.holds(guards)}", "except DELETED:", "    return False"])
