"""A trace with the edits applied: a flat list of steps over numbered slots. Both engines and both graphs read it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edge_table import EdgeTable
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Detach, Route, Rule, Splice
from analognn.graph.edit.sites import Edge, module_path
from analognn.graph.errors import GraphError
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.eager import inside_opaque
from analognn.graph.lower.nodes import CallNode, Node, OperationNode
from analognn.graph.lower.opacity import Opacity
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import is_signal
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.recording.trace import Event, Frame, ModuleCall, Operation, Trace, TracedValue
from analognn.graph.runtime.routes import Carrier, several_sources
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Named, SplicedChain, at_edge

INPUT, OUTPUT = "<input>", "<output>"
_BEHIND = {"inputs": {0}, "weights": {1}, "sums": {0, 1}}  # of a layer's input and weight, those that lead to a point


@dataclass(eq=False, repr=False)
class Step:
    """`kind` is one of input, output, parameter, buffer, module, operation and effect; or, for identities that only
    matter to the backward pass or to an observer, grad, stop, tap and probe."""

    name: str
    kind: str
    path: str  # of the module that it belongs to
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    run: Callable[[RunState, Sequence[Tensor]], Sequence[Tensor]] = lambda run, tensors: tensors
    node: Node | None = None
    effects: SplicedChain | None = None
    held: HeldTensor | None = None
    edge: Edge | None = None
    # The parameters of what edits have added. Their slots end `inputs`, and `run` does not take them.
    owned: list[HeldTensor] = field(default_factory=list)
    stops: dict[str, set[int]] = field(default_factory=dict)  # the inputs that each `detach` inside its chip cuts off

    @property
    def arguments(self) -> list[int]:
        return self.inputs[: len(self.inputs) - len(self.owned)]


@dataclass(eq=False, repr=False)
class Slot:
    """One tensor of a program: the step that makes it, and what it looked like when recorded."""

    step: Step
    position: int
    shape: torch.Size | None
    dtype: torch.dtype
    device: torch.device | None
    differentiable: bool  # a gradient may be asked of it, were nothing detached

    @property
    def name(self) -> str:
        return self.step.name + (f":{self.position}" if self.position else "")


@dataclass(eq=False, repr=False)
class RouteEdge(Carrier):
    """One backward edge that a route adds."""

    route: Route
    tap: Step  # whose gradient is read
    target: int


class Program:
    """A recording with the edits applied, as a flat list of steps that read and write numbered slots.

    Containers have dissolved into their calls and operations, parameters are loaded by steps of their own, and each
    spliced module is a step on its edge. Both engines and both networkx graphs are made from this one list. With
    `probed`, every edge also has a step that shows its tensor to an analysis.
    """

    def __init__(
        self, trace: Trace, edge_table: EdgeTable, edit_list: EditList, learned: Mapping[str, str], probed: bool = False
    ) -> None:
        self.trace, self.edge_table, self.edit_list, self.probed = trace, edge_table, edit_list, probed
        self.opacity = Opacity(trace, edge_table, edit_list, learned)
        self.steps: list[Step] = []
        self.slots: list[Slot] = []
        self.links: list[RouteEdge] = []
        self.out_of_reach: dict[str, GraphError] = {}  # the edits that it cannot apply, by their text
        calls = [call for call in trace.root.walk() if isinstance(call, ModuleCall)]
        self.context = ProgramContext(trace.index, edit_list, calls)
        self._slot_of: dict[TracedValue | HeldTensor, int] = {}
        self._owned: dict[nn.Module, list[tuple[HeldTensor, int]]] = {}
        self._taps: dict[Route, list[Step]] = {}
        self._targets: list[tuple[Route, Edge, int, Named]] = []
        root = trace.root
        first = self._emit(Step(INPUT, "input", ""), root.inputs, [value.requires_grad for value in root.inputs])
        self._slot_of.update(zip(reversed(root.inputs), reversed(first.outputs), strict=True))
        self._visit(root)
        self._emit(Step(OUTPUT, "output", "", [self._slot(value) for value in root.outputs[: root.results]]), [], [])
        self._link()

    def _emit(self, step: Step, like: Sequence[TracedValue | Slot], differentiable: Sequence[bool]) -> Step:
        for position, (value, flag) in enumerate(zip(like, differentiable, strict=True)):
            step.outputs.append(len(self.slots))
            self.slots.append(
                Slot(step, position, value.shape, value.dtype, value.device, flag and is_signal(value.dtype))
            )
        self.steps.append(step)
        return step

    def _load(self, held: HeldTensor, name: str, path: str, value: TracedValue) -> int:
        step = Step(name, held.kind, path, run=lambda run, tensors: (held.get(),), held=held)
        return self._emit(step, [value], [value.requires_grad]).outputs[0]

    def _slot(self, value: TracedValue) -> int:
        if (held := value.held) is None:
            return self._slot_of[value]
        if held.kind == "buffer":  # at each use, since a layer may have put another in its place
            return self._load(held, held.name, held.name.rpartition(".")[0], value)
        if held not in self._slot_of:
            value, edge = self.edge_table.parameters[held]
            slot = self._load(held, held.name, held.name.rpartition(".")[0], value)
            self._slot_of[held] = self._site(edge, value, slot, -1) if is_signal(value.dtype) else slot
        return self._slot_of[held]

    def _own(self, step: Step, modules: Sequence[nn.Module]) -> Step:
        for count, module in enumerate(dict.fromkeys(modules)):
            if module not in self._owned:
                self._owned[module] = []
                for held in ModelIndex(module, {}).held if next(module.parameters(), None) is not None else ():
                    if held.kind == "parameter":
                        value = TracedValue(None, held.get().shape, held.get().dtype)
                        name = f"{step.name}/{f'{count}.' if count else ''}{held.name}"
                        self._owned[module].append((held, self._load(held, name, step.path, value)))
            step.owned += [held for held, _ in self._owned[module]]
            step.inputs += [slot for _, slot in self._owned[module]]
        return step

    def _visit(self, event: Event) -> None:
        if isinstance(event, Operation) and not event.outputs:
            return  # a guard
        slots = {value: self._slot(value) for value in dict.fromkeys(event.inputs)}
        for value, edge in self.edge_table.entering[event]:
            slots[value] = self._site(edge, value, slots[value], event.order - 1 if event.is_operation else -1)
        inputs = [slots[value] for value in event.inputs]
        if isinstance(event, ModuleCall) and event not in self.opacity.single_nodes:
            self._slot_of.update(zip(event.ports, inputs, strict=True))
            for child in event.events:
                self._visit(child)
            outputs = [self._slot(value) for value in event.returned]
        else:
            outputs = self._node(event, inputs)
        self._slot_of.update(zip(reversed(event.outputs), reversed(outputs), strict=True))
        for value, edge in self.edge_table.leaving[event]:
            self._slot_of[value] = self._site(edge, value, self._slot_of[value], event.order)

    def _node(self, event: Event, inputs: list[int]) -> list[int]:
        node: Node
        if isinstance(event, ModuleCall):
            node = CallNode(event, self.context, self.opacity, self.probed)
        else:
            node = OperationNode(event, self.context, self.opacity)
        parameters = [self.edge_table.parameters[held][0] for held in node.parameters.values()]
        kind = "operation" if event.is_operation else "module"
        step = Step(event.name, kind, module_path(event), [*inputs, *map(self._slot, parameters)], run=node, node=node)
        on_chips = (module for layer in node.layers for module in self.edit_list.spliced_into(layer))
        self._own(step, [*(layer.module for layer in node.layers), *on_chips, *self._inner_modules(node)])
        for layer in node.layers if self.context.edits_chips else ():
            for edge in (layer.edge(point, 0) for point in layer.points() if point in _BEHIND):
                if self.edit_list.at(edge, layer.device).detached:  # which inputs those are is known for a plain layer
                    step.stops[edge.name] = (
                        _BEHIND[edge.point] if isinstance(node, CallNode) and node.is_one_product else set()
                    )
        reachable = any(self.slots[slot].differentiable for slot in step.inputs)
        # An output that had no gradient although an input did, as after `.detach()`, will not have one now.
        had_gradient = any(value.requires_grad for value in (*event.inputs, *parameters))
        sure = had_gradient and node.runner is None and not node.edits_inside and node.reason is None
        flags = [reachable and (value.requires_grad or not sure) for value in event.outputs]
        return self._emit(step, event.outputs, flags).outputs

    def _inner_modules(self, node: Node) -> list[nn.Module]:
        """What edits have added inside a single node. Notes those that cannot work there."""
        if not isinstance(node, CallNode) or not (node.edits_inside or node.inner[1:]):
            return []
        modules: list[nn.Module] = []
        for event in node.inner[1:]:
            for edit in self.edit_list.near(event.path) if event in self.edge_table.entering else ():
                if isinstance(edit, Rule) and edit.selection.matches(event):
                    self._require_reach(edit.text, event, event.is_operation)
                    self.edit_list.rule_for(event, getattr(event, "module", None), None)
            for value, edge in (*self.edge_table.entering.get(event, ()), *self.edge_table.leaving.get(event, ())):
                for edit in self.edit_list.near(event.path):
                    sites = (edit.edges, edit.source) if isinstance(edit, Route) else (getattr(edit, "edges", None),)
                    if any(edges is not None and edges.covers(edge) for edges in sites):
                        beyond = isinstance(edit, Route) or event.is_operation or edge.kind == "between"
                        self._require_reach(edit.text, event, beyond)
                modules += [module for _, module in self.edit_list.at(edge, value.device).forward]
        # Other branches may have met edits since this one was recorded.
        if node.edits_inside and (node.reason is not None or not node.event.leaf or node.has_hooks):
            added = self.edit_list.added()
            modules += [a.module for e, _, a in added if isinstance(e, Splice | Conversion) and node.contains(a.path)]
        return modules

    def _require_reach(self, edit: str, frame: Frame, beyond: bool) -> None:
        if beyond and (node := self.opacity.enclosing(frame)) is not None:
            why = f"opaque, as it {reason}" if (reason := self.opacity.reasons.get(node)) else "one node"
            self.out_of_reach.setdefault(edit, inside_opaque(edit, f'"{frame.name}"', f'"{node.name}" ({why})'))

    def _site(self, edge: Edge, value: TracedValue, slot: int, order: int) -> int:
        if not self.probed and not self.edit_list.near(edge.frame.path):
            return slot
        for edit in self.edit_list.near(edge.frame.path) if edge.kind == "between" else ():
            if isinstance(edit, Splice | Detach | Route) and edit.edges.covers(edge):
                self._require_reach(edit.text, next(filter(edit.edges.sources.matches, edge.producers)), True)
        attached = self.edit_list.at(edge, value.device)

        def emit(name: str, kind: str, effects: SplicedChain | None = None) -> Step:
            nonlocal slot
            step = Step(name, kind, edge.path, [slot], effects=effects, edge=edge)
            if kind not in ("grad", "tap"):  # each engine has its own way with the backward pass
                act = at_edge(kind, edge, effects)
                step.run = lambda run, tensors: (act(run, tensors[0]),)
                self._own(step, [] if effects is None else effects.modules)
            flag = kind in ("tap", "probe") or any(self.slots[given].differentiable for given in step.inputs)
            slot = self._emit(step, [self.slots[slot]], [flag]).outputs[0]
            return step

        for kind, modules in attached.actions(self.probed):
            for one in reversed(modules) if kind == "grad" else modules:
                emit(one[0], kind, SplicedChain([one], kind == "grad" or self.opacity.last_size_read > order))
            if not modules:
                emit(f"{kind}({edge.name})", kind)
        target = self.slots[slot].step.inputs[0] if attached.detached else slot  # a route gets past the stop
        for route in attached.adding:
            self._targets.append((route, edge, target, attached.route_modules(route, edge, value.device)))
        if attached.reading:
            tap = emit(f"tap({edge.name})", "tap")
            for route in attached.reading:
                self._taps.setdefault(route, []).append(tap)
        return slot

    def _link(self) -> None:
        counts: Counter[str] = Counter()
        for route, edge, target, modules in self._targets:
            taps = self._taps.get(route, [])
            if len(taps) > 1:
                raise several_sources(route.text, [tap.name[4:-1] for tap in taps])
            for tap in taps:
                name = f"route({tap.name[4:-1]} -> {edge.name})"
                counts[name] += 1
                name += f"#{counts[name]}" if counts[name] > 1 else ""
                effects = SplicedChain(modules, False) if modules else None
                self.links.append(RouteEdge(name, edge.name, effects, route, tap, target))
