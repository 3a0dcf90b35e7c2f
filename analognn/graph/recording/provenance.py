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
_FIRST_ONLY = _CASTS | {"view_as", "reshape_as", "expand_as"}


class TensorMap(Generic[T]):
    """Notes on tensors, by identity, that keep no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def __setitem__(self, tensor: Tensor, note: T) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), note

    def get(self, tensor: Tensor) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None


@dataclass(frozen=True)
class Origin:
    kind: str  # "data", "weight", "buffer" or "constant"
    parameters: tuple[HeldTensor, ...] = ()  # that a weight is computed from, the largest first
    views: tuple[View, ...] | None = None  # if a weight is only a view of its parameter
    batched: bool = False  # a weight repeated for each sample, as a learned initial state is


DATA, BUFFER, CONSTANT = Origin("data"), Origin("buffer"), Origin("constant")


def origin_of(held: HeldTensor) -> Origin:
    return Origin("weight", (held,), ()) if held.kind == "parameter" else BUFFER


def computed(origin: Origin) -> Origin:
    return replace(origin, views=None) if origin.kind == "weight" else origin


def derive_origin(name: str, origins: Sequence[Origin], args: Any, kwargs: Any, index: int | None) -> Origin:
    """The origin of an operation's result (the `index`-th, if there are several), from those of its tensors."""
    if name in _FIRST_ONLY and origins:
        return origins[0]
    if name.endswith("_like") or name.startswith("new_"):
        return CONSTANT
    kinds = {origin.kind for origin in origins}
    if "data" in kinds or name.startswith("embedding"):
        return DATA
    if "weight" not in kinds:
        return BUFFER if "buffer" in kinds else CONSTANT
    first = origins[0]
    if len(origins) == 1 and first.views is not None and (view := _as_view(name, args, kwargs, index)):
        return replace(first, views=(*first.views, view))
    parameters = dict.fromkeys(held for origin in origins for held in origin.parameters)
    batched = name in ("expand", "repeat", "tile") or any(origin.batched for origin in origins)
    return Origin("weight", tuple(sorted(parameters, key=lambda held: -held.get().numel())), None, batched)


def _as_view(name: str, args: Any, kwargs: Any, index: int | None) -> View | None:
    if name in ("T", "mT"):
        return "transpose", (-2, -1), None
    if name == "getitem":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        basic = all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
        return ("__getitem__", (args[1],), None) if basic else None
    if name in _VIEWS and args and set(kwargs) <= {"dim"}:
        return name, (*args[1:], *kwargs.values()), index
    return None
