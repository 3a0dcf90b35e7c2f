"""A graph as a picture for a notebook or a file."""

from __future__ import annotations

import os
from pathlib import Path

from analognn._wording import quoted
from analognn.analysis.drawing import dot
from analognn.analysis.drawing.folding import View, views
from analognn.analysis.to_json import graph_data
from analognn.graph import GraphError, Network
from analognn.graph.introspect import planner_of


class Picture:
    """Shows itself in a notebook. `dot` is its source, which needs no Graphviz."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.dot = dot.to_dot(view)

    def to_svg(self) -> str:
        dot.check_size(self._view)
        return dot.to_svgs([self.dot])[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """The extension chooses the format: .dot, .gv, .svg, .png or .pdf."""
        kind = Path(path).suffix.lower().lstrip(".")
        if kind not in ("dot", "gv", "svg", "png", "pdf"):
            raise ValueError(f'"{path}" has no known format. End it in .dot, .gv, .svg, .png or .pdf.')
        if kind not in ("dot", "gv"):
            dot.check_size(self._view)
        Path(path).write_bytes(self.dot.encode() if kind in ("dot", "gv") else dot.lay_out([self.dot], kind))

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.to_svg()}
        except dot.LayoutError as error:
            return {"text/plain": str(error)}


def draw(net: Network, *, backward: bool = False, fold: bool = True, block: str = "") -> Picture:
    """The forward or the backward graph. A large one has its repeated blocks folded; `block` opens one."""
    planner_of(net)  # refuses a plain model
    found = {view.path: view for view in views(graph_data(net.backward_graph if backward else net.forward_graph), fold)}
    if block not in found:
        raise GraphError(f'"{block}" is no folded block. There are: {quoted(filter(None, found)) or "none"}.')
    return Picture(found[block])
