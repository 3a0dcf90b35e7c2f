"""Putting other tensors in the places of a model's parameters, for the length of one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import parameter_store

_originals: dict[tuple[int, str], Tensor] = {}


@dataclass(eq=False, repr=False)
class HeldTensor:
    """A tensor that modules hold. It is looked up at each use, so it may be moved, loaded or swapped."""

    kind: str  # "parameter" or "buffer"; a plain tensor attribute counts as a buffer
    names: list[str] = field(default_factory=list)  # several if it is tied
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    stores: list[dict[str, Any]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    def get(self) -> Tensor:
        return self.stores[0][self.owners[0][1]]


def real_parameter(owner: nn.Module, attribute: str) -> Tensor:
    """The parameter itself, also while a noisy value stands in for it."""
    original = _originals.get((id(owner), attribute))
    return parameter_store(owner)[attribute] if original is None else original


class substituted:
    """Within it, each held tensor reads as the given value.

    `torch.func.functional_call` does the same, but finds each owner by name on every call.
    """

    def __init__(self, held: Sequence[HeldTensor], values: Iterable[Tensor]) -> None:
        self._swaps = [
            (store, attribute, store[attribute], value, (id(owner), attribute))
            for one, value in zip(held, values, strict=True)
            for store, (owner, attribute) in zip(one.stores, one.owners, strict=True)
            if store[attribute] is not value
        ]
        self._outermost: list[tuple[int, str]] = []

    def __enter__(self) -> None:
        for store, attribute, old, new, key in self._swaps:
            store[attribute] = new
            if key not in _originals:
                _originals[key] = old
                self._outermost.append(key)

    def __exit__(self, *exception: object) -> None:
        for store, attribute, old, _, _ in reversed(self._swaps):
            store[attribute] = old
        while self._outermost:
            del _originals[self._outermost.pop()]
