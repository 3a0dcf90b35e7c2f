"""Networks from hand-wired networkx graphs."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import networkx as nx
import torch
from torch import nn

from analognn._torch_private import children_by_name
from analognn._wording import quoted
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.sites import show
from analognn.graph.errors import GraphError
from analognn.graph.lower.program import INPUT, OUTPUT
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import flatten
from analognn.graph.network import Network
from analognn.graph.recording.trace import ModuleCall, Trace, TracedValue

Key = int | str | None


class _Wire(NamedTuple):
    producer: str
    output: Key
    input: int | str


def from_graph(graph: nx.DiGraph[Any]) -> Network:
    """Build a network from a graph that you wired by hand.

    Args:
        graph: A networkx DAG. Each node but `ann.INPUT` and `ann.OUTPUT` has a callable as its `module`. An edge's
            `output` picks from the producer's result, and its `input` is the consumer's position or keyword. Edges
            without an `input` take the free positions, in the order in which networkx lists them.

    Returns:
        A `Network`, which can be edited and converted like a recorded one.

    Raises:
        TypeError: `graph` is not directed.
        GraphError: It has a cycle, nothing leads to the output, or a node's edges do not fit its arguments.

    Example:
        >>> import networkx
        >>> graph = networkx.DiGraph([(ann.INPUT, "fc"), ("fc", ann.OUTPUT)])
        >>> graph.nodes["fc"]["module"] = nn.Linear(4, 2)
        >>> ann.from_graph(graph)(torch.ones(3, 4)).shape
        torch.Size([3, 2])
    """
    if not isinstance(graph, nx.DiGraph):
        raise TypeError(f"from_graph takes a networkx DiGraph or MultiDiGraph, not a {type(graph).__name__}.")
    if OUTPUT not in graph or not graph.in_degree(OUTPUT):
        raise GraphError("Nothing leads to ann.OUTPUT. Add an edge to it from the node that gives the result.")
    if not nx.is_directed_acyclic_graph(graph):
        cycle = [str(edge[0]) for edge in nx.find_cycle(graph)]
        raise GraphError(f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. Remove one of these edges.")
    if graph.out_degree(OUTPUT) or (INPUT in graph and graph.in_degree(INPUT)):
        raise GraphError("An edge leads into ann.INPUT or out of ann.OUTPUT. Turn it round.")
    position = {node: count for count, node in enumerate(graph)}
    order = [n for n in nx.lexicographical_topological_sort(graph, position.__getitem__) if n not in (INPUT, OUTPUT)]
    modules: dict[str, nn.Module] = {}
    wires = {OUTPUT: _wires(graph, OUTPUT)}
    for node in order:
        name, module = str(node), graph.nodes[node].get("module")
        if not name or name in modules or set(name) & set(".#"):
            raise GraphError(f'The node name "{name}" is empty, taken twice, or has "." or "#" in it. Rename the node.')
        if not callable(module) or isinstance(module, type):
            raise GraphError(f'The module of node "{name}" is {show(module)}. Add it with add_node(name, module=...).')
        wires[name] = _wires(graph, node)
        _check_inputs(name, module, wires[name])
        if not isinstance(module, nn.Module):
            module = Function(module)
        # A module at two nodes gets two names that share its parameters.
        modules[name] = copy.copy(module) if module in modules.values() else module
    return Network(Wired(modules, wires), EditList(), None)


def _wires(graph: nx.DiGraph[Any], node: Hashable) -> list[_Wire]:
    edges = [
        (str(producer), data.get("output"), data.get("input")) for producer, _, data in graph.in_edges(node, data=True)
    ]
    taken = [key for _, _, key in edges if key is not None]
    free = (position for position in range(len(edges)) if position not in taken)
    wires = [_Wire(producer, output, next(free) if key is None else key) for producer, output, key in edges]
    if len(set(taken)) < len(taken):
        twice = next(key for key in taken if taken.count(key) > 1)
        raise GraphError(f'Two edges lead to input {twice!r} of "{node}". Give each its own, or add a node that sums.')
    positions = sorted(wire.input for wire in wires if not isinstance(wire.input, str))
    if missing := sorted(set(range(len(positions))) - set(positions)):
        raise GraphError(f'No edge leads to input {missing[0]} of "{node}". Number its inputs from 0, without gaps.')
    if node == OUTPUT and 0 < len(positions) < len(wires):
        raise GraphError(
            "The edges to ann.OUTPUT mix positions and names. Use positions for a tuple, names for a dict."
        )
    return sorted(wires, key=lambda wire: len(wires) if isinstance(wire.input, str) else wire.input)


def _check_inputs(name: str, module: Callable[..., Any], wires: list[_Wire]) -> None:
    try:
        signature = inspect.signature(module.forward if isinstance(module, nn.Module) else module)
    except ValueError:  # torch's own functions have none, but all that are of use here take a tensor
        signature = inspect.signature(lambda *args, **kwargs: None) if wires else inspect.signature(lambda input: None)
    args, kwargs = _arguments(wires, lambda wire: None)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise GraphError(f'The edges into "{name}" do not fit its arguments {signature}: {error}.') from None


def _arguments(wires: list[_Wire], value: Callable[[_Wire], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(value(wire) for wire in wires if not isinstance(wire.input, str))
    return args, {wire.input: value(wire) for wire in wires if isinstance(wire.input, str)}


class Function(nn.Module):
    """A plain callable as a node."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return show(self.function)


class Wired(nn.Module):
    """The digital model that a wiring diagram describes."""

    def __init__(self, modules: dict[str, nn.Module], wires: dict[str, list[_Wire]]) -> None:
        super().__init__()
        self._wiring = wires
        children_by_name(self).update(modules)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        results: dict[str, Any] = {INPUT: given}

        def value(wire: _Wire) -> Any:
            result, key = results[wire.producer], wire.output
            if wire.producer == INPUT and key is None:
                if len(given) != 1:
                    raise GraphError(f"The network got {len(given)} arguments. Give edges from ann.INPUT an `output`.")
                key = next(iter(given))
            if key is None:
                return result
            if not isinstance(result, torch.Tensor):
                try:
                    return result[key]
                except (LookupError, TypeError):
                    pass
            has = quoted(map(str, result)) if isinstance(result, dict) else f"a {type(result).__name__}"
            raise GraphError(f'An edge asks for output {key!r} of "{wire.producer}", which gives {has or "nothing"}.')

        for name, module in children_by_name(self).items():
            node_args, node_kwargs = _arguments(self._wiring[name], value)
            results[name] = module(*node_args, **node_kwargs)
        outputs, named = _arguments(self._wiring[OUTPUT], value)
        return named or (outputs[0] if len(outputs) == 1 else outputs)

    def sketch(self, index: ModelIndex) -> Trace:
        """The graph as it was drawn, for use until the first call shows the shapes."""
        root = ModuleCall("", 1, None, module=self)
        calls = {
            name: ModuleCall(name, 1, root, module=index.running(name, 1), leaf=True) for name in children_by_name(self)
        }
        values: dict[tuple[str, Key], TracedValue] = {}
        for name, wires in self._wiring.items():
            for wire in wires:
                if (key := (wire.producer, wire.output)) not in values:
                    values[key] = TracedValue(root)
                    (root.ports if wire.producer == INPUT else calls[wire.producer].outputs).append(values[key])
                (root.returned if name == OUTPUT else calls[name].inputs).append(values[key])
        root.events = list(calls.values())
        root.inputs, root.outputs = [TracedValue(None) for _ in root.ports], [TracedValue(None) for _ in root.returned]
        for call in (*calls.values(), root):
            call.ports = call.ports or [TracedValue(call) for _ in call.inputs]
            call.spec, call.results = (
                flatten((tuple(torch.empty(0) for _ in call.inputs), {}))[1],
                len(call.outputs),
            )
        return Trace(index, root, sketch=True)
