"""Where a tensor comes from: the data, the weights, or neither. That decides which products belong on a chip."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch import Tensor

from analognn.graph.model.weight_swap import HeldTensor

T = TypeVar("T")
View = tuple[str, tuple[Any, ...], int | None]  # a method, its arguments, and which of its results

_VIEWS = {"t", "transpose", "permute", "chunk", "split", "narrow", "select", "unbind", "view", "squeeze", "unsqueeze"}
_CASTS = {"to", "type_as", "type", "float", "double", "half", "bfloat16", "contiguous", "detach", "data", "clone"}
_LOOK_UPS = {"embedding", "getitem", "gather", "index_select", "take_along_dim", "where"}
_FIRST_ONLY = _CASTS | {"view_as", "reshape_as", "expand_as"}


class TensorMap(Generic[T]):
    """Notes on tensors, by identity, that keep no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}
        self._limit = 1000

    def __setitem__(self, tensor: Tensor, note: T) -> None:
        if len(self._entries) > self._limit:
            self._entries = {key: entry for key, entry in self._entries.items() if entry[0]() is not None}
            self._limit = 1000 + 2 * len(self._entries)
        self._entries[id(tensor)] = weakref.ref(tensor), note

    def items(self) -> list[tuple[Tensor, T]]:
        return [(tensor, note) for found, note in self._entries.values() if (tensor := found()) is not None]

    def get(self, tensor: Tensor) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None


@dataclass(frozen=True, eq=False)
class Origin:
    kind: str  # "data", "weight", "buffer" or "constant"
    parameters: tuple[HeldTensor, ...] = ()  # that a weight is computed from, the largest first
    views: tuple[View, ...] | None = None  # if a weight is only a view of its parameter
    batched: bool = False  # a weight repeated for each sample, as a learned initial state is
    expert: int | None = None  # which matrix of a stack the data has picked
    picks: Tensor | None = None  # for matrices that were gathered from a stack, which each one is. They count as data
    is_looked_up: bool = False  # weights that the data has selected. Most often they are data, as an embedding is
    is_argument: bool = False  # data that the caller gave, or a view of it
    unplaced: frozenset[str] = frozenset()  # layers whose product with a buffer led here, and was left digital


DATA, BUFFER, CONSTANT = Origin("data"), Origin("buffer"), Origin("constant")
ARGUMENT = Origin("data", is_argument=True)
TRANSPOSE: View = "transpose", (-2, -1), None


def origin_of(held: HeldTensor) -> Origin:
    return Origin("weight", (held,), ()) if held.kind == "parameter" else BUFFER


def computed(origin: Origin) -> Origin:
    return replace(origin, views=None) if origin.kind == "weight" else origin


def ignores_values(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


def derive_origin(name: str, origins: Sequence[Origin], args: Any, kwargs: Any, index: int | None) -> Origin:
    """The origin of an operation's result (the `index`-th, if there are several), from those of its tensors."""
    if name in _FIRST_ONLY and origins:
        return origins[0]
    if ignores_values(name):
        return CONSTANT
    kinds = {origin.kind for origin in origins}
    if "data" in kinds or name.startswith("embedding"):
        first = origins[0]
        if first.parameters and (picked := _picked(name, first, args, kwargs, index)) is not DATA:
            return picked
        if name in _LOOK_UPS or (name in _VIEWS | {"T", "mT", "reshape"} and first.parameters):
            sources = (origin for origin in origins if origin.parameters and not origin.batched)
            if (source := next(sources, None)) is not None and (
                name != "where" or origins[1].kind != "data" != origins[-1].kind
            ):
                return Origin("data", source.parameters, is_looked_up=True)
        return ARGUMENT if first.is_argument and name in ("t", "T", "mT", "transpose") else DATA
    if "weight" not in kinds:
        return BUFFER if "buffer" in kinds else CONSTANT
    first = origins[0]
    if len(origins) == 1 and first.views is not None and (view := _as_view(name, args, kwargs, index)):
        return replace(first, views=(*first.views, view))
    parameters = dict.fromkeys(held for origin in origins for held in origin.parameters)
    return Origin(
        "weight",
        tuple(sorted(parameters, key=lambda held: -held.real().numel())),
        batched=name in ("expand", "repeat", "tile") or any(origin.batched for origin in origins),
        expert=next((origin.expert for origin in origins if origin.expert is not None), None),
        unplaced=frozenset().union(*(origin.unplaced for origin in origins)),
    )


def with_view(origin: Origin, view: View) -> Origin:
    return origin if origin.views is None else replace(origin, views=(*origin.views, view))


def _picked(name: str, first: Origin, args: Any, kwargs: Any, index: int | None) -> Origin:
    """What the data makes of a weight. A stack of matrices that it indexes is a mixture of experts."""
    stack = args[0] if args else None
    if not isinstance(stack, Tensor) or stack.dim() < 3 or first.batched:
        return DATA
    if first.picks is not None:  # they are matrices still after a transpose, or with other leading axes
        if name == "mT" or (
            name == "transpose" and {axis % stack.dim() for axis in args[1:]} == {stack.dim() - 2, stack.dim() - 1}
        ):
            return with_view(first, TRANSPOSE)
        if name in ("mul", "div"):
            return Origin("data", first.parameters)
        return first if name in ("view", "reshape", "flatten", "squeeze", "unsqueeze") else DATA
    key = (
        args[1] if name == "getitem" else args[2] if name == "index_select" and args[1:2] == (0,) and args[2:] else None
    )
    if isinstance(key, tuple) and all(
        part is ... or (isinstance(part, slice) and part == slice(None)) for part in key[1:]
    ):
        key = key[0]
    if first.kind != "weight" or not isinstance(key, Tensor) or key.element_size() == 1:
        return DATA
    if key.dim():
        return (
            replace(first, kind="data", picks=key.flatten() % len(stack))
            if stack.dim() == 3
            else Origin("data", first.parameters)
        )
    expert = int(key) % len(stack)
    return replace(with_view(first, ("__getitem__", (expert,), None)), expert=expert)


def _as_view(name: str, args: Any, kwargs: Any, index: int | None) -> View | None:
    if name in ("T", "mT"):
        return TRANSPOSE
    if name == "getitem":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        basic = all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
        return ("__getitem__", (args[1],), None) if basic else None
    if name in _VIEWS and args and set(kwargs) <= {"dim"}:
        return name, (*args[1:], *kwargs.values()), index
    return None
