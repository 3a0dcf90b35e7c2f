"""A plan's steps, for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from analognn._display import shortened
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.engines.plan import Plan
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.on_chip import joined
from analognn.graph.lower.program import Step
from analognn.graph.model.reads import Obstacle
from analognn.graph.runtime.splices import SplicedChain
from analognn.graph.views.networkx_graphs import describe
from analognn.kernels import Chain, Elementwise


class Schedule(tuple[str, ...]):
    """The steps from `net.schedule`, one line of text each. In them, `%n` is a slot that holds one tensor."""

    title: str

    def __repr__(self) -> str:
        return "\n  ".join([self.title, *(line.replace("\n", "\n      ") for line in self)])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(shortened(repr(self)))


def schedule_of(plan: Plan, engine: str, obstacle: Obstacle | None) -> Schedule:
    first, last = plan.program.steps[0], plan.program.steps[-1]
    if engine == "static" and plan.why_stepwise is None:
        title = "static schedule"
        body = [_line(plan, i.steps, i.inputs, i.outputs, i.effects) for i in plan.static.instructions]
    else:
        title = "stepwise schedule" + (f", because {plan.why_stepwise}" if engine == "static" else "")
        body = [_line(plan, [s], s.inputs, s.outputs, s.effects) for s in plan.program.steps[1:-1]]
        body += [f"backward: {back.kind} {back.name}" for back in plan.backward]
    schedule = Schedule([f"{_slots(first.outputs)} = input", *body, f"return {_slots(last.inputs)}"])
    schedule.title = title if obstacle is None else f"the model's own code, because {obstacle}. It was recorded as"
    return schedule


def _slots(slots: Sequence[int]) -> str:
    return ", ".join(f"%{slot}" for slot in slots)


def _line(plan: Plan, steps: list[Step], inputs: list[int], outputs: list[int], effects: SplicedChain | None) -> str:
    step, chain = steps[0], None if effects is None else effects.chain
    if step.held is not None:
        return f"{_slots(outputs)} = {step.name}"
    sites = dict.fromkeys(one.edge.name for one in steps if one.edge is not None)
    name = (
        step.name if chain is None else " + ".join(f"grad({site})" if step.kind == "grad" else site for site in sites)
    )
    line = f"{_slots(outputs) or '_'} = {name} [{_slots(inputs)}]"
    if chain is not None:
        return f"{line}  {chain.describe()}"
    if (node := step.node) is None:
        return line
    notes = [f"opaque: {node.reason}"] if node.reason else []
    notes += [f"backward: {describe(node.runner.rule)}"] if node.runner else []
    line = "  ".join([line, *([type(node.module).__name__] if node.module is not None else []), *notes])
    for layer in node.layers:
        line += f"\n{layer.name} on {type(layer.hardware).__name__}"
        line += "".join(f"\n  {part}: {chain.describe()}" for part, chain in _chip_chains(plan.program.context, layer))
    return line


def _chip_chains(context: ProgramContext, layer: MappedLayer) -> Iterator[tuple[str, Chain]]:
    """The layer's own chains, and then those that `on_chip` splices make, with their neighbours."""
    yield from _chains(layer.module, "")
    points = layer.points()
    for edge in layer.edges() if context.edits_chips else ():
        point, attached = points[edge.point], context.edit_list.at(edge, None)
        if attached.forward:
            after = None if attached.backward or attached.detached else point.after
            yield edge.name, joined(context, attached.forward, point.before, after, point.scaled).chain
        if attached.backward:
            yield f"grad({edge.name})", context.chain(attached.backward, True).chain


def _chains(module: nn.Module, name: str) -> Iterator[tuple[str, Chain]]:
    if isinstance(module, Chain | Elementwise):
        yield name, module if isinstance(module, Chain) else Chain(module)
    else:
        for part, child in module.named_children():
            yield from _chains(child, f"{name}.{part}".lstrip("."))
