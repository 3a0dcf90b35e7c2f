"""Carrying a gradient along a route, under autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from analognn.graph.errors import GraphError
from analognn.graph.runtime.loss_scale import on_true_gradient
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import SplicedChain, Tap


@dataclass(eq=False, repr=False)
class Carrier:
    """The way from a route's source to one of its targets, which is at the site called `site`."""

    name: str
    site: str
    effects: SplicedChain | None

    def carry(self, run: RunState, grad: Tensor, shape: torch.Size) -> Tensor:
        result = grad if self.effects is None else on_true_gradient(partial(self.effects, run), grad)
        if result.shape != shape:
            raise self.mismatch(result.shape, shape)
        return result

    def mismatch(self, given: torch.Size, wanted: torch.Size) -> GraphError:
        return GraphError(
            f'"{self.name}" brings a gradient of shape {tuple(given)} to {self.site}, which has shape '
            f"{tuple(wanted)}. Give route() a module that maps one to the other."
        )


def tap(carriers: Sequence[Carrier], run: RunState, source: Tensor, *targets: Tensor) -> Tensor:
    """The identity on `source`, whose gradient also goes to each target."""
    if not torch.is_grad_enabled():
        return source
    shapes = [target.shape if target.requires_grad else None for target in targets]

    def backward(grad: Tensor) -> list[Tensor | None]:
        pairs = zip(carriers, shapes, strict=True)
        return [grad, *(None if shape is None else carrier.carry(run, grad, shape) for carrier, shape in pairs)]

    return Tap.apply(backward, source, *targets)


def several_sources(route: str, sites: Sequence[str]) -> GraphError:
    return GraphError(
        f"{route}: the source must be one tensor, but it is {len(sites)}, among them {sites[0]} and {sites[1]}. "
        'Name one call, as in "relu#2".'
    )
