"""Letting other tensors stand in for a model's parameters, for the length of one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.model.overlay import overlaid, read


@dataclass(eq=False, repr=False)
class HeldTensor:
    """A tensor that modules hold, known by its owners and its name there. It is looked up at each use."""

    # "parameter"; "buffer", as which a plain tensor attribute counts too; or "computed", for the attribute in which
    # pruning or a norm's hook puts the weight that it computes.
    kind: str
    names: list[str] = field(default_factory=list)  # several if it is tied
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    stores: list[dict[str, Any]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    def real(self) -> Tensor:
        return self.stores[0][self.owners[0][1]]

    def get(self) -> Tensor:
        """The tensor, or what stands in for it."""
        owner, attribute = self.owners[0]
        return read(owner, attribute, self.stores[0][attribute])


def keeps_weights(cls: type) -> bool:
    """Whether a module would store a stand-in that it was shown. Its weights are replaced in its operations."""
    return issubclass(cls, nn.RNNBase)


def substituted(held: Sequence[HeldTensor], values: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Within it, each held tensor reads as the given value. The modules go on holding their own."""
    changed = [(one, value) for one, value in zip(held, values, strict=True) if one.get() is not value]
    if not changed:
        return nullcontext()
    readers = ((*owner, partial(_instead, one.real(), value)) for one, value in changed for owner in one.owners)
    return overlaid(readers, keeps_weights)


def _instead(real: Tensor, stand_in: Tensor, found: Any) -> Any:
    return stand_in if found is real else found  # the model may have put another there since


@contextmanager
def shown_to_script(held: Sequence[HeldTensor]) -> Iterator[None]:
    """TorchScript reads its weights without Python, so its stand-ins have to be written into it."""
    places = [
        (store, attribute, one.real(), one.get())
        for one in held
        for store, (owner, attribute) in zip(one.stores, one.owners, strict=True)
        if isinstance(owner, torch.jit.ScriptModule)
    ]
    try:
        for store, attribute, _, stand_in in places:
            store[attribute] = stand_in
        yield
    finally:
        for store, attribute, real, _ in places:
            store[attribute] = real
