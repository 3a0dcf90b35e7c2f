"""Taking the tensors out of nested arguments and results, and putting others in.

torch's own pytrees cost ten times as much per call, and do not look into dataclasses or slices.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import numbers
from collections.abc import Iterable, Iterator, Mapping
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from analognn._torch_private import pytree_node

Spec = tuple[Any, ...]  # (kind, detail, children); hashable, and equal for equal structure and constants

TENSOR: Spec = ("tensor", None, ())
_CONSTANTS = (
    *(type(None), type(...), str, bytes, range, frozenset, numbers.Number, np.generic, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class _Carried:
    """Carries a value through a spec, and compares by `key` alone."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self.key = value, key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Carried) and self.key == other.key

    def __hash__(self) -> int:
        return 0


def is_signal(dtype: torch.dtype) -> bool:
    """Whether tensors of this type can carry noise and gradients."""
    return dtype.is_floating_point or dtype.is_complex


def flatten(tree: Any) -> tuple[list[Tensor], Spec]:
    tensors: list[Tensor] = []
    return tensors, _flatten(tree, tensors)


def _flatten(tree: Any, tensors: list[Tensor]) -> Spec:
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return TENSOR
    kind = type(tree)
    label: Any = kind
    detail: Any = None
    children: Iterable[Any] = tree
    if kind is tuple or kind is list:
        pass
    elif kind is dict:
        detail, children = tuple(tree), tree.values()
    elif isinstance(tree, _CONSTANTS):
        return "constant", (kind, tree), ()
    elif kind is slice:
        children = tree.start, tree.stop, tree.step
    elif isinstance(tree, tuple) and hasattr(kind, "_make"):
        label, detail = "namedtuple", kind
    elif (node := pytree_node(kind)) is not None:
        children, context = node.flatten_fn(tree)
        label, detail = "registered", _Carried((node, context), (kind, context))
    elif callable(tree):
        return "callable", _Carried(tree, tree if hasattr(tree, "__self__") else id(tree)), ()
    elif dataclasses.is_dataclass(tree):
        names = tuple(field.name for field in dataclasses.fields(tree))
        if set(getattr(tree, "__dict__", names)) != set(names):
            return "object", _Carried(tree, kind), ()
        label, detail, children = "dataclass", (kind, names), [getattr(tree, name) for name in names]
    else:
        return "object", _Carried(tree, kind), ()
    return label, detail, tuple([_flatten(child, tensors) for child in children])


def unflatten(spec: Spec, tensors: Iterable[Tensor]) -> Any:
    return _unflatten(spec, iter(tensors))


def _unflatten(spec: Spec, tensors: Iterator[Tensor]) -> Any:
    kind, detail, specs = spec
    if kind == "tensor":
        return next(tensors)
    if kind == "constant":
        return detail[1]
    if kind == "callable" or kind == "object":
        return detail.value
    children = [_unflatten(child, tensors) for child in specs]
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(detail, children, strict=True))
    if kind is slice:
        return slice(*children)
    if kind == "namedtuple":
        return detail._make(children)
    if kind == "registered":
        node, context = detail.value
        return node.unflatten_fn(children, context)
    result = object.__new__(detail[0])
    for name, child in zip(detail[1], children, strict=True):
        object.__setattr__(result, name, child)
    return result


def foreign_objects(spec: Spec) -> list[Any]:
    """The objects in a tree that cannot be looked into, and so may change or hide tensors."""
    if spec[0] == "object":
        return [spec[1].value]
    return [found for child in spec[2] for found in foreign_objects(child)]


def carries_code(spec: Spec) -> Any:
    """The first thing in a tree that has code or state of its own, or None."""
    kind, detail, children = spec
    if kind in ("object", "callable"):
        return detail.value
    if kind == "dataclass":
        return detail[0]
    return next((found for child in children if (found := carries_code(child)) is not None), None)


def pass_changes_back(original: Any, rebuilt: Any, spec: Spec, originals: Mapping[int, Tensor]) -> None:
    """A function was given `rebuilt`, which is `original` with other tensors. Change `original` as it changed that.

    `originals` has the tensor that each of the others stands for, by `id`.
    """
    if not spec[2] and spec[0] not in (list, dict):
        return
    if isinstance(original, list | dict) or spec[0] == "dataclass":
        tensors, now = flatten(rebuilt)
        back = [originals.get(id(tensor), tensor) for tensor in tensors]
        if now == spec and all(map(is_, back, flatten(original)[0])):
            return
        changed = unflatten(now, back)
        if isinstance(original, list):
            original[:] = changed
        else:
            target, source = (original, changed) if isinstance(original, dict) else (vars(original), vars(changed))
            target.clear()
            target.update(source)
    elif isinstance(original, tuple):
        for parts in zip(original, rebuilt, spec[2], strict=True):
            pass_changes_back(*parts, originals)


def copy_tree(tree: Any, memo: dict[int, Any] | None = None) -> Any:
    """A copy that shares no memory and no autograd history, with the same tensor wherever `tree` repeats one."""
    tensors, spec = flatten(tree)
    memo = {} if memo is None else memo
    with CopyingTensors():
        return _unflatten(_with_copied_objects(spec, memo), (copy.deepcopy(tensor, memo) for tensor in tensors))


def _with_copied_objects(spec: Spec, memo: dict[int, Any]) -> Spec:
    kind, detail, children = spec
    if kind == "object":
        try:
            return kind, _Carried(copy.deepcopy(detail.value, memo), detail.key), ()
        except TypeError:  # a lock or an open file: recording has to use the object itself
            return spec
    return kind, detail, tuple(_with_copied_objects(child, memo) for child in children)


class CopyingTensors(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` pass tensors that are not leaves, and copies a view without the rest of its storage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
