"""One program, with the engines that run it and the warnings that it calls for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from analognn.graph.edit.coverage import report_digital_uses
from analognn.graph.edit.kinds import Detach
from analognn.graph.engines.static import StaticEngine, why_not_static
from analognn.graph.engines.stepwise import StepwiseEngine
from analognn.graph.lower.backward import BackwardNode, build_backward, reached
from analognn.graph.lower.program import Program
from analognn.graph.model.reads import Obstacle
from analognn.graph.recording.trace import ModuleCall
from analognn.graph.runtime.run_state import RunState
from analognn.kernels import draws_noise

T = TypeVar("T")
Engine = Callable[[RunState, Sequence[Tensor]], Sequence[Tensor]]


class Plan:
    """A program, with whatever is derived from it: its backward graph, its two engines and its pictures.

    Each is made when it is first asked for, so a network that trains on the static engine never builds a backward
    graph. A plan is dropped when an edit is made or removed.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.size = program.edit_list.size()
        self.why_stepwise = why_not_static(program)
        nodes = [step.node for step in program.steps if step.node is not None]
        self.may_be_outdated = any(node.reason is not None or node.event.unsure for node in nodes)
        self.obstacle = _obstacle(program)
        self.added = [added.module for _, _, added in program.edit_list.added()]
        self._noisy = False
        self._views: dict[object, tuple[object, Any]] = {}
        report_digital_uses(program.edit_list, program.trace.index, program.trace.digital)

    @cached_property
    def backward(self) -> list[BackwardNode]:
        return build_backward(self.program)

    @cached_property
    def static(self) -> StaticEngine:
        return StaticEngine(self.program)

    @cached_property
    def stepwise(self) -> StepwiseEngine:
        return StepwiseEngine(self.program, self.backward)

    def engine(self, name: str) -> Engine:
        for error in self.program.out_of_reach.values():
            raise error
        return self.static.run if name == "static" and self.why_stepwise is None else self.stepwise

    def view(self, draw: Callable[[Plan], T]) -> T:
        """A graph of this plan, drawn again only when a setting that it shows has changed."""
        settings = [(repr(module), getattr(module, "hardware", None)) for module in self.added]
        if draw not in self._views or self._views[draw][0] != settings:
            self._views[draw] = settings, draw(self)
        return self._views[draw][1]

    def is_noisy(self) -> bool:
        # Asked again for as long as the answer is no, since a setting can turn noise on at any time.
        self._noisy = self._noisy or any(map(draws_noise, self.added))
        return self._noisy

    @cached_property
    def starved(self) -> frozenset[str]:
        """The trainable parameters that would get a gradient, but for a `detach`."""
        if not self.program.edit_list.of(Detach):
            return frozenset()
        lost = reached(self.program, through_stops=True) - reached(self.program)
        steps = (self.program.slots[slot].step for slot in lost)
        return frozenset(step.name for step in steps if step.kind == "parameter")


def _obstacle(program: Program) -> Obstacle | None:
    """What the recording has shown that keeps the user's calls from being replayed."""
    for frame, reason in program.opacity.reasons.items():
        return Obstacle(frame.path, reason)
    for event in program.trace.root.walk():
        if isinstance(event, ModuleCall) and event.doubt is not None:
            return Obstacle(event.path, event.doubt)
    # A replay writes to a copy. That is right only where a splice has put another tensor in the argument's place.
    written = {program.steps[0].outputs[position] for position in program.trace.root.writes}
    for step in program.steps:
        if step.kind != "effect" and written.intersection(step.inputs):
            return Obstacle("", "writes to one of its arguments")
        if step.node is not None and step.node.event.unsure:
            return Obstacle(step.path, "computes a tensor whose shape may depend on the data")
    return None
