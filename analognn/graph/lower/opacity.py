"""Which calls of a trace are replayed operation by operation, which run whole, and what must be checked first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from analognn.graph.edit.edge_table import Points
from analognn.graph.edit.edit_list import Editing
from analognn.graph.edit.kinds import Rule, Splice
from analognn.graph.edit.sites import Point
from analognn.graph.model.pytree import flatten, foreign_objects, unflatten
from analognn.graph.recording.op_tables import is_random
from analognn.graph.recording.trace import Event, Operation, Place, Scope, Trace, Value, common_scope


class Closing:
    """A closed call is one node that calls its module. It is a leaf, has a rule, or is opaque for a reason."""

    def __init__(self, trace: Trace, points: Points, editing: Editing, learned: Mapping[str, str]) -> None:
        self.root = trace.root
        self.reasons: dict[Place, str] = {}
        self.closed: set[Place] = set()
        self.guards: list[Operation] = []
        self._sources: dict[Value, Value] = {}
        self._points, self._editing = points, editing
        for scope in trace.root.walk():
            if not isinstance(scope, Scope):
                continue
            if reason := scope.reason or learned.get(scope.path):
                self._refuse(scope, reason)
            ruled = any(isinstance(e, Rule) and e.selection.matches(scope) for e in editing.near(scope.path))
            if scope.leaf or ruled:
                self.closed.add(scope)
        for thing in (*foreign_objects(self.root.spec), *foreign_objects(self.root.result_spec)):
            self._refuse(self.root, f"takes or returns {describe(thing)}")
        # Closing one call may force the call round it to close, so go on until nothing changes.
        count = -1
        while count != len(self.closed):
            count = len(self.closed)
            self._close_round_leaks(trace)
            self._find_guards()
        opened = (e for e in self.events() if isinstance(e, Scope) and e not in self.closed)
        self.last_size_read = max((scope.last_size_read for scope in opened), default=-1)

    def _refuse(self, scope: Place, reason: str) -> None:
        self.reasons.setdefault(scope, reason)
        self.closed.add(scope)

    def enclosing(self, place: Place) -> Place | None:
        """The outermost closed call that `place` is inside."""
        return next((scope for scope in reversed(list(place.ancestors())) if scope in self.closed), None)

    def events(self) -> Iterator[Event]:
        """Everything that is not inside a closed call."""
        pending: list[Event] = [self.root]
        while pending:
            yield (event := pending.pop())
            if isinstance(event, Scope) and event not in self.closed:
                pending += reversed(event.events)

    def _close_round_leaks(self, trace: Trace) -> None:
        for maker, user in dict.fromkeys(trace.crossings):
            common = common_scope(maker, user)
            for end in maker, user:
                for scope in (end, *end.ancestors()):
                    if scope is common:
                        break
                    if scope in self.closed:
                        self._refuse(common, f'shares a tensor with "{scope.name}" that is no argument or result')
        for event in self.events():
            if event in self.closed and event.parent is not None:
                for thing in (*foreign_objects(event.spec), *foreign_objects(event.result_spec)):
                    self._refuse(event.parent, f'exchanges {describe(thing)} with "{event.name}"')

    def _find_guards(self) -> None:
        """Keep the branches that follow from the inputs alone, with the operations that lead up to them."""
        self._pure = set(self.root.inputs)
        self._sources.clear()
        candidates: list[Operation] = []
        self._follow(self.root, candidates)
        needed: set[Value] = set()
        self.guards = []
        for operation in reversed(candidates):
            if operation.answer is not None or needed.intersection(operation.outputs):
                needed.update(map(self._source, operation.inputs))
                self.guards.append(operation)
        self.guards.reverse()

    def _source(self, value: Value) -> Value:
        return self._sources.get(value, value)

    def _spliced(self, pairs: Sequence[tuple[Value, Point]]) -> set[Value]:
        return {
            value
            for value, point in pairs
            for edit in self._editing.near(point.place.path)
            if isinstance(edit, Splice) and not edit.edges.backward and edit.edges.covers(point)
        }

    def _follow(self, event: Event, candidates: list[Operation]) -> None:
        if event in self.closed:
            return
        # A branch must see the noise that is spliced in ahead of it, so that ends the purity of a value.
        noisy = self._spliced(self._points.entering.get(event, ()))
        pure = [value in self._pure and value not in noisy for value in event.inputs]
        if isinstance(event, Scope):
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

    def _pass(self, value: Value, alias: Value, is_pure: bool) -> None:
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
                tensors = written_on_copies([values[self._source(value)] for value in operation.inputs], operation)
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


def written_on_copies(tensors: Sequence[Tensor], event: Event) -> list[Tensor]:
    """The inputs of `event`, with copies for those that it writes to."""
    if not event.writes:
        return list(tensors)
    copies = {id(tensors[i]): tensors[i].clone() for i in event.writes}
    return [copies.get(id(tensor), tensor) for tensor in tensors]


def describe(thing: object) -> str:
    kind = type(thing).__name__
    return f"a {kind}, which may change" + (" (pass use_cache=False to avoid it)" if "cache" in kind.lower() else "")
