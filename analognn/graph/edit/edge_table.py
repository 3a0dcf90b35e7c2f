"""Every edge in a trace that a site can name."""

from __future__ import annotations

from collections.abc import Iterator

from analognn.graph.edit.sites import Edge
from analognn.graph.model.pytree import is_signal
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.recording.trace import Event, Frame, ModuleCall, Operation, Trace, TracedValue


def signals(values: list[TracedValue]) -> list[TracedValue]:
    return [value for value in dict.fromkeys(values) if is_signal(value.dtype)]


class EdgeTable:
    """For each call of a trace, the tensors that enter and leave it; and the parameters."""

    def __init__(self, trace: Trace) -> None:
        self.entering: dict[Event, list[tuple[TracedValue, Edge]]] = {}
        self.leaving: dict[Event, list[tuple[TracedValue, Edge]]] = {}
        self.parameters: dict[HeldTensor, tuple[TracedValue, Edge]] = {}
        self._producers: dict[TracedValue, tuple[Frame, ...]] = {}
        for held in trace.index.held:
            if held.kind == "parameter":
                tensor = held.get()
                value = TracedValue(None, tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, held=held)
                self.parameters[held] = value, Edge.of(held.name)
        computed = ((held.real(), held.name) for held in trace.index.computed)
        self._computed = [(TracedValue(None, x.shape, x.dtype, x.device), Edge.of(name)) for x, name in computed]
        self._visit(trace.root, in_leaf=False)

    def __iter__(self) -> Iterator[tuple[TracedValue, Edge]]:
        yield from (pair for pair in self.parameters.values() if is_signal(pair[0].dtype))
        yield from self._computed
        for event, entering in self.entering.items():
            yield from entering
            yield from self.leaving[event]

    def _visit(self, event: Event, in_leaf: bool) -> None:
        producers = self._producers
        self.entering[event] = entering = []
        for slot, value in enumerate(signals(event.inputs)):
            if value in producers:
                entering.append((value, Edge("between", event, slot, producers[value])))
            entering.append((value, Edge("before", event, slot)))
        inner: list[TracedValue] = []
        if isinstance(event, ModuleCall):
            producers.update(
                (p, producers[v]) for p, v in zip(event.ports, event.inputs, strict=True) if v in producers
            )
            in_leaf |= event.leaf
            for child in event.events:
                if not (isinstance(child, Operation) and (in_leaf or not child.outputs)):
                    self._visit(child, in_leaf)
            inner = [] if event.leaf else event.returned
        for position, value in enumerate(event.outputs):
            producers[value] = (*(producers.get(inner[position], ()) if inner else ()), event)
        # An operation such as `x[i] = y` has no result, only the tensor that it wrote to.
        results = event.outputs if isinstance(event, Operation) else event.outputs[: event.results]
        self.leaving[event] = [(value, Edge("after", event, slot)) for slot, value in enumerate(signals(results))]
