"""A child of the source, or a method such as `generate`, called through the network. It has the edits, or raises."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.edit.kinds import Route, Splice
from analognn.graph.engines.own_code import TOP, OwnCode, WholeEditor
from analognn.graph.engines.planner import Planner
from analognn.graph.errors import GraphError
from analognn.graph.model.pytree import TENSOR, flatten
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.recording.provenance import DATA
from analognn.graph.runtime.run_state import RunState, draw_key

_DIGITAL = "Call net(...) yourself, or go through net.source for the digital model."


def with_edits(planner: Planner, function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def edited(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        own_code = planner.own_code()
        planner.follow_training_flags()
        with _Method(own_code, name).editing():
            return function(*args, **kwargs)

    def steps(generator: Iterator[Any]) -> Iterator[Any]:
        while (item := planner.exclusively(edited, next, (generator, steps), {})) is not steps:
            yield item

    def call(*args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(inspect.unwrap(function)):
            raise GraphError(f"{name}() does its work after it returns, where the edits do not reach. {_DIGITAL}")
        result = planner.exclusively(edited, _call, (function, name, *args), kwargs)
        return steps(result) if inspect.isgenerator(result) else result

    return call if isinstance(function, nn.Module) else functools.wraps(function)(call)


def _call(function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A module's `forward` is looked up again, since only now does that lead to the editor."""
    owner = getattr(function, "__self__", None)
    return (owner.forward if name == "forward" and isinstance(owner, nn.Module) else function)(*args, **kwargs)


class _Method(WholeEditor):
    """Each call that the method makes of the whole model is one call of the network, with a key of its own."""

    def __init__(self, own_code: OwnCode, name: str) -> None:
        super().__init__(own_code, RunState(None, TENSOR), None)
        self._name, self._has_begun = name, False
        self._spliced = {
            held: edit
            for edit in self.context.edit_list.of(Splice)
            for held in self.context.spliced
            if held.name in edit.edges.parameters and not edit.edges.backward
        }
        self._applied: list[HeldTensor] = []

    def _begin(self) -> None:
        """At the first call of a module or a chip. A method that computes nothing draws no key and is not refused."""
        for edit in self.context.edit_list.edits if not self._has_begun else ():
            needs_the_whole = any(site.selection.calls or site.kind == "between" for site in edit.sites())
            if torch.is_grad_enabled() if isinstance(edit, Route) else needs_the_whole:
                raise GraphError(f"{self._name}() is not recorded, so it cannot honour {edit.text}. {_DIGITAL}")
        self.run.kept.clear()
        with self.pause():
            self.run, self._has_begun = RunState(draw_key(self.own_code.is_noisy()), TENSOR), True

    def before_an_edit(self) -> None:
        if not self._has_begun:
            self._begin()
        super().before_an_edit()

    def on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.paused or self.frame is not TOP:
            return super().on_call(module, proceed, args, kwargs)
        if not self._has_begun or module is self.index.model:
            self._begin()
        for tensor in flatten((args, kwargs))[0]:
            if self.origin(tensor).kind != "weight":
                self.origins[tensor] = DATA
        # Weights have stand-ins only round calls, so that a method which saves or initialises them finds the real ones.
        inside = set(module.modules())
        self._applied = [held for held in self.context.spliced if any(owner in inside for owner, _ in held.owners)]
        try:
            with self.splicing(self._applied):
                return super().on_call(module, proceed, args, kwargs)
        finally:
            self._applied = []

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._spliced) and func is not Tensor.copy_:
            origins = [self.origin(tensor) for tensor in flatten((args, kwargs))[0]]
            meets_data = any(origin.kind == "data" for origin in origins)
            for held in (held for origin in origins for held in origin.parameters) if meets_data else ():
                if held in self._spliced and held not in self._applied:
                    raise GraphError(
                        f'{self._name}() uses "{held.name}" outside any call of its module, where '
                        f"{self._spliced[held].text} does not reach. Move that work into a module's forward."
                    )
        return super().operation(func, args, kwargs)
