"""Names for the tensors that go into a network and come out of it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph import GraphError


def outputs_by_name(result: Any) -> dict[str, Tensor]:
    """ "output" for one tensor, "output[0]" in a tuple, and the key or field where there is one."""
    return dict(_named(result, "" if _fields(result) is not None else "output"))


def inputs_by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """As `forward` names its arguments."""
    signature = inspect.signature(model.forward)
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return dict(_named(named, ""))


def pick(tensors: Mapping[str, Tensor], name: str | int, what: str) -> Tensor:
    """By name, or by position among the tensors."""
    if isinstance(name, int) and 0 <= name < len(tensors):
        return list(tensors.values())[name]
    if name not in tensors:
        raise GraphError(f"This step has no {what} {name!r}. It has: {quoted(tensors) or 'none'}.")
    return tensors[name]  # type: ignore[index]


def _fields(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(tree, Mapping):
        return tree.items()
    if dataclasses.is_dataclass(tree):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return tree._asdict().items() if hasattr(tree, "_asdict") else None


def _named(tree: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield name, tree
    elif (fields := _fields(tree)) is not None:
        for key, value in fields:
            yield from _named(value, f"{name}.{key}" if name else str(key))
    elif isinstance(tree, list | tuple):
        for position, value in enumerate(tree):
            yield from _named(value, f"{name}[{position}]")
