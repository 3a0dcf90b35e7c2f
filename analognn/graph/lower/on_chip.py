"""Running a converted layer, with the edits at its `on_chip` sites."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from analognn._torch_private import is_plain_eager
from analognn.graph.chip import CLOSED, ChipSite, current_host
from analognn.graph.edit.edit_list import Action
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import Edge
from analognn.graph.errors import GraphError, display
from analognn.graph.lower.context import ProgramContext
from analognn.graph.model.rng_state import GeneratorStates, generators_restored
from analognn.graph.model.torch_modes import TorchModes
from analognn.graph.product import Product
from analognn.graph.runtime.full_precision import full_precision
from analognn.graph.runtime.run_state import RunState, draw_key
from analognn.graph.runtime.splices import Named, SplicedChain, Tap
from analognn.kernels import Elementwise, Noise, derive, fusible, stream_id
from analognn.kernels import context as kernels_context
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.reductions import same_bits
from analognn.kernels.rng.keys import scope_from, scope_position
from analognn.kernels.runtime.chain_plan import plan_of
from analognn.kernels.runtime.sparse import dense
from analognn.kernels.surrogate import straight_through_shared

T = TypeVar("T")
_VIEWS = {
    f"{name}Backward0" for name in ("T", "Permute", "Transpose", "View", "Slice", "Select", "Split", "SplitWithSizes")
}


def run_on_chip(
    context: ProgramContext,
    layer: MappedLayer,
    product: Product,
    run: RunState,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    x, weight = dense(x), dense(weight)  # a chip has a device for every weight, and drives every row
    if weight.is_complex() and hasattr(layer.module, "check_complex"):
        layer.module.check_complex()  # type: ignore[operator]
    if kernels_context.is_capturing() and (reason := getattr(layer.module, "capture_obstacle", None)):
        raise GraphError(
            f'"{display(layer.name)}" cannot be captured in a CUDA graph, whose replays run no Python: {reason}. '
            "Call the network without capturing it."
        )
    token = current_host.set(_Host(context, layer, run, weight))
    try:
        with full_precision(x):
            return layer.run(run, x, weight, bias, product)
    finally:
        current_host.reset(token)


class _Made(NamedTuple):
    """What `made_once` last made. It is replaced and never changed, so a shallow copy of `RunState.kept` is a copy."""

    memory: tuple[weakref.ref[UntypedStorage], ...]
    tensors: tuple[Tensor, ...] = ()
    values: Tensor | None = None  # of the weight, at that time
    gradient_to: Tensor | None = None  # the weight itself, if the tensors have a gradient
    conditions: tuple[object, ...] = ()


class _Host:
    """One use of a layer in a call of its network.

    A layer that runs many times, as a recurrent one does, is one array of devices, so its weights get the same noise
    each time. The numbers follow from that alone. What `made_once` keeps only saves time and memory.
    """

    def __init__(self, context: ProgramContext, layer: MappedLayer, run: RunState, weight: Tensor) -> None:
        self.context, self.layer, self.run, self.parameters = context, layer, run, context.parameters
        self._weight, self.wants_gradients, self.said = weight, run.wants_gradients, context.edit_list.said
        self.verified = run.verified

    @property
    def layers(self) -> Callable[[], list[tuple[nn.Module, Any]]]:
        return self.context.edit_list.chip_modules

    def shared_key(self, name: str) -> int:
        if self.run.key is None:  # the network had no noise until this layer was built, in this call
            self.run.key = draw_key(noisy=True)
        return derive(self.run.key or 0, stream_id(name))

    def site(self, point: str, tile: int) -> ChipSite:
        if not (self.context.edits_chips or self.run.probe):
            return CLOSED
        edge = self.layer.edge(point, tile)
        if not self.context.edit_list.at(edge, self.layer.device).actions(self.run.probe is not None):
            return CLOSED
        return _OpenSite(self, edge)

    def read(self, function: Callable[..., Tensor], *tensors: Tensor) -> list[Any]:
        return self.context.readings.ask(self.run.kept, function, *tensors)

    def drawn_once(self, name: str, make: Callable[[], T], keyed: bool = True) -> T:
        """Unless it is `keyed`, `make` may also draw from the global generators, as dropout does."""
        if (first := self.run.kept.get(key := (self.layer, "noise", name))) is None:
            self.run.kept[key] = scope_position(), None if keyed else GeneratorStates()
            return make()
        position, generators = first
        with scope_from(position), nullcontext() if generators is None else generators_restored():
            if generators is not None:
                generators.restore()
            return make()

    def made_once(self, name: str, make: Callable[[], tuple[Tensor, ...]], keyed: bool = True) -> tuple[Tensor, ...]:
        weight, kept, key = self._weight, self.run.kept, (self.layer, "made", name)
        old: _Made | None = kept.get(key)
        if old is not None and self._can_reuse(old):
            return old.tensors
        tensors = self.drawn_once(name, make, keyed)
        if not (is_plain_eager() and all(is_plain(one) and not one.is_meta for one in (weight, *tensors))):
            return tensors
        if any(one.untyped_storage() is weight.untyped_storage() for one in tensors):
            return tensors  # it is no copy, and would change with the weight
        if old is None:  # most layers run once, and must not pay for a copy of their weight to compare with
            kept[key] = _Made(_memory_of(tensors))
            return tensors
        tensors = tuple(map(_in_memory, tensors, old.memory)) + tensors[len(old.memory) :]
        gradient_to = weight if any(one.requires_grad for one in tensors) else None
        kept[key] = _Made(_memory_of(tensors), tensors, self._values, gradient_to, self._conditions())
        return tensors

    def _can_reuse(self, old: _Made) -> bool:
        if old.conditions != self._conditions() or not is_plain_eager():
            return False
        same_route = old.gradient_to is None or _share_gradient(old.gradient_to, self._weight)
        return same_route and old.values is self._values

    def _conditions(self) -> tuple[object, ...]:
        return self.layer.hardware, TorchModes.now(), self._weight.requires_grad

    @cached_property
    def _values(self) -> Tensor:
        """A copy of the weight, which is the same object for as long as the weight has the same values."""
        weight, key = self._weight.detach(), (self.layer, "weight")
        if key not in self.run.kept or not same_bits(self.run.kept[key], weight):
            self.run.kept[key] = weight.clone()
        return self.run.kept[key]


def _share_gradient(a: Tensor, b: Tensor) -> bool:
    """Whether they are one tensor, or the same view of one, as `weight.T` is each time that it is written."""
    if a is b or not (is_plain(b) and a.grad_fn and b.grad_fn):
        return a is b
    return a.is_set_to(b) and _behind_views(a) == _behind_views(b)


def _behind_views(tensor: Tensor) -> tuple[Any, int]:
    node, output = tensor.grad_fn, tensor.output_nr
    while node is not None and node.name() in _VIEWS:
        node, output = node.next_functions[0]
    return node, output


def _memory_of(tensors: Sequence[Tensor]) -> tuple[weakref.ref[UntypedStorage], ...]:
    return tuple(weakref.ref(one.untyped_storage()) for one in tensors)


def _in_memory(new: Tensor, memory: weakref.ref[UntypedStorage]) -> Tensor:
    """`new`, moved to earlier memory if that holds the same values, so that the backward pass keeps only one."""
    if (storage := memory()) is None or (storage.nbytes(), storage.device) != (
        new.untyped_storage().nbytes(),
        new.device,
    ):
        return new
    old = new.new_empty(0).set_(storage, new.storage_offset(), new.shape, new.stride())
    return straight_through_shared(old, new) if same_bits(old, new.detach()) else new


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

    def __init__(self, host: _Host, edge: Edge, once: bool = False) -> None:
        self._host, self._context, self._run, self._edge, self._once = host, host.context, host.run, edge, once
        attached = host.context.edit_list.at(edge, None)
        self.changes_values, self.stops = bool(attached.forward), attached.detached
        self._gradient_unit: Callable[[], Tensor] | None = None

    def once_per_call(self) -> ChipSite:
        return _OpenSite(self._host, self._edge, once=True)

    def with_gradient_unit(self, unit: Callable[[], Tensor]) -> ChipSite:
        site = copy.copy(self)
        site._gradient_unit = unit
        return site

    def __call__(
        self, x: Tensor, scale: Tensor | None, before: nn.Module | None, after: nn.Module | None, /, **operands: Any
    ) -> Tensor:
        # A layer may run several times in one call, and a tile may be read several times. Each has its own noise.
        run, name, edits = self._run, (self._edge.name,), self._context.edit_list
        run.uses[name] = run.uses.get(name, 0) + 1
        edge = replace(self._edge, frame=replace(self._edge.frame, number=run.uses[name]))
        actions = edits.at(edge, x.device).actions(run.probe is not None)[1 if self.changes_values else 0 :]
        spliced = edits.at(self._edge if self._once else edge, x.device).forward
        joining, after = (None, after) if actions else (after, None)
        change = partial(self._changed, x, scale, spliced, before, joining, operands)
        if self._once:
            (x,) = self._host.made_once(name[0], lambda: (change(),), all(fusible(one) for _, one in spliced))
        else:
            x = change()
        x = self._unchanged(x, scale, actions, edge) if actions else x
        return x if after is None else after(x, **operands)

    def _changed(
        self,
        x: Tensor,
        scale: Tensor | None,
        spliced: Named,
        before: nn.Module | None,
        after: nn.Module | None,
        operands: dict[str, Any],
    ) -> Tensor:
        """`x` after the forward splices and the chip's effects on either side of them."""
        own = plan_of(self._context.chain(spliced, True).chain).names if spliced else None
        # In one chain, a splice would be given the chip's operand in place of its own of the same name.
        if not spliced or (operands and (own is None or not own.isdisjoint(operands))):
            x = x if before is None else before(x, **operands)
            x = self._changed(x, scale, spliced, None, None, {}) if spliced else x
            return x if after is None else after(x, **operands)
        given = {} if before is None and after is None else operands
        unit = {} if scale is None else {"tile_unit": scale}
        return joined(self._context, spliced, before, after, scale is not None)(self._run, x, **given, **unit)

    def _unchanged(self, x: Tensor, scale: Tensor | None, actions: Sequence[Action], edge: Edge) -> Tensor:
        """What only looks at a value or a gradient must leave every bit of it, or a converter could round otherwise."""
        if scale is None:
            return self._context.apply(actions, edge, self._run, x)
        only_looks = [action.kind for action in actions] == ["probe"]
        source, unit = Tap.apply(lambda grad: [None], x) if only_looks else x, self._gradient_unit
        if unit is not None and not only_looks and x.requires_grad:
            source = Tap.apply(lambda grad: [grad * (unit() * scale)], x)
        scaled = source.to(wide := torch.promote_types(x.dtype, torch.float32)) / scale
        if (result := self._context.apply(actions, edge, self._run, scaled)) is scaled:
            return x

        def backward(grad: Tensor) -> list[Tensor | None]:
            return [grad if only_looks else None, grad.to(wide) * scale if unit is None else grad.to(wide) / unit()]

        return Tap.apply(backward, x, result)
