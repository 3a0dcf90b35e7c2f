"""Routes, while the model's own code runs and shows their ends one by one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analognn._torch_private import transform_depth
from analognn.graph.edit.edit_list import Attached
from analognn.graph.edit.kinds import Route
from analognn.graph.edit.sites import Edge
from analognn.graph.errors import GraphError
from analognn.graph.lower.context import ProgramContext
from analognn.graph.model.rng_state import generators_restored
from analognn.graph.runtime.routes import Carrier, several_sources, tap
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Tap


class _Link(NamedTuple):
    carrier: Carrier
    source: Tensor
    target: Tensor


class EagerRoutes:
    """A route is a tap on its source that also leads to its targets.

    Autograd has no edge to a tensor that is computed later. For such a *late* target, the backward pass begins by
    working out the source's gradient ahead of its turn, so the part between the results and the source runs twice.
    """

    def __init__(self, context: ProgramContext) -> None:
        self._context = context
        self._targets: dict[Route, list[tuple[Carrier, Tensor]]] = defaultdict(list)
        self._sources: dict[Route, tuple[str, Tensor]] = {}
        self._late: list[_Link] = []
        self.anchors: list[Tensor] = []  # leaves that make a source have a gradient

    def copy(self) -> EagerRoutes:
        other = EagerRoutes(self._context)
        other._targets.update({route: list(targets) for route, targets in self._targets.items()})
        return other

    def add_targets(self, edge: Edge, attached: Attached, x: Tensor) -> None:
        for route in attached.adding:
            modules = attached.route_modules(route, edge, x.device)
            if not (torch.is_grad_enabled() and x.requires_grad):
                continue
            carrier = Carrier(edge.name, edge.name, self._context.chain(modules, False) if modules else None)
            target = Tap.apply(lambda grad: [grad], x)  # its place in the graph, whatever is written to `x` later
            if route in self._sources:
                site, source = self._sources[route]
                self._late.append(_Link(_named(carrier, site), source, target))
            else:
                self._targets[route].append((carrier, target))

    def tap(self, run: RunState, edge: Edge, attached: Attached, x: Tensor) -> Tensor:
        pairs = [pair for route in attached.reading for pair in self._targets.pop(route, ())]
        y = tap([_named(carrier, edge.name) for carrier, _ in pairs], run, x, *(target for _, target in pairs))
        if torch.is_grad_enabled() and not y.requires_grad and not transform_depth():
            self.anchors.append(torch.zeros((), requires_grad=True))
            y = Tap.apply(lambda grad: [None, None], y, self.anchors[-1])
        for route in attached.reading:
            if route in self._sources:
                raise several_sources(route.text, [self._sources[route][0], edge.name])
            self._sources[route] = edge.name, y
        return y

    def finish(self, run: RunState, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results of the call, with the late targets behind them."""
        links, self._late = self._late, []
        self._targets.clear()
        self._sources.clear()
        tracked = list({id(y): y for y in results if y.requires_grad}.values())
        if not links or not tracked:
            return results
        new = _Late.apply(
            partial(_carried, run, links, tracked), len(tracked), *tracked, *(link.target for link in links)
        )
        by_identity = {id(y): z for y, z in zip(tracked, new, strict=True)}
        return [by_identity.get(id(y), y) for y in results]


def _named(carrier: Carrier, source: str) -> Carrier:
    return replace(carrier, name=f"route({source} -> {carrier.site})")


def _carried(run: RunState, links: list[_Link], results: list[Tensor], grads: Sequence[Tensor | None]) -> list[Any]:
    """The gradient that each link brings to its target. Each pass settles at least one more."""
    carried: list[Tensor | None] = [None] * len(links)
    found: Sequence[Tensor | None] = carried
    ends, sources = [*results, *(link.target for link in links)], [link.source for link in links]
    for _ in {id(source) for source in sources} if any(grad is not None for grad in grads) else ():
        ys, seeds = zip(
            *((y, grad) for y, grad in zip(ends, (*grads, *carried), strict=True) if grad is not None), strict=True
        )
        with generators_restored():
            found = torch.autograd.grad(ys, sources, seeds, retain_graph=True, allow_unused=True)
        carried = [
            None if grad is None else link.carrier.carry(run, grad, link.target.shape)
            for link, grad in zip(links, found, strict=True)
        ]
    for link, grad in zip(links, found, strict=True):
        _expect(link, grad)
    return carried


def _expect(link: _Link, expected: Tensor | None) -> None:
    name = link.carrier.name

    def check(grad: Tensor | None) -> None:
        handle.remove()
        if grad is not None and not torch.allclose(
            grad, torch.zeros_like(grad) if expected is None else expected, equal_nan=True
        ):
            raise GraphError(
                f'The target of "{name}" is computed after its source, so its gradient had to be worked out ahead, and '
                "has turned out otherwise. Compute the loss from the model's results alone, and keep state out of the "
                "gradient's modules; or route to a tensor that comes before the source."
            )

    handle = link.source.register_hook(check)


class _Late(torch.autograd.Function):
    """Takes `count` results and then the late targets, and returns the results."""

    @staticmethod
    def forward(ctx: Any, carried: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.carried = carried
        return tuple(y.detach() for y in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *grads, *ctx.carried(grads)
