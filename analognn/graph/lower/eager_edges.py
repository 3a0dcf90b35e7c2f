"""What the edits do to the tensors that enter and leave a call, while the model's own code runs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import transform_depth, view_base
from analognn.graph.edit.edit_list import Action
from analognn.graph.edit.sites import Edge
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.eager_routes import EagerRoutes
from analognn.graph.model.pytree import is_signal
from analognn.graph.recording.op_mode import ProductFinder
from analognn.graph.recording.provenance import TensorMap
from analognn.graph.recording.trace import Frame
from analognn.graph.runtime.run_state import RunState


class EagerEdges:
    """Does at once what a program would have steps for, in the same order and with the same noise.

    With `routes`, it serves a whole call of the network, and follows where each tensor came from, for `between`.
    """

    def __init__(self, context: ProgramContext, finder: ProductFinder, routes: EagerRoutes | None) -> None:
        self.context, self.finder, self.routes = context, weakref.proxy(finder), routes
        self.producers: TensorMap[tuple[Frame, ...]] = TensorMap()
        self.follows_producers = routes is not None and context.edits_between

    def entering(self, run: RunState, frame: Frame, tensors: Sequence[Tensor]) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for slot, x in enumerate(_signals(tensors)):
            producers = self.producers.get(x)
            y = x if producers is None else self._through(run, Edge("between", frame, slot, producers), x)
            results[id(x)] = self._through(run, Edge("before", frame, slot), y)
        return [results.get(id(x), x) for x in tensors]

    def leaving(self, run: RunState, frame: Frame, tensors: Sequence[Tensor], is_leaf: bool) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for slot, y in enumerate(_signals(tensors)):
            if self.follows_producers:
                self.producers[y] = (*(() if is_leaf else self.producers.get(y) or ()), frame)
            results[id(y)] = self._through(run, Edge("after", frame, slot), y)
        return [results.get(id(y), y) for y in tensors]

    def _through(self, run: RunState, edge: Edge, x: Tensor) -> Tensor:
        """The model may go on to write to either tensor, which must not spoil what a splice has saved."""
        y = self.at(run, edge, x, protect=torch.is_grad_enabled())
        return x if y is x else self.like(x, y.clone() if torch.is_grad_enabled() else y)

    def like(self, original: Tensor, new: Tensor) -> Tensor:
        """`new`, known from now on to come from where `original` does."""
        self.finder.origins[new] = self.finder.origin(original)
        if (producers := self.producers.get(original)) is not None:
            self.producers[new] = producers
        return new

    def at(self, run: RunState, edge: Edge, x: Tensor, protect: bool = False) -> Tensor:
        attached = self.context.edit_list.at(edge, x.device)
        actions = attached.actions(run.probe is not None)
        if not (actions or attached.adding or attached.reading):
            return x
        self.finder.before_an_edit()
        x = self.context.apply(
            actions[: len(actions) - attached.detached], edge, run, x.clone() if protect and attached.forward else x
        )
        if self.routes is not None:
            self.routes.add_targets(edge, attached, x)
        x = self.context.apply([Action("stop", [])], edge, run, x) if attached.detached else x
        return self.routes.tap(run, edge, attached, x) if self.routes is not None and attached.reading else x


def _signals(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in tensors if is_signal(x.dtype)}.values())


def overwrite(target: Tensor, value: Tensor) -> Tensor:
    """`target.copy_(value)`, but what `target` was computed from gets no gradient from it, not even zeros."""
    is_tracked = torch.is_grad_enabled() and target.requires_grad and not transform_depth()
    return _Overwrite.apply(target, value) if is_tracked else target.copy_(value)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(target)
        ctx.is_view = view_base(target) is not None
        return target.copy_(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return torch.zeros_like(grad) if ctx.is_view and grad is not None else None, grad
