"""Which calls of a trace are replayed operation by operation, which run whole, and what must be checked first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from analognn.graph.edit.edge_table import EdgeTable
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Rule, Splice
from analognn.graph.edit.sites import Edge
from analognn.graph.lower.invoke import written_on_copies
from analognn.graph.model.pytree import flatten, foreign_objects, unflatten
from analognn.graph.recording.op_tables import is_random
from analognn.graph.recording.trace import Event, Frame, ModuleCall, Operation, Trace, TracedValue, common_call


class Opacity:
    """Decides which calls of a recording run as a single node, and which are replayed operation by operation.

    A leaf module and a call with a backward rule are single nodes. So is an *opaque* container: one that does
    something which a replay would miss, such as branching on an activation. `reasons` says why for each. A branch on
    the inputs alone is no obstacle: it becomes one of the `guards`, which are checked before each run.
    """

    def __init__(self, trace: Trace, edge_table: EdgeTable, edit_list: EditList, learned: Mapping[str, str]) -> None:
        self.root = trace.root
        self.reasons: dict[Frame, str] = {}
        self.single_nodes: set[Frame] = set()
        self.guards: list[Operation] = []
        self._sources: dict[TracedValue, TracedValue] = {}
        self._points, self._edits = edge_table, edit_list
        for call in trace.root.walk():
            if not isinstance(call, ModuleCall):
                continue
            if reason := call.reason or learned.get(call.path) or (call.doubt if trace.cautious else None):
                self._refuse(call, reason)
            has_rule = any(isinstance(e, Rule) and e.selection.matches(call) for e in edit_list.near(call.path))
            if call.leaf or has_rule:
                self.single_nodes.add(call)
        for thing in (*foreign_objects(self.root.spec), *foreign_objects(self.root.result_spec)):
            self._refuse(self.root, f"takes or returns {describe(thing)}")
        # One opaque call may make the call round it opaque, so go on until nothing changes.
        count = -1
        while count != len(self.single_nodes):
            count = len(self.single_nodes)
            self._widen_round_leaks(trace)
            self._find_guards()
        opened = (e for e in self.events() if isinstance(e, ModuleCall) and e not in self.single_nodes)
        self.last_size_read = max((call.last_size_read for call in opened), default=-1)

    def _refuse(self, call: Frame, reason: str) -> None:
        self.reasons.setdefault(call, reason)
        self.single_nodes.add(call)

    def enclosing(self, frame: Frame) -> Frame | None:
        """The outermost single node that `frame` is inside."""
        return next((call for call in reversed(list(frame.ancestors())) if call in self.single_nodes), None)

    def events(self) -> Iterator[Event]:
        """Everything that is not inside a single node."""
        pending: list[Event] = [self.root]
        while pending:
            yield (event := pending.pop())
            if isinstance(event, ModuleCall) and event not in self.single_nodes:
                pending += reversed(event.events)

    def _widen_round_leaks(self, trace: Trace) -> None:
        for maker, user in dict.fromkeys(trace.crossings):
            common = common_call(maker, user)
            for end in maker, user:
                for call in (end, *end.ancestors()):
                    if call is common:
                        break
                    if call in self.single_nodes:
                        self._refuse(common, f'shares a tensor with "{call.name}" that is no argument or result')
        for event in self.events():
            if event in self.single_nodes and event.parent is not None:
                for thing in (*foreign_objects(event.spec), *foreign_objects(event.result_spec)):
                    self._refuse(event.parent, f'exchanges {describe(thing)} with "{event.name}"')

    def _find_guards(self) -> None:
        """Keep the branches that follow from the inputs alone, with the operations that lead up to them."""
        self._pure = set(self.root.inputs)
        self._sources.clear()
        candidates: list[Operation] = []
        self._follow(self.root, candidates)
        needed: set[TracedValue] = set()
        self.guards = []
        for operation in reversed(candidates):
            if operation.answer is not None or needed.intersection(operation.outputs):
                needed.update(map(self._source, operation.inputs))
                self.guards.append(operation)
        self.guards.reverse()

    def _source(self, value: TracedValue) -> TracedValue:
        return self._sources.get(value, value)

    def _spliced(self, pairs: Sequence[tuple[TracedValue, Edge]]) -> set[TracedValue]:
        return {
            value
            for value, edge in pairs
            for edit in self._edits.near(edge.frame.path)
            if isinstance(edit, Splice) and not edit.edges.backward and edit.edges.covers(edge)
        }

    def _follow(self, event: Event, candidates: list[Operation]) -> None:
        if event in self.single_nodes:
            return
        # A branch must see the noise that is spliced in ahead of it, so that ends the purity of a value.
        noisy = self._spliced(self._points.entering.get(event, ()))
        pure = [value in self._pure and value not in noisy for value in event.inputs]
        if isinstance(event, ModuleCall):
            for port, value, is_pure in zip(event.ports, event.inputs, pure, strict=True):
                self._pass(value, port, is_pure)
            for child in event.events:
                self._follow(child, candidates)
            for inner, outer in zip(event.returned, event.outputs, strict=True):
                self._pass(inner, outer, inner in self._pure)
        elif isinstance(event, Operation) and event.parent is not None:
            if all(pure) and not is_random(event.label):
                candidates.append(event)
                self._pure.update(event.outputs)
            elif event.answer is not None:
                self._refuse(event.parent, "branches on a tensor that does not follow from the inputs alone")
        self._pure -= self._spliced(self._points.leaving.get(event, ()))

    def _pass(self, value: TracedValue, alias: TracedValue, is_pure: bool) -> None:
        if is_pure:
            self._pure.add(alias)
            self._sources[alias] = self._source(value)

    def holds_for(self, inputs: Sequence[Tensor]) -> bool:
        """Whether these inputs take the branches that were recorded."""
        if not self.guards:
            return True
        values = dict(zip(self.root.inputs, inputs, strict=True))
        with torch.no_grad():
            for operation in self.guards:
                tensors = written_on_copies(
                    [values[self._source(value)] for value in operation.inputs], operation.writes
                )
                args, kwargs = unflatten(operation.spec, tensors)
                result = operation.func(*args, **kwargs)
                results, spec = flatten(result)
                if spec != operation.result_spec:
                    return False
                outputs = results + [tensors[i] for i in operation.written]
                if any(y.shape != value.shape for y, value in zip(outputs, operation.outputs, strict=True)):
                    return False
                values.update(zip(operation.outputs, outputs, strict=True))
        return True


def describe(thing: object) -> str:
    kind = type(thing).__name__
    return f"a {kind}, which may change" + (" (pass use_cache=False to avoid it)" if "cache" in kind.lower() else "")
