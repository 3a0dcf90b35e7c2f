"""The backward DAG of a program, as a list of nodes in an order in which they can run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import networkx as nx

from analognn.graph.errors import GraphError
from analognn.graph.lower.program import Program, RouteEdge, Step

Source = tuple["BackwardNode", int]  # a node, and which of its gradients


@dataclass(eq=False, repr=False)
class BackwardNode:
    """`kind` is one of output (where gradients enter), derivative, rule, effect, sum, stop, tap, route, and the
    ends, parameter and input.

    A step's node takes a gradient for each output of the step, and gives one for each of its inputs.
    """

    name: str
    kind: str
    step: Step  # for a sum, the step whose output fans out; for a route, the tap that it reads
    sources: list[Source | None] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # the forward slot that each source is a gradient of
    link: RouteEdge | None = None


_KINDS = {"module": "derivative", "operation": "derivative", "effect": "derivative", "probe": "derivative"}


def differentiated(program: Program, step: Step) -> list[tuple[int, int]]:
    """The positions and slots of the inputs that `step` sends a gradient to."""
    if step.kind == "stop":
        return []
    pairs = [(position, slot) for position, slot in enumerate(step.inputs) if program.slots[slot].differentiable]
    pairs = [pair for pair in pairs if not any(pair[0] in cut for cut in step.stops.values())]
    if step.kind != "module":
        return pairs
    # A module gets one tensor for each value, since attention tests `query is key`.
    return [(position, slot) for slot, position in reversed({slot: at for at, slot in reversed(pairs)}.items())]


def reached(program: Program, through_stops: bool = False) -> set[int]:
    """The slots that a gradient arrives at."""
    targets = defaultdict(list)
    for link in program.links:
        targets[link.tap].append(link.target)
    slots: set[int] = set()
    seen, pending = set(), [program.steps[-1]]
    while pending:
        step = pending.pop()
        onward = (
            step.inputs
            if through_stops and (step.kind == "stop" or step.stops)
            else [s for _, s in differentiated(program, step)]
        )
        for slot in (*onward, *targets[step]):
            if program.slots[slot].differentiable:
                slots.add(slot)
                if (producer := program.slots[slot].step) not in seen:
                    seen.add(producer)
                    pending.append(producer)
    return slots


def build_backward(program: Program) -> list[BackwardNode]:
    with_gradient = reached(program)
    nodes: dict[Step, BackwardNode] = {}
    arriving: dict[int, list[Source]] = defaultdict(list)
    for step in reversed(program.steps):
        if step.kind == "output" or with_gradient.intersection(step.outputs):
            has_rule = step.node is not None and step.node.runner is not None
            kind = "rule" if has_rule else "effect" if step.kind == "grad" else _KINDS.get(step.kind, step.kind)
            nodes[step] = back = BackwardNode(step.name, kind, step, slots=step.outputs)
            for position, slot in differentiated(program, step):
                arriving[slot].append((back, position))
    order = list(nodes.values())
    for link in program.links:
        if link.tap in nodes and link.target in with_gradient:
            order.append(
                route := BackwardNode(link.name, "route", link.tap, [(nodes[link.tap], 0)], link.tap.outputs, link)
            )
            arriving[link.target].append((route, 0))
    for step, back in nodes.items():
        for slot in step.outputs:
            sources = arriving[slot]
            if len(sources) > 1:
                order.append(
                    BackwardNode(f"sum({program.slots[slot].name})", "sum", step, [*sources], [slot] * len(sources))
                )
                sources = [(order[-1], 0)]
            back.sources.append(sources[0] if sources else None)
    return _sorted(program, order)


def _sorted(program: Program, nodes: list[BackwardNode]) -> list[BackwardNode]:
    graph: nx.DiGraph[BackwardNode] = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((source[0], back) for back in nodes for source in back.sources if source is not None)
    # As near to the reverse of the recorded order as the routes allow, which frees memory soonest.
    position = {step: -count for count, step in enumerate(program.steps)}
    try:
        return list(nx.lexicographical_topological_sort(graph, key=lambda back: position[back.step]))
    except nx.NetworkXUnfeasible:
        cycle = [edge[0].name for edge in nx.find_cycle(graph)]
        raise GraphError(
            f"The backward graph would have a cycle: {' -> '.join([*cycle, cycle[0]])}. A route must not end "
            "downstream of its source. Swap its source and target, or detach an edge between them first."
        ) from None
