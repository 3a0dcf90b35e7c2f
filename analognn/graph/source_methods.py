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
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import TENSOR, flatten
from analognn.graph.model.sharding import through_root
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.recording.provenance import DATA
from analognn.graph.runtime.readings import Verified
from analognn.graph.runtime.run_state import RunState, draw_key

_DIGITAL = "Call net(...) yourself, or go through net.source for the digital model."


def with_edits(
    planner: Planner, function: Callable[..., Any], name: str, view: Callable[[Any], Any]
) -> Callable[..., Any]:
    """`view` is applied to the result, which may be a child."""

    def edited(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        own_code = planner.own_code()
        planner.follow_training_flags()
        editor, owner = _Method(own_code, name, planner), getattr(function, "__self__", None)
        with editor.editing():
            if name == "forward" and id(owner) in planner.index.paths:  # it was looked up before it led to the editor
                return editor.on_call(owner, function, args, kwargs)  # type: ignore[arg-type]
            result = function(*args, **kwargs)
        editor.refuse_stale_chips()
        return result

    def steps(generator: Iterator[Any]) -> Iterator[Any]:
        while (item := planner.exclusively(edited, next, (generator, steps), {})) is not steps:
            yield item

    def call(*args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(inspect.unwrap(function)):
            raise GraphError(f"{name}() does its work after it returns, where the edits do not reach. {_DIGITAL}")
        if _is_called_by(planner.index):
            return function(*args, **kwargs)
        result = planner.exclusively(edited, function, args, kwargs)
        return steps(result) if inspect.isgenerator(result) else view(result)

    return call if isinstance(function, nn.Module) else functools.wraps(function)(call)


def _is_called_by(index: ModelIndex) -> bool:
    """Whether the model itself is calling, having been given a view. It then runs as it does: digitally, or edited."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("forward", "_call_impl") and id(frame.f_locals.get("self")) in index.paths:
            return True
        frame = frame.f_back
    return False


class _Method(WholeEditor):
    """Each call that the method makes of the whole model is one call of the network, with a key of its own."""

    def __init__(self, own_code: OwnCode, name: str, planner: Planner) -> None:
        super().__init__(own_code, RunState(None, TENSOR), None)
        self._name, self._has_begun, self._planner = name, False, planner
        self._spliced = {
            held: edit
            for edit in self.context.edit_list.of(Splice)
            for held in self.context.spliced
            if held.name in edit.edges.parameters and not edit.edges.backward
        }
        self._applied: list[HeldTensor] = []
        # Any other method may be a training loop, which could write to the weights through NumPy. Sharded weights are
        # filled again for each call, where the network does not see it.
        self._verified = Verified() if name == "generate" and planner.sharding is None else None

    def refuse_stale_chips(self) -> None:
        if self._verified is not None and self._verified.missed_a_write():
            raise GraphError(
                f"A weight changed during {self._name}() in a way that the network cannot see, such as through a NumPy "
                "array, or through .data in a splice or another thread. Its chip kept the old values, so the result "
                "would be wrong. Write to the parameter itself, as in weight.copy_(new) under torch.no_grad()."
            )

    def _begin(self) -> None:
        """At the first call of a module or a chip. A method that computes nothing draws no key and is not refused."""
        for edit in self.context.edit_list.edits if not self._has_begun else ():
            needs_the_whole = any(site.selection.calls or site.kind == "between" for site in edit.sites())
            if torch.is_grad_enabled() if isinstance(edit, Route) else needs_the_whole:
                raise GraphError(f"{self._name}() is not recorded, so it cannot honour {edit.text}. {_DIGITAL}")
        self.run.kept.clear()
        with self.pause():
            self.run, self._has_begun = RunState(draw_key(self.own_code.is_noisy()), TENSOR), True
            self.run.verified = self._verified

    def before_an_edit(self) -> None:
        if not self._has_begun:
            self._begin()
        super().before_an_edit()

    def on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.paused or self.frame is not TOP:
            return super().on_call(module, proceed, args, kwargs)
        if (sharding := self._planner.sharding) is None:
            return self._call(module, proceed, args, kwargs)

        def resumed(*args: Any, **kwargs: Any) -> Any:
            self.paused = False
            try:
                with self:
                    return self._call(module, proceed, args, kwargs)
            finally:
                self.paused = True

        with self.pause():
            call = functools.partial(through_root, self._planner.network(), resumed, args, kwargs)
            return sharding.run(call, self.context.edit_list)

    def _call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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
            for held in (
                (held for origin in origins if not origin.is_looked_up for held in origin.parameters)
                if meets_data
                else ()
            ):
                if held in self._spliced and held not in self._applied:
                    raise GraphError(
                        f'{self._name}() uses "{held.name}" outside any call of its module, where '
                        f"{self._spliced[held].text} does not reach. Move that work into a module's forward."
                    )
        return super().operation(func, args, kwargs)
