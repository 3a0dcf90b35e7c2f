"""The forward and backward DAGs of a plan, as read-only networkx graphs."""

from __future__ import annotations

from typing import Any

import networkx as nx
from torch import nn

from analognn.graph.engines.plan import Plan
from analognn.graph.lower.program import Program, Slot, Step
from analognn.graph.recording.trace import Operation

_IDENTITIES = ("grad", "stop", "tap", "probe")  # in the forward pass


def describe(module: object) -> str:
    """A module's class and settings on one line, or a function's name."""
    if not isinstance(module, nn.Module):
        return getattr(module, "__name__", None) or repr(module)
    inner = [describe(child) for child in module.children()] if isinstance(module, nn.Sequential) else []
    return f"{type(module).__name__}({', '.join(inner) or ' '.join(module.extra_repr().split())})"


def hardware_of(step: Step) -> dict[str, Any]:
    layers = step.node.layers if step.node is not None else []
    return {layer.name: getattr(layer.module, "hardware", layer.hardware) for layer in layers}


def _attributes(step: Step) -> dict[str, Any]:
    module = step.effects.modules[0] if step.effects is not None else step.node and step.node.module
    label = step.kind if module is None else describe(module)
    if step.node is not None and isinstance(step.node.event, Operation):
        label = step.node.event.label
    attributes: dict[str, Any] = {"kind": step.kind, "path": step.path, "label": label, "module": module}
    if step.node is not None:
        attributes |= {"hardware": hardware_of(step), "opaque": step.node.reason}
    if step.edge is not None:
        attributes["site"] = step.edge.name
    return attributes


def _inside(plan: Plan, step: Step, backward: bool) -> dict[str, Any]:
    """For each converted layer of the step and each of its points: the chip's own account, and what is spliced in."""
    inside: dict[str, Any] = {}
    for layer in step.node.layers if step.node is not None else ():
        for name, point in layer.points().items():
            attached = plan.program.edit_list.at(layer.edge(name, 0), None) if point.tensors else None
            spliced = [] if attached is None else attached.forward + (attached.backward[::-1] if backward else [])
            stop = ["detached"] if backward and attached is not None and attached.detached else []
            if backward and point.backward is not None:
                point = point._replace(before=None, after=None)
            elif not backward:
                point = point._replace(backward=None)
            inside.setdefault(layer.name, {})[name] = point, [*(module for _, module in spliced), *stop]
    return {"inside": inside} if inside else {}


def _tensor(slot: Slot) -> dict[str, Any]:
    return {"shape": None if slot.shape is None else tuple(slot.shape), "dtype": slot.dtype}


def producer(program: Program, slot: int) -> tuple[Slot, bool]:
    """The slot that has the same value and is a node's output, and whether a `detach` lies in between."""
    found, detached = program.slots[slot], False
    while found.step.kind in _IDENTITIES:
        detached |= found.step.kind == "stop"
        found = program.slots[found.step.inputs[0]]
    return found, detached


def _empty(plan: Plan) -> nx.MultiDiGraph[str]:
    """`graph.graph["modules"]` gives the class of the module at each path."""
    modules = plan.program.trace.index.modules
    return nx.MultiDiGraph(modules={path: type(module).__name__ for path, module in modules.items()})


def forward_graph(plan: Plan) -> nx.MultiDiGraph[str]:
    graph = _empty(plan)
    for step in plan.program.steps:
        if step.kind not in _IDENTITIES:
            graph.add_node(step.name, **_attributes(step), **_inside(plan, step, False))
            for position, slot in enumerate(step.inputs):
                source, detached = producer(plan.program, slot)
                ends = {"output": source.position, "input": position}
                graph.add_edge(source.step.name, step.name, **ends, **_tensor(source), detached=detached)
    return nx.freeze(graph)


def backward_graph(plan: Plan) -> nx.MultiDiGraph[str]:
    graph = _empty(plan)
    for back in plan.backward:
        attributes = _attributes(back.step) | {"kind": back.kind} | _inside(plan, back.step, True)
        if back.kind in ("sum", "route"):
            modules = back.link.effects.chain if back.link is not None and back.link.effects is not None else None
            label = back.kind if modules is None else ", ".join(map(describe, modules))
            path = back.step.path if back.link is None else plan.program.slots[back.link.target].step.path
            attributes = {"kind": back.kind, "path": path, "label": label, "module": modules}
        elif back.step.node is not None and (runner := back.step.node.runner) is not None:
            attributes |= {"rule": runner.rule, "label": describe(runner.rule)}
        graph.add_node(back.name, **attributes)
        for position, (source, slot) in enumerate(zip(back.sources, back.slots, strict=True)):
            if source is not None:
                ends = {"output": source[1], "input": position}
                graph.add_edge(source[0].name, back.name, **ends, **_tensor(plan.program.slots[slot]))
    return nx.freeze(graph)
