"""Both graphs for TensorBoard's Graphs tab, which groups nodes by the slashes in their names."""

from __future__ import annotations

import os
import re
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analognn._wording import printable
from analognn.analysis.drawing.folding import with_open_chips
from analognn.analysis.to_json import graph_data
from analognn.graph import Network
from analognn.graph.introspect import planner_of

if TYPE_CHECKING:
    from tensorboard.compat.proto.graph_pb2 import GraphDef


def write_tensorboard(net: Network, log_dir: str | os.PathLike[str]) -> None:
    """Write both graphs for TensorBoard's Graphs tab, where each converted layer opens to show its inside.

    Args:
        net: A network from `record`, `convert` or `from_graph`.
        log_dir: The folder under which the runs "forward" and "backward" are written.

    Raises:
        TypeError: `net` is a plain model.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.write_tensorboard(net, "runs/graphs")
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    planner_of(net)  # refuses a plain model
    for run, graph in ("forward", net.forward_graph), ("backward", net.backward_graph):
        opened = with_open_chips(graph_data(graph), run == "backward")
        event = Event(wall_time=time.time(), graph_def=_graph_def(opened).SerializeToString())
        writer = EventFileWriter(str(Path(log_dir, run)))
        try:
            writer.add_event(event)
        finally:
            writer.close()


def _graph_def(graph: dict[str, Any]) -> GraphDef:
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    names, result = _names(graph), GraphDef(versions={"producer": 22})
    inputs, shapes = defaultdict(list), defaultdict[str, dict[int, Any]](dict)
    for edge in sorted(graph["edges"], key=lambda edge: edge["input"]):
        inputs[edge["target"]].append(names[edge["source"]] + (f":{edge['output']}" if edge["output"] else ""))
        shapes[edge["source"]][edge["output"]] = edge["shape"]
    detached = {edge["target"] for edge in graph["edges"] if edge["detached"]}
    for node in graph["nodes"]:
        name = node["name"]
        made = result.node.add(name=names[name], op=_operation(node), input=inputs[name])
        settings = {"node": name, "kind": node["kind"], "settings": node["label"], "opaque": node.get("opaque")}
        settings |= {"detached input": name in detached and "yes"}
        settings |= {f"hardware of {layer}": chip for layer, chip in node["hardware"].items()}
        for key, text in settings.items():
            if text:
                made.attr[printable(key)].s = printable(text).replace("'", "").encode()  # it shows quotes escaped
        for position in range(max(shapes[name], default=-1) + 1):
            shape, sizes = made.attr["_output_shapes"].list.shape.add(), shapes[name].get(position)
            shape.unknown_rank = sizes is None
            for size in sizes or ():
                shape.dim.add(size=size)
    return result


def _operation(node: dict[str, Any]) -> str:
    """What a node is, in a word or two."""
    kind, what = node["kind"], printable(node["label"].partition("(")[0])
    if "role" in node:  # inside a chip
        return what or node["role"]
    if kind in ("rule", "route"):
        return kind if what == kind else f"{kind} {what}"
    if kind not in ("module", "operation", "derivative", "effect"):
        return kind
    chips = sorted({chip.partition("(")[0] for chip in node["hardware"].values()})
    return what + (f" on {', '.join(chips)}" if chips else "")


def _names(graph: dict[str, Any]) -> dict[str, str]:
    """Each node goes into the group of its module's path. A module with nothing round it needs no group."""
    paths = Counter(node["path"] for node in graph["nodes"])
    groups = {path.rsplit(".", count)[0] for path in paths for count in range(1, path.count(".") + 1)}
    groups |= {path for path, count in paths.items() if count > 1}
    taken = Counter("/".join(map(_clean, path.split("."))) for path in groups if path)
    names = {}
    for node in graph["nodes"]:
        path = node["path"]
        parts = path.split(".") if path else []
        if not (node["name"] == path and path not in groups and node["kind"] != "rule"):
            parts.append(_leaf(node))
        name = "/".join(map(_clean, parts))
        taken[name] += 1
        names[node["name"]] = name if taken[name] == 1 else f"{name} ({taken[name]})"
    return names


def _leaf(node: dict[str, Any]) -> str:
    name, kind = node["name"], node["kind"]
    if kind in ("input", "output") or "role" in node:
        return node.get("role", kind)
    if node["site"]:
        where = ("grad " if name.startswith("grad(") else "") + node["site"].partition("(")[0]
        return f"{_operation(node)} {where}"
    if kind in ("sum", "route", "rule") or name.partition("#")[0] == node["path"]:
        return _operation(node)
    return name.removeprefix(node["path"] + ".").removeprefix(node["path"] + "/")


def _clean(part: str) -> str:
    """A colon would read as an output's number, a caret as a control edge, and a slash as a group."""
    return re.sub(r"[:^/]", "_", printable(part))
