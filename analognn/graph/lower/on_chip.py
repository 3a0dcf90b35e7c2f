"""Running a converted layer, with the edits at its `on_chip` sites."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.chip import CLOSED, ChipSite, current_host
from analognn.graph.edit.edit_list import Action
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import Edge
from analognn.graph.lower.context import ProgramContext
from analognn.graph.product import Product
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Named, SplicedChain, Tap
from analognn.kernels import Elementwise, Noise
from analognn.kernels.runtime.chain_plan import plan_of


def run_on_chip(
    context: ProgramContext,
    layer: MappedLayer,
    product: Product,
    run: RunState,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    token = current_host.set(_Host(context, layer, run) if context.edits_chips or run.probe else context)
    try:
        return layer.run(run, x, weight, bias, product)
    finally:
        current_host.reset(token)


class _Host:
    def __init__(self, context: ProgramContext, layer: MappedLayer, run: RunState) -> None:
        self.context, self.layer, self.run, self.parameters = context, layer, run, context.parameters

    def site(self, point: str, tile: int) -> ChipSite:
        edge = self.layer.edge(point, tile)
        if not self.context.edit_list.at(edge, self.layer.device).actions(self.run.probe is not None):
            return CLOSED
        return _OpenSite(self.context, self.run, edge)


class ToTileUnits(Elementwise):
    """With its true derivative, so that a gradient at the site is in the tile's units too."""

    only_scales = True

    def formula(self, x: Tensor, noise: Noise, tile_unit: Tensor) -> Tensor:
        return x / tile_unit


class ToModelUnits(Elementwise):
    only_scales = True

    def formula(self, x: Tensor, noise: Noise, tile_unit: Tensor) -> Tensor:
        return x * tile_unit


_INTO, _OUT_OF = ToTileUnits(), ToModelUnits()


def joined(
    context: ProgramContext, spliced: Named, before: nn.Module | None, after: nn.Module | None, scaled: bool
) -> SplicedChain:
    """The forward splices at a point and the chip's effects next to them, as one chain."""
    sides = (before, _INTO if scaled else None), (_OUT_OF if scaled else None, after)
    return context.chain(spliced, True, *(tuple(one for one in side if one is not None) for side in sides))


class _OpenSite(ChipSite):
    is_open = True

    def __init__(self, context: ProgramContext, run: RunState, edge: Edge) -> None:
        self._context, self._run, self._edge = context, run, edge
        self.changes_values = bool(context.edit_list.at(edge, None).forward)

    def __call__(
        self, x: Tensor, scale: Tensor | None, before: nn.Module | None, after: nn.Module | None, /, **operands: Any
    ) -> Tensor:
        # A layer may run several times in one call, and a tile may be read several times. Each has its own noise.
        run, name = self._run, (self._edge.name,)
        run.uses[name] = run.uses.get(name, 0) + 1
        edge = replace(self._edge, frame=replace(self._edge.frame, number=run.uses[name]))
        actions = self._context.edit_list.at(edge, x.device).actions(run.probe is not None)
        if self.changes_values:
            spliced, actions = actions[0].modules, actions[1:]
            own = plan_of(self._context.chain(spliced, True).chain).names
            # In one chain, a splice would be given the chip's operand in place of its own of the same name.
            apart = bool(operands) and (own is None or not own.isdisjoint(operands))
            if apart and before is not None:
                x, before = before(x, **operands), None
            joining, after = (None, after) if apart or actions else (after, None)
            given = {} if before is None and joining is None else operands
            unit = {} if scale is None else {"tile_unit": scale}
            x = joined(self._context, spliced, before, joining, scale is not None)(run, x, **given, **unit)
        elif before is not None:
            x = before(x, **operands)
        x = self._unchanged(x, scale, actions, edge) if actions else x
        return x if after is None else after(x, **operands)

    def _unchanged(self, x: Tensor, scale: Tensor | None, actions: Sequence[Action], edge: Edge) -> Tensor:
        """What only looks at a value or a gradient must leave every bit of it, or a converter could round otherwise."""
        if scale is None:
            return self._context.apply(actions, edge, self._run, x)
        only_looks = [action.kind for action in actions] == ["probe"]
        source = Tap.apply(lambda grad: [None], x) if only_looks else x
        scaled = source.to(wide := torch.promote_types(x.dtype, torch.float32)) / scale
        if (result := self._context.apply(actions, edge, self._run, scaled)) is scaled:
            return x
        return Tap.apply(lambda grad: [grad if only_looks else None, grad.to(wide) * scale], x, result)
