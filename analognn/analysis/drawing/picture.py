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
    """A graph from `draw`. It shows itself in a notebook, and `save` writes it to a file.

    `dot` is its source, which needs no Graphviz.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> ann.analysis.draw(net).save("graph.dot")
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self.dot = dot.to_dot(view)

    def to_svg(self) -> str:
        """Lay the graph out with Graphviz, and give it as SVG text."""
        dot.check_size(self._view)
        return dot.to_svgs([self.dot])[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file. Its extension chooses the format: .dot, .gv, .svg, .png or .pdf."""
        kind = Path(path).suffix.lower().lstrip(".")
        if kind not in ("dot", "gv", "svg", "png", "pdf"):
            raise ValueError(f'"{path}" has no known format. End it in .dot, .gv, .svg, .png or .pdf.')
        if kind not in ("dot", "gv"):
            dot.check_size(self._view)
        Path(path).write_bytes(self.dot.encode() if kind in ("dot", "gv") else dot.lay_out([self.dot], kind))

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.to_svg(), "text/plain": f"<Picture of {len(self._view.nodes)} nodes>"}
        except dot.LayoutError as error:
            return {"text/plain": str(error)}


def draw(net: Network, *, backward: bool = False, fold: bool = True, block: str = "") -> Picture:
    """Draw the forward or the backward graph.

    Args:
        net: A network from `record`, `convert` or `from_graph`.
        backward: Whether to draw the backward graph.
        fold: Whether converted layers, and a large graph's repeated blocks, are one node each.
        block: The path of a folded block, or the name of a converted layer, to draw the inside of.

    Returns:
        A `Picture`.

    Raises:
        GraphError: `block` is neither. The message lists those that there are.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> "ADC" in ann.analysis.draw(net, block="0").dot
        True
    """
    planner_of(net)  # refuses a plain model
    graph = graph_data(net.backward_graph if backward else net.forward_graph)
    found = {view.path: view for view in views(graph, backward, fold)}
    if block not in found:
        known = quoted(filter(None, found), limit=20) or "none"
        raise GraphError(f'"{block}" is no folded block and no converted layer. There are: {known}.')
    return Picture(found[block])
