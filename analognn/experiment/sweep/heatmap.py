"""Heat maps of a grid: the first two axes that vary are rows and columns, and the others make panels."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

_PANELS_ACROSS, _PANELS_A_PICTURE = 3, 12
_MAX_INCHES = 60


@dataclass(frozen=True)
class Cell:
    mean: float | None
    std: float | None  # of the sample
    finished: int
    seeds: int

    def text(self, separator: str) -> str:
        if self.mean is None:
            return "failed"
        parts = [f"{100 * self.mean:.1f}"]
        if self.std is not None:
            parts.append(f"± {100 * self.std:.1f}")
        if self.finished < self.seeds:
            parts.append(f"({self.finished} of {self.seeds})")
        return separator.join(parts)


def draw(axes: Mapping[str, list[str]], cells: Mapping[tuple[str, ...], Cell]) -> Iterator[bytes]:
    """PNG files."""
    for figure in figures(axes, cells):
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100)
        yield picture.getvalue()


def figures(axes: Mapping[str, list[str]], cells: Mapping[tuple[str, ...], Cell]) -> Iterator[Figure]:
    varying = [key for key, values in axes.items() if len(values) > 1]
    down, across = varying[:2] if len(varying) > 1 else ["", *varying, ""][:2]
    rows, columns, others = axes.get(down, [""]), axes.get(across, [""]), varying[2:]
    means = [100 * cell.mean for cell in cells.values() if cell.mean is not None] or [0.0, 100.0]
    scale = Normalize(min(means) - 0.05, max(means) + 0.05)  # one for all panels, so that colours compare
    panels = [dict(zip(others, values, strict=True)) for values in itertools.product(*map(axes.__getitem__, others))]
    seeds = max(cell.seeds for cell in cells.values())

    for start in range(0, len(panels), _PANELS_A_PICTURE):
        page = panels[start : start + _PANELS_A_PICTURE]
        wide, high = min(len(page), _PANELS_ACROSS), math.ceil(len(page) / _PANELS_ACROSS)
        width, height = wide * (0.9 * len(columns) + 1.2) + 1, high * (0.7 * len(rows) + 1.0) + 0.5
        figure = Figure((min(max(width, 6), _MAX_INCHES), min(height, _MAX_INCHES)), layout="constrained")
        for number, panel in enumerate(page, 1):
            fixed = {key: values[0] for key, values in axes.items()} | panel
            table = [
                [cells[tuple((fixed | {down: row, across: column})[key] for key in axes)] for column in columns]
                for row in rows
            ]
            plot = figure.add_subplot(high, wide, number)
            image = _paint(plot, table, scale)
            # parse_math=False: a "$" in the user's text is no formula.
            plot.set_xticks(range(len(columns)), [text[-24:] for text in columns], parse_math=False)
            plot.set_yticks(range(len(rows)), [text[-24:] for text in rows], parse_math=False)
            plot.set_xlabel(across, parse_math=False)
            plot.set_ylabel(down, parse_math=False)
            plot.set_title("\n".join(f"{key} = {value}" for key, value in panel.items()), size=10, parse_math=False)
        figure.colorbar(image, ax=figure.axes)
        figure.suptitle("Test accuracy, %" + (f": mean ± standard deviation of {seeds} seeds" if seeds > 1 else ""))
        yield figure


def _paint(plot: Axes, table: list[list[Cell]], scale: Normalize) -> AxesImage:
    means = np.array([[np.nan if cell.mean is None else 100 * cell.mean for cell in row] for row in table])
    for (row, column), mean in np.ndenumerate(means):
        colour = "white" if not np.isnan(mean) and scale(mean) < 0.55 else "black"
        plot.text(column, row, table[row][column].text("\n"), ha="center", va="center", color=colour)
    return plot.imshow(means, cmap="viridis", norm=scale, aspect="auto")
