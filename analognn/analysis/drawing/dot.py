"""Views in the DOT language, and their layout by Graphviz."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Callable, Sequence

from analognn._wording import printable
from analognn.analysis.drawing.folding import Node, View

MAX_NODES = 3000  # in one view
MAX_SECONDS = 120
_LINE = 44  # characters

COLOURS = {
    "module": "#e8eef7",
    "derivative": "#e8eef7",
    "operation": "#f4f4f4",
    "chip": "#bfdcff",
    "part": "#bfdcff",
    "effect": "#ffe2b8",
    "rule": "#e3d0f5",
    "route": "#c9efd2",
    "tap": "#c9efd2",
    "stop": "#ffc9c9",
    "sum": "#fff7c2",
}
_SHAPES = {"block": "box3d", "parameter": "note", "buffer": "note", "stop": "octagon", "outside": "plaintext"}


class LayoutError(RuntimeError):
    """Graphviz is missing, or gave up."""


def _literal(*lines: str, limit: int = _LINE) -> str:
    """DOT reads backslashes, entities and <...> in a label. Here they all stay text."""
    import graphviz

    shown = [printable(line if len(line) <= limit else line[: limit - 1] + "…") for line in lines if line]
    return graphviz.nohtml("\\n".join(line.replace("\\", "\\\\").replace("&", "&amp;") for line in shown))


def _lines(node: Node) -> list[str]:
    name, label, kind = node["name"], node["label"], node["kind"]
    if kind in ("parameter", "buffer", "input", "output", "sum", "stop", "tap", "operation", "outside"):
        return [name]
    if "role" in node:  # inside a chip
        return [node["role"], label]
    if node.get("site"):
        return [label, name.rpartition(" ")[0]]
    chips = sorted({chip.partition("(")[0] for chip in node.get("hardware", {}).values()})
    notes = [f"on {', '.join(chips)}"] * bool(chips) + ["opaque"] * bool(node.get("opaque"))
    return [name, f"rule: {label}" if kind == "rule" else label, ", ".join(notes)]


def to_dot(view: View, identify: Callable[[Node], str] | None = None) -> str:
    """`identify` gives the id that a node has in the SVG."""
    import graphviz

    font = {"fontname": "Helvetica,Arial,sans-serif"}
    dot = graphviz.Digraph(
        graph_attr={"ranksep": "0.22", "nodesep": "0.22", "bgcolor": "white", "tooltip": " "},
        node_attr=font
        | {"fontsize": "10", "style": "filled", "color": "#66707a", "height": "0.25", "margin": "0.1,0.04"},
        edge_attr=font | {"fontsize": "8", "color": "#66707a", "fontcolor": "#555555", "arrowsize": "0.6"},
    )
    for position, node in enumerate(view.nodes):
        kind = node["kind"]
        on_chip = kind != "rule" and (node.get("hardware") or node.get("analog"))
        style = {"shape": _SHAPES.get(kind, "box"), "fillcolor": COLOURS.get("chip" if on_chip else kind, "white")}
        if identify is not None:
            style["id"] = identify(node)
        dot.node(f"n{position}", _literal(*_lines(node)), **style)
    for source, target, edge in view.edges:
        shape = "" if edge["shape"] is None else "×".join(map(str, edge["shape"])) or "scalar"
        style = {"style": "dashed", "color": "#c0392b"} if edge["detached"] else {}
        if not {view.nodes[source]["kind"], view.nodes[target]["kind"]} & {"parameter", "buffer"}:
            style["weight"] = "8"  # keeps the signal's path straight
        dot.edge(f"n{source}", f"n{target}", _literal(f" {shape}{' detached' * edge['detached']}"), **style)
    return dot.source


def check_size(view: View) -> None:
    if len(view.nodes) > MAX_NODES:
        raise LayoutError(f"The graph has {len(view.nodes):,} nodes, and at most {MAX_NODES:,} are laid out.")


def lay_out(sources: Sequence[str], kind: str = "svg") -> bytes:
    """One run of Graphviz for all of them. Its results follow one another."""
    if (program := shutil.which("dot")) is None:
        raise LayoutError(
            "Drawing a graph needs the program dot. Install Graphviz: apt install graphviz, brew install graphviz, "
            "or conda install graphviz."
        )
    try:
        text = "\n".join(sources).encode()
        return subprocess.run(
            [program, f"-T{kind}"], input=text, capture_output=True, timeout=MAX_SECONDS, check=True
        ).stdout
    except subprocess.TimeoutExpired:
        raise LayoutError(f"Graphviz did not finish the layout in {MAX_SECONDS} s. TensorBoard can show it.") from None
    except subprocess.CalledProcessError as error:
        raise LayoutError(f"Graphviz failed: {error.stderr.decode(errors='replace')[:300]}") from None


def to_svgs(sources: Sequence[str]) -> list[str]:
    """An `<svg>` element for each source."""
    documents = lay_out(sources).decode().split("</svg>")[:-1]
    return [f"{document[document.index('<svg') :]}</svg>" for document in documents]
