"""A plan's steps, for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

from torch import nn

from analognn.graph.engines.plan import Plan
from analognn.graph.lower.program import Step
from analognn.graph.runtime.splices import SplicedChain
from analognn.graph.views.networkx_graphs import describe
from analognn.kernels import Chain, Elementwise


class Schedule(Sequence[str]):
    """The compiled steps, one line each. `%n` is a slot."""

    def __init__(self, plan: Plan, engine: str) -> None:
        first, last = plan.program.steps[0], plan.program.steps[-1]
        if engine == "static" and plan.why_stepwise is None:
            self._title = "static schedule"
            body = [_line(i.steps, i.inputs, i.outputs, i.effects) for i in plan.static.instructions]
        else:
            self._title = "stepwise schedule" + (f", because {plan.why_stepwise}" if engine == "static" else "")
            body = [_line([s], s.inputs, s.outputs, s.effects) for s in plan.program.steps[1:-1]]
            body += [f"backward: {back.kind} {back.name}" for back in plan.backward]
        self._lines = [f"{_slots(first.outputs)} = input", *body, f"return {_slots(last.inputs)}"]

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._lines[index]

    def __len__(self) -> int:
        return len(self._lines)

    def __repr__(self) -> str:
        return "\n  ".join([self._title, *(line.replace("\n", "\n      ") for line in self._lines)])


def _slots(slots: Sequence[int]) -> str:
    return ", ".join(f"%{slot}" for slot in slots)


def _line(steps: list[Step], inputs: list[int], outputs: list[int], effects: SplicedChain | None) -> str:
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
        line += "".join(f"\n  {part}: {chain.describe()}" for part, chain in _chains(layer.module, ""))
    return line


def _chains(module: nn.Module, name: str) -> Iterator[tuple[str, Chain]]:
    if isinstance(module, Chain | Elementwise):
        yield name, module if isinstance(module, Chain) else Chain(module)
    else:
        for part, child in module.named_children():
            yield from _chains(child, f"{name}.{part}".lstrip("."))
