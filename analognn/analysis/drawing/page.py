"""One self-contained web page, from plain data."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from analognn._wording import printable
from analognn.analysis.drawing import dot, energy
from analognn.analysis.drawing.energy import Marker
from analognn.analysis.drawing.folding import View, views
from analognn.analysis.drawing.framing import WebPage
from analognn.hardware import Cost, Front

Data = dict[str, Any]


def render(
    title: str,
    *,
    step: Data | None = None,
    run: Data | None = None,
    layers: Data | None = None,
    ranking: Data | None = None,
    notes: Sequence[str] = (),
    cost: Cost | None = None,
    front: Front | None = None,
) -> str:
    """`run` is a run's metrics. `step`, `layers` and `ranking` are from `to_dict` of their records."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    environment.filters |= {"number": _number, "numbers": _numbers, "bars": _bars}
    context: Data = {"title": title, "step": step, "run": run, "layers": layers, "ranking": ranking, "notes": notes}
    if step is not None:
        records = _records(step)
        context |= {"records": records, "colours": dot.COLOURS, **_drawings(step["graphs"], list(records))}
    if run is not None and run["history"]:
        context["curves"] = _curves(run["history"])
    if cost is not None:
        context |= {"cost": cost, "breakdown": _svg(energy.breakdown(cost)) if any(cost.components.values()) else None}
        if run is not None and 0 < cost.energy < math.inf:
            context["trade_off"] = _svg(energy.against_energy(_beside_digital(run, cost, ranking), "Test accuracy, %"))
    if front is not None:
        fronts = {"searched": front.points, "the same in all layers": front.uniform, "as given": [front.original]}
        series = {name: [Marker(one.energy, one.metric, one.std) for one in points] for name, points in fronts.items()}
        context |= {"front": front, "front_picture": _svg(energy.against_energy(series, "Metric", steps=True))}
    return WebPage(environment.get_template("page.html").render(context))


def _beside_digital(run: Data, cost: Cost, ranking: Data | None) -> dict[str, list[Marker]]:
    """A finished run, and its model with all products at the digital allowance, where that has been tested."""
    series = {"this run": [Marker(cost.energy, 100 * run["test_accuracy"])]}
    allowance = cost.multiply_adds * cost.technology.digital_energy
    if "digital_accuracy" in run:
        series["all digital, at the allowance"] = [Marker(allowance, 100 * run["digital_accuracy"])]
    elif ranking:
        label = f"all digital, at the allowance, on {int(ranking['images'])} test images"
        series[label] = [Marker(allowance, 100 * float(ranking["digital"]))]
    return series


def _records(step: Data) -> dict[str, Data]:
    """All that is known about each node of either graph."""
    records: dict[str, Data] = {}
    for graph in step["graphs"].values():
        for node in graph["nodes"]:
            records.setdefault(node["name"], defaultdict(list, node=node))
    for part in ("values", "effects", "backward", "sums", "stops"):
        for entry in step[part]:
            for name in (entry["node"], *([entry["operand"]] if part == "sums" else [])):
                if name in records:
                    records[name][part].append(entry)
    for record in records.values():
        record["on_chip"] = [entry for entry in step.get("on_chip", ()) if entry["layer"] in record["node"]["hardware"]]
    return records


def _drawings(graphs: dict[str, Data], names: list[str]) -> Data:
    """A node's id in the SVG says what a click on it opens: a record, or another view."""
    numbers = {name: number for number, name in enumerate(names)}
    found = [(direction, view) for direction, graph in graphs.items() for view in views(graph, direction == "backward")]
    positions = {(direction, view.path): position for position, (direction, view) in enumerate(found)}

    def source(direction: str, view: View) -> str:
        def identify(node: Data) -> str:
            is_block = node["kind"] == "block"
            name: Any = node.get("record", node["name"])
            target = f"view-{positions[direction, name]}" if is_block else f"record-{numbers[name]}"
            return f"{target}_in-{positions[direction, view.path]}"

        dot.check_size(view)
        return dot.to_dot(view, identify)

    try:
        svgs = dot.to_svgs([source(*pair) for pair in found])
    except dot.LayoutError as error:
        return {"views": [], "no_drawing": str(error)}
    return {
        "positions": positions,
        "views": [
            {"direction": direction, "path": view.path, "top": positions[direction, ""], "svg": Markup(svg)}
            for (direction, view), svg in zip(found, svgs, strict=True)
        ],
    }


def _curves(history: list[Data]) -> Markup:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure, epochs = Figure(figsize=(9, 2.6), layout="constrained"), [int(row["epoch"]) for row in history]
    for axes, (measure, scale, label) in zip(figure.subplots(1, 2), _CURVES, strict=True):
        for split in ("train", "test"):
            axes.plot(epochs, [scale * float(row[f"{split}_{measure}"]) for row in history], ".-", label=split)
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    return _svg(figure)


def _svg(figure: Any) -> Markup:
    from matplotlib import rc_context

    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "analognn"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


_CURVES = ("loss", 1, "Loss"), ("accuracy", 100, "Accuracy, %")


def _number(value: Any, style: str = ".4g") -> str:
    if value is None:
        return "–"
    if isinstance(value, str):
        return value.replace("inf", "∞").replace("nan", "NaN")
    return str(value) if isinstance(value, int) and style == ".4g" else format(value, style)


def _numbers(values: Any) -> str:
    return f"[{', '.join(map(_numbers, values))}]" if isinstance(values, list) else _number(values, ".6g")


def _bars(counts: list[int]) -> str:
    """The outline of a histogram in a box of 32 by 20. Heights are roots, so that rare values show."""
    width, top = 32 / len(counts), max(counts)
    return "M0 20" + "".join(f"V{20 - 20 * math.sqrt(count / top):.1f}h{width:g}" for count in counts) + "V20z"
