"""A method of the source, such as `generate`, called on the network. It runs with the edits, or raises."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.kinds import Route, Splice
from analognn.graph.edit.sites import Point
from analognn.graph.engines.planner import Planner
from analognn.graph.errors import GraphError, Outdated
from analognn.graph.lower.eager import Context, Live
from analognn.graph.model.index import Index
from analognn.graph.model.intercept import intercepted
from analognn.graph.model.pytree import TENSOR, flatten
from analognn.graph.model.weight_swap import Held, substituted
from analognn.graph.recording.provenance import DATA
from analognn.graph.recording.trace import Place, is_sealed
from analognn.graph.runtime.run_state import Run, draw_key
from analognn.kernels import draws_noise


def on_hardware(planner: Planner, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        _check(planner, method)
        with planner.lock:
            planner.follow_training_flags()
            index = Index(planner.source, planner.editing.replacements())
            sealed = [m for new in index.replacements.values() for m in new.modules() if is_sealed(m)]
            watched = list(dict.fromkeys([*index.modules.values(), *sealed]))
            live = _Method(planner, index, method.__name__)
            live.note_buffers(watched)
            live.note_parameters(live.parameters)
            with intercepted(watched, live.on_call), live:
                return method(*args, **kwargs)

    return call if planner.editing.edits else method


def _check(planner: Planner, method: Callable[..., Any]) -> None:
    digital = f"Call net(...) yourself, or net.source.{method.__name__}(...) for the digital model."
    if inspect.isgeneratorfunction(inspect.unwrap(method)) or inspect.iscoroutinefunction(inspect.unwrap(method)):
        raise GraphError(f"{method.__name__}() does its work after it returns, where the edits do not reach. {digital}")
    for edit in planner.editing.edits:
        sites = getattr(edit, "edges", edit)
        by_call = getattr(getattr(sites, "selection", None), "calls", ())
        if isinstance(edit, Route) or by_call or getattr(sites, "kind", "") == "between":
            raise GraphError(f"{method.__name__}() is not recorded, so it cannot honour {edit.text}. {digital}")


class _Method(Live):
    """Each call that the method makes of the whole model is one call of the network, with a key of its own."""

    def __init__(self, planner: Planner, index: Index, name: str) -> None:
        editing = planner.editing
        context = Context(index, editing, bool(editing.of(Conversion)), {layer.name for layer in editing.layers()})
        self._noisy = any(draws_noise(added.module) for _, _, added in editing.added())
        self._top, self._name, self._planner = Place("", 0, None), name, planner
        super().__init__(context, Run(draw_key(self._noisy), TENSOR), self._top, {})
        self.parameters = [held for held in index.held if held.kind == "parameter"]
        self._spliced = {
            held: edit
            for edit in editing.of(Splice)
            for held in self.parameters
            if held.name in edit.edges.parameters and not edit.edges.backward
        }
        self._applied: list[Held] = []
        self._calling: nn.Module | None = None

    def check_growth(self) -> None:
        try:
            super().check_growth()
        except Outdated:  # there is no plan here that could be out of date
            self._planner.follow_training_flags()
            self._size = self.context.editing.size()

    def on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.paused or self.place is not self._top:
            return super().on_call(module, proceed, args, kwargs)
        if module is self.index.model:
            self.run = Run(draw_key(self._noisy), TENSOR)
        for tensor in flatten((args, kwargs))[0]:
            if self.origin(tensor).kind != "weight":
                self.origins[tensor] = DATA
        # Weights are swapped only round calls, so that a method which saves or initialises them finds the real ones.
        held = [one for one in self.index.held_under(module, "parameter") if self.context.editing.near(one.name)]
        with self.pause():
            values = [self._parameter(one) for one in held]
        try:
            self._calling, self._applied, self.place = module, held, None  # type: ignore[assignment]
            with substituted(held, values):
                self.note_parameters(held)
                return super().on_call(module, proceed, args, kwargs)
        finally:
            self._calling, self._applied, self.place = None, [], self._top
            self.note_parameters(held)

    def _parameter(self, held: Held) -> Tensor:
        use = self.run.uses[held] = self.run.uses.get(held, 0) + 1
        return self.at(Point("param", Place(held.name, use, None)), held.get())

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._spliced and self.index.model is not self._calling and func is not Tensor.copy_:
            origins = [self.origin(tensor) for tensor in flatten((args, kwargs))[0]]
            for held in (held for origin in origins for held in origin.parameters) if DATA in origins else ():
                if held in self._spliced and held not in self._applied:
                    raise GraphError(
                        f'{self._name}() uses "{held.name}" outside any call of its module, where '
                        f"{self._spliced[held].text} does not reach. Move that work into a module's forward."
                    )
        return super().operation(func, args, kwargs)
