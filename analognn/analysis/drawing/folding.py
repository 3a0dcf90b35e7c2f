"""Cutting a large graph into views, in which each repeated block and each converted layer is one node."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

FOLD_ABOVE = 40  # nodes
_HOLDERS = ("Sequential", "ModuleList", "ModuleDict")

Node = dict[str, Any]


@dataclass
class View:
    """The inside of the block at `path`, or the whole graph for "".

    Beside the graph's own kinds of node there are "block", which has a view of its own, and "outside", for a
    neighbour. An edge is the positions of its ends among `nodes`, and the graph's edge.
    """

    path: str
    nodes: list[Node] = field(default_factory=list)
    edges: list[tuple[int, int, dict[str, Any]]] = field(default_factory=list)
    _positions: dict[tuple[str, str], int] = field(default_factory=dict)

    def frame(self, node: Node) -> int:
        key = node["kind"], node["name"]
        if key not in self._positions:
            self._positions[key] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[key]


def chip_graphs(graph: dict[str, Any], backward: bool) -> dict[str, tuple[Node, list[Node], list[dict[str, Any]]]]:
    """For each converted layer: the first node that has it, and the nodes and edges inside it, with unique names."""
    found = {}
    for outer in reversed(graph["nodes"]):
        for layer, inside in outer.get("inside", {}).items():
            common = {"path": f"{outer['path']}.inside {layer.rpartition('.')[2]}".lstrip("."), "hardware": {}}
            nodes = [
                node
                | common
                | {"name": f"{layer}: {position} {node['name']}", "role": node["name"], "record": outer["name"]}
                for position, node in enumerate(inside["nodes"])
            ]
            edges = [_edge(nodes[start], nodes[end], backward) for start, end in inside["edges"]]
            found[layer] = outer, nodes, edges
    return dict(reversed(found.items()))


def _edge(source: Node, target: Node, backward: bool) -> dict[str, Any]:
    ends = dict(
        zip(("target", "source") if backward else ("source", "target"), (source["name"], target["name"]), strict=True)
    )
    return ends | {"shape": None, "detached": False, "output": 0, "input": 0}


def with_open_chips(graph: dict[str, Any], backward: bool) -> dict[str, Any]:
    """The graph with the inside of each converted layer beside its node, which gets the last stage's result."""
    nodes, edges = list(graph["nodes"]), list(graph["edges"])
    for outer, inner, between in chip_graphs(graph, backward).values():
        nodes += inner
        edges += [*between, _edge(inner[-1], outer, backward) | {"input": len(edges)}]
    return graph | {"nodes": nodes, "edges": edges}


def views(graph: dict[str, Any], backward: bool, fold: bool = True) -> list[View]:
    """`graph` is as `graph_data` gives it. The whole graph comes first, then its blocks, then its converted layers."""
    found = _block_views(graph if fold else with_open_chips(graph, backward), fold)
    for layer, (_, nodes, edges) in chip_graphs(graph, backward).items():
        whole = _block_views({"nodes": nodes, "edges": edges}, False)[""]
        found.setdefault(layer, View(layer, whole.nodes, whole.edges))
    return list(found.values())


def _block_views(graph: dict[str, Any], fold: bool) -> dict[str, View]:
    blocks = _blocks(graph) if fold and len(graph["nodes"]) > FOLD_ABOVE else {}
    found: dict[str, View] = {}
    shown_as: dict[str, dict[str, Node]] = {}  # for each node, what stands for it in each view that has it
    for node in graph["nodes"]:
        around = ["", *(path for path in _lineage(node["path"]) if path in blocks)]
        shown_as[node["name"]] = dict(zip(around, [*map(blocks.__getitem__, around[1:]), node], strict=True))
        for path, shown in shown_as[node["name"]].items():
            found.setdefault(path, View(path)).frame(shown)
    drawn = set()
    for edge in graph["edges"]:
        names = edge["source"], edge["target"]
        for path in shown_as[names[0]] | shown_as[names[1]]:
            ends = [shown_as[name].get(path) or {"kind": "outside", "name": name, "label": ""} for name in names]
            source, target = map(found[path].frame, ends)
            # One tensor that enters a block at two places is one edge outside it.
            key = path, source, target, names[0], edge["output"], ends[1]["kind"] != "block" and edge["input"]
            if source != target and key not in drawn:
                drawn.add(key)
                found[path].edges.append((source, target, edge))
    return found


def _lineage(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[: count + 1]) for count in range(len(names))]


def _blocks(graph: dict[str, Any]) -> dict[str, Node]:
    """Containers of a class that is used more than once, but for mere lists of such containers."""
    classes = graph["modules"]
    inside = defaultdict(list)
    for node in graph["nodes"]:
        for path in _lineage(node["path"]):
            inside[path].append(node)
    containers = [path for path, nodes in inside.items() if any(node["path"] != path for node in nodes)]
    uses = Counter(classes.get(path) for path in containers)
    repeated = [path for path in containers if path in classes and uses[classes[path]] > 1]
    outer = {above for path in repeated for above in _lineage(path)[:-1]}
    blocks = {}
    for path in repeated:
        nested = any(above in repeated and classes[above] not in _HOLDERS for above in _lineage(path)[:-1])
        if classes[path] not in _HOLDERS or not (path in outer or nested):
            kinds = Counter(node["kind"] for node in inside[path])
            kinds["chip layer"] = sum(len(node["hardware"]) for node in inside[path])
            counts = [(kinds[kind], kind) for kind in ("chip layer", "effect", "rule", "route", "stop") if kinds[kind]]
            label = ", ".join([classes[path], *(f"{count} {kind}{'s' * (count > 1)}" for count, kind in counts)])
            blocks[path] = {"kind": "block", "name": path, "label": label, "analog": bool(kinds["chip layer"])}
    return blocks
