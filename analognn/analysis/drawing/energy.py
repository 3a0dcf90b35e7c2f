"""Pictures of energy: where it goes, and what a metric gains from it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from analognn._wording import in_units, printable
from analognn.hardware import Cost

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LAYERS, _MOST_LABELS = 24, 16


class Marker(NamedTuple):
    energy: float
    metric: float
    error: float | None = None
    label: str = ""


def breakdown(cost: Cost) -> Figure:
    """A bar for each layer, divided by component. Of many layers, it shows those that take most."""
    from matplotlib.figure import Figure

    known = [row for row in cost.layers if math.isfinite(row["energy"])]
    least = sorted((row["energy"] for row in known), reverse=True)[:_MOST_LAYERS][-1] if known else 0.0
    rows = [row for row in known if row["energy"] >= least][:_MOST_LAYERS]
    figure = Figure(figsize=(6, 1.3 + 0.25 * len(rows)), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(rows)
    for component in cost.components:
        widths = [row[f"{component}_energy"] for row in rows]
        axes.barh(range(len(rows)), widths, left=ends, label=_as_text(component))
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_yticks(range(len(rows)), [_as_text(row["layer"][-32:]) for row in rows])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(lambda value, _: in_units(value, "J"))
    axes.locator_params("x", nbins=4)
    axes.set_xlabel("Energy" + (f" of the {len(rows)} costliest layers" if len(rows) < len(known) else ""))
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


def against_energy(series: Mapping[str, Sequence[Marker]], metric: str, *, steps: bool = False) -> Figure:
    """With `steps`, each series is a front, and is joined up."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, every = figure.subplots(), [marker for markers in series.values() for marker in markers]
    for (name, markers), shape in zip(series.items(), "osD^v" * len(series), strict=False):
        if markers:
            energies, values, errors, _ = zip(*markers, strict=True)
            bars, style = [error or 0.0 for error in errors], f"{shape}-" if steps else shape
            axes.errorbar(energies, values, bars, fmt=style, drawstyle="steps-post", capsize=2, label=name)
    for marker in every if len(every) <= _MOST_LABELS else ():
        axes.annotate(_as_text(marker.label[-48:]), marker[:2], (4, 4), textcoords="offset points", size=7)
    if 0 < 20 * min(marker.energy for marker in every) < max(marker.energy for marker in every):
        axes.set_xscale("log")
    else:
        axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(lambda value, _: in_units(value, "J"))
    axes.set(xlabel="Energy", ylabel=metric)
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    if len(series) > 1:
        axes.legend(fontsize=8)
    return figure


def _as_text(name: str) -> str:
    """A "$" in the user's text is no formula."""
    return printable(name).replace("$", r"\$")
