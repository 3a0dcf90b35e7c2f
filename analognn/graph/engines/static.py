"""The static engine: a flat schedule on plain autograd, with neighbouring effects fused."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from analognn.graph.errors import name_node
from analognn.graph.lower.nodes import CallNode
from analognn.graph.lower.program import Program, RouteEdge, Step
from analognn.graph.runtime.routes import tap
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import SplicedChain, at_edge
from analognn.kernels.guards import Code

# How an instruction's function is called.
BARE, WITH_RUN, GENERAL = range(3)


@dataclass(eq=False, repr=False)
class Instruction:
    """One line of the static schedule: one step, or several effects that were fused."""

    steps: list[Step]
    function: Callable[..., Any]
    style: int
    inputs: list[int]
    outputs: list[int]
    effects: SplicedChain | None = None
    frees: list[int] = field(default_factory=list)  # the slots that it is the last to use


def why_not_static(program: Program) -> str | None:
    """A route is a tap on two tensors, so its target has to exist by the time that its source does."""
    position = {step: count for count, step in enumerate(program.steps)} if program.links else {}
    for link in program.links:
        if position[program.slots[link.target].step] > position[link.tap]:
            return f'the target of "{link.name}" is computed after its source'
    return None


class StaticEngine:
    """Runs a program as one generated Python function, and leaves the backward pass to torch's autograd.

    It first turns steps into instructions: neighbouring effects become one kernel, and a plain layer becomes a direct
    call. Each slot is a local variable, which is deleted after its last use.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._links: dict[Step, list[RouteEdge]] = defaultdict(list)
        for link in program.links:
            self._links[link.tap].append(link)
        self._readers = Counter(slot for step in program.steps for slot in step.inputs)
        self._readers.update(link.target for link in program.links)
        instructions: list[Instruction] = []
        makers: dict[int, Instruction] = {}
        for step in program.steps[1:-1]:
            previous = makers.get(step.inputs[0]) if step.inputs and self._readers[step.inputs[0]] == 1 else None
            if previous is None or not self._fuse(previous, step):
                instructions.append(previous := self._lower(step))
            makers.update(dict.fromkeys(step.outputs, previous))
        self.inputs, self.outputs = program.steps[0].outputs, program.steps[-1].inputs
        self.instructions = self._pruned(instructions)

    def _fuse(self, previous: Instruction, step: Step) -> bool:
        first, second = previous.effects, step.effects
        if first is None or second is None or previous.steps[0].kind != step.kind:
            return False
        if not (first.fusible and second.fusible):
            return False
        # The backward pass meets gradient effects in the opposite order.
        previous.effects = first + second if step.kind == "effect" else second + first
        previous.function = at_edge(step.kind, step.edge, previous.effects)
        previous.steps.append(step)
        previous.outputs = step.outputs
        return True

    def _lower(self, step: Step) -> Instruction:
        make = partial(Instruction, [step], inputs=step.arguments, outputs=step.outputs)
        if step.effects is not None:
            return make(at_edge(step.kind, step.edge, step.effects), WITH_RUN, effects=step.effects)
        if step.held is not None:
            return make(step.held.get, BARE)
        if step.kind == "tap":
            links = self._links[step]
            return make(partial(tap, links), WITH_RUN, inputs=[*step.inputs, *(link.target for link in links)])
        if isinstance(step.node, CallNode) and (direct := step.node.direct()) is not None:
            return make(direct, WITH_RUN)
        if step.node is not None and (shortcut := step.node.shortcut()) is not None:
            slots, count = self._program.slots, len(step.node.event.inputs)
            unedited = all(slots[slot].step.kind == "parameter" for slot in step.arguments[count:])
            if unedited and all(self._may_write(step.inputs[position]) for position in step.node.event.writes):
                return make(shortcut, BARE, inputs=step.inputs[:count])
        return make(step.run, GENERAL)

    def _may_write(self, slot: int) -> bool:
        node = self._program.slots[slot].step.node
        return self._readers[slot] == 1 and node is not None and node.is_fresh

    def _pruned(self, instructions: list[Instruction]) -> list[Instruction]:
        """Drop the loads that nothing reads, and note each slot's last use."""
        needed, kept = set(self.outputs), []
        for instruction in reversed(instructions):
            if instruction.steps[0].held is None or needed.intersection(instruction.outputs):
                instruction.frees = [s for s in {*instruction.inputs, *instruction.outputs} if s not in needed]
                needed.update(instruction.inputs)
                kept.append(instruction)
        return kept[::-1]

    @cached_property
    def run(self) -> Callable[[RunState, Sequence[Tensor]], list[Tensor]]:
        """The schedule as straight-line code, with a variable for each slot."""
        code = Code()
        lines = [f"[{_variables(self.inputs)}] = inputs", "at = 0", "try:", "    pass"]
        for at, instruction in enumerate(self.instructions):
            function, reads, writes = (
                code.name(instruction.function),
                _variables(instruction.inputs),
                instruction.outputs,
            )
            if instruction.style == GENERAL:
                call = f"{function}(run, [{reads}])"
                call = f"[{_variables(writes)}] = {call}" if writes else call
            else:
                call = f"v{writes[0]} = {function}({'run, ' if instruction.style == WITH_RUN else ''}{reads})"
            frees = "".join(f"; del v{slot}" for slot in instruction.frees)
            lines.append(f"    at = {at}; {call}{frees}  # {instruction.steps[0].name!r}")
        names = [instruction.steps[0].name for instruction in self.instructions]
        lines += [
            "except Exception as error:",
            f"    {code.name(name_node)}(error, {code.name(names)}[at])",
            "    raise",
        ]
        return code.function("run, inputs", [*lines, f"return [{_variables(self.outputs)}]"])


def _variables(slots: Sequence[int]) -> str:
    return ", ".join(f"v{slot}" for slot in slots)
