"""A method of the source, such as `generate`, called on the network. It runs with the edits, or raises."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from analognn.graph.edit.kinds import Route, Splice
from analognn.graph.edit.sites import Edge
from analognn.graph.engines.planner import Planner
from analognn.graph.errors import GraphError, Outdated
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.eager import EagerEditor
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.intercept import intercepted
from analognn.graph.model.pytree import TENSOR, flatten
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.recording.provenance import DATA
from analognn.graph.recording.trace import Frame, is_sealed
from analognn.graph.runtime.run_state import RunState, draw_key
from analognn.kernels import draws_noise


def on_hardware(planner: Planner, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        _check(planner, method)
        with planner.lock:
            planner.follow_training_flags()
            index = ModelIndex(planner.source, planner.edit_list.replacements())
            sealed = [m for new in index.replacements.values() for m in new.modules() if is_sealed(m)]
            watched = list(dict.fromkeys([*index.modules.values(), *sealed]))
            editor = _Method(planner, index, method.__name__)
            editor.note_buffers(watched)
            editor.note_parameters(editor.parameters)
            with intercepted(watched, editor.on_call), editor:
                return method(*args, **kwargs)

    return call if planner.edit_list.edits else method


def _check(planner: Planner, method: Callable[..., Any]) -> None:
    digital = f"Call net(...) yourself, or net.source.{method.__name__}(...) for the digital model."
    if inspect.isgeneratorfunction(inspect.unwrap(method)) or inspect.iscoroutinefunction(inspect.unwrap(method)):
        raise GraphError(f"{method.__name__}() does its work after it returns, where the edits do not reach. {digital}")
    for edit in planner.edit_list.edits:
        sites = getattr(edit, "edges", edit)
        by_call = getattr(getattr(sites, "selection", None), "calls", ())
        if isinstance(edit, Route) or by_call or getattr(sites, "kind", "") == "between":
            raise GraphError(f"{method.__name__}() is not recorded, so it cannot honour {edit.text}. {digital}")


class _Method(EagerEditor):
    """Each call that the method makes of the whole model is one call of the network, with a key of its own."""

    def __init__(self, planner: Planner, index: ModelIndex, name: str) -> None:
        edit_list = planner.edit_list
        context = ProgramContext(index, edit_list)
        self._noisy = any(draws_noise(added.module) for _, _, added in edit_list.added())
        self._top, self._name, self._planner = Frame("", 0, None), name, planner
        super().__init__(context, RunState(draw_key(self._noisy), TENSOR), self._top, {})
        self.parameters = [held for held in index.held if held.kind == "parameter"]
        self._spliced = {
            held: edit
            for edit in edit_list.of(Splice)
            for held in self.parameters
            if held.name in edit.edges.parameters and not edit.edges.backward
        }
        self._applied: list[HeldTensor] = []
        self._calling: nn.Module | None = None

    def check_growth(self) -> None:
        try:
            super().check_growth()
        except Outdated:  # there is no plan here that could be out of date
            self._planner.follow_training_flags()
            self._size = self.context.edit_list.size()

    def on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.paused or self.frame is not self._top:
            return super().on_call(module, proceed, args, kwargs)
        if module is self.index.model:
            self.run = RunState(draw_key(self._noisy), TENSOR)
        for tensor in flatten((args, kwargs))[0]:
            if self.origin(tensor).kind != "weight":
                self.origins[tensor] = DATA
        # Weights are swapped only round calls, so that a method which saves or initialises them finds the real ones.
        held = [one for one in self.index.held_under(module, "parameter") if self.context.edit_list.near(one.name)]
        with self.pause():
            values = [self._parameter(one) for one in held]
        try:
            self._calling, self._applied, self.frame = module, held, None  # type: ignore[assignment]
            with self.swapping(held, values):
                return super().on_call(module, proceed, args, kwargs)
        finally:
            self._calling, self._applied, self.frame = None, [], self._top

    def _parameter(self, held: HeldTensor) -> Tensor:
        use = self.run.uses[held] = self.run.uses.get(held, 0) + 1
        return self.at(Edge("param", Frame(held.name, use, None)), held.get())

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
