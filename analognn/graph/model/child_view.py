"""A part of the model, as reached through its network."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Protocol

from torch import nn

from analognn._torch_private import children_by_name

_GIVE_CHILDREN = ("children", "named_children", "values", "items")


class Viewer(Protocol):
    def _with_edits(self, function: Callable[..., Any], name: str) -> Callable[..., Any]: ...


class ChildView:
    """Stands for a module in every way, but that its calls and its own methods run with a network's chips and edits.

    It holds nothing itself: attributes are read from the module and set on it, and `isinstance` sees its class.
    """

    __slots__ = ("__weakref__", "_viewed", "_viewer")
    _viewer: Viewer
    _viewed: Any

    def __init__(self, viewer: Viewer, module: nn.Module) -> None:
        object.__setattr__(self, "_viewer", viewer)
        object.__setattr__(self, "_viewed", module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._viewer._with_edits(self._viewed, type(self._viewed).__name__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__copy__"):  # a copy stays with a copy of the network
            raise AttributeError(name)
        value = getattr(self._viewed, name)
        if not (inspect.ismethod(value) and value.__module__.startswith("torch.nn.modules.")) or name == "forward":
            return through(self._viewer, value, name)

        @wraps(value)
        def bookkeeping(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            remove_views(self._viewed)
            return views_in(self._viewer, result) if name in _GIVE_CHILDREN else view_of(self._viewer, result)

        return bookkeeping

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, without_views(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._viewed, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._viewed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return view_of, (self._viewer, self._viewed)

    def __getitem__(self, key: Any) -> Any:
        return view_of(self._viewer, self._viewed[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._viewed[key] = without_views(value)

    def __delitem__(self, key: Any) -> None:
        del self._viewed[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(views_in(self._viewer, self._viewed))

    def __contains__(self, item: Any) -> bool:
        return item in self._viewed

    def __add__(self, other: Any) -> Any:
        return view_of(self._viewer, self._viewed + without_views(other))

    def __len__(self) -> int:
        return len(self._viewed)

    def __bool__(self) -> bool:
        return bool(self._viewed)

    def __eq__(self, other: object) -> bool:
        return self._viewed == (other._viewed if isinstance(other, ChildView) else other)

    def __hash__(self) -> int:
        return hash(self._viewed)

    def __repr__(self) -> str:
        return repr(self._viewed)

    def __dir__(self) -> list[str]:
        return dir(self._viewed)


def view_of(viewer: Viewer, value: Any) -> Any:
    """A view if `value` is a module, and otherwise `value`."""
    return ChildView(viewer, value) if isinstance(value, nn.Module) and not isinstance(value, ChildView) else value


def views_in(viewer: Viewer, items: Any) -> Any:
    """An iterator or a list of views, from modules or from pairs of a name and a module."""
    views = (
        (item[0], view_of(viewer, item[1])) if isinstance(item, tuple) else view_of(viewer, item) for item in items
    )
    return views if isinstance(items, Iterator) else list(views)


def through(viewer: Viewer, value: Any, name: str) -> Any:
    """An attribute of a module, as it is when reached through `viewer`."""
    if inspect.ismethod(value) and value.__module__.startswith("torch.distributed."):  # such as FSDP's `reshard`
        return value
    if name == "forward" or (inspect.ismethod(value) and isinstance(value.__self__, nn.Module)):
        return viewer._with_edits(value, name)
    return view_of(viewer, value)


def without_views(value: Any) -> Any:
    """What the model may hold in place of `value`. With a view inside it, the model would no longer be digital."""
    if isinstance(value, ChildView):
        value = value._viewed
    if isinstance(value, nn.Module):
        remove_views(value)
    return value


def remove_views(model: nn.Module) -> None:
    for module in model.modules():
        children = children_by_name(module)
        for name, child in list(children.items()):
            if isinstance(child, ChildView):
                children[name] = child._viewed
