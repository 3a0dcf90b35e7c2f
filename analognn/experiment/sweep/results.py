"""A sweep's results as tables, TensorBoard hyper-parameters and heat maps."""

from __future__ import annotations

import csv
import io
import itertools
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from analognn.experiment import storage
from analognn.experiment.errors import RunStopped
from analognn.experiment.outputs.logs import open_writer
from analognn.experiment.sweep import heatmap
from analognn.experiment.sweep.grid import Grid, Trial, show
from analognn.experiment.sweep.heatmap import Cell

_METRICS = ("test_accuracy", "test_loss", "digital_accuracy", "epochs", "seconds")
_SPARE_NAMES = 20


@dataclass
class Outcome:
    trial: Trial
    folder: Path
    metrics: dict[str, Any] | None = None
    error: str | None = None

    @property
    def status(self) -> str:
        return "finished" if self.metrics else "pending" if self.error is None else "failed"


class ResultFiles:
    """Writes into a sweep's folder. Windows lets nobody replace a file that is open, as a table may be in Excel."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self.folder, self._say = folder, say
        self._diverted: set[str] = set()

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        spares = (path.with_stem(f"{path.stem}.newer{number}") for number in ("", *range(2, _SPARE_NAMES)))
        for target in (path, *spares):
            try:
                storage.write(target, content)
                break
            except PermissionError:
                if not target.exists():  # so it is the folder that refuses
                    raise
        else:
            raise RunStopped(f"{path} and its newer copies cannot be replaced. Close them, and run the sweep again.")
        for stale in set(self.folder.glob(f"{path.stem}.newer*{path.suffix}")) - {target}:
            with suppress(OSError):
                stale.unlink()
        if target != path and target.name not in self._diverted:
            self._diverted.add(target.name)
            self._say(f"{name} is out of date, as another program has it open. Until it is closed, see {target.name}.")

    def write_csv(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([_field(value) for value in row] for row in [header, *rows])
        self.write(name, text.getvalue().encode(errors="replace"))


def write_table(grid: Grid, outcomes: Sequence[Outcome], files: ResultFiles) -> None:
    rows = [
        [
            *outcome.trial.point.values(),
            outcome.trial.experiment.seed,
            outcome.status,
            *((outcome.metrics or {}).get(key) for key in _METRICS),
            outcome.folder.relative_to(files.folder).as_posix(),
            " ".join((outcome.error or "").split())[:1000],
        ]
        for outcome in outcomes
    ]
    files.write_csv("results.csv", [*grid.axes, "seed", "status", *_METRICS, "folder", "error"], rows)


def write_summaries(grid: Grid, outcomes: Sequence[Outcome], files: ResultFiles) -> str:
    """Write everything that is made from finished trials. Returns the means as a table to print."""
    axes = {key: [show(value) for value in values] for key, values in grid.axes.items()}
    groups: dict[tuple[str, ...], list[Outcome]] = {point: [] for point in itertools.product(*axes.values())}
    for outcome in outcomes:
        groups[tuple(map(show, outcome.trial.point.values()))].append(outcome)
    cells = {point: _cell(group) for point, group in groups.items()}
    rows = [[*groups[point][0].trial.point.values(), *vars(cell).values()] for point, cell in cells.items()]
    files.write_csv("summary.csv", [*axes, "mean", "std", "finished", "seeds"], rows)
    for stale in files.folder.glob("heatmap-[0-9][0-9][0-9].png"):
        with suppress(PermissionError):
            stale.unlink()
    for number, picture in enumerate(heatmap.draw(axes, cells), 1):
        files.write("heatmap.png" if number == 1 else f"heatmap-{number:03}.png", picture)
    _write_hparams(grid, outcomes, files.folder / "hparams")
    lines = [[*point, cell.text(" ")] for point, cell in cells.items()]
    return tabulate(lines, [*axes, "test accuracy, %"], disable_numparse=True)


def _cell(group: Sequence[Outcome]) -> Cell:
    values = [outcome.metrics["test_accuracy"] for outcome in group if outcome.metrics]
    mean = statistics.mean(values) if values else None
    return Cell(mean, statistics.stdev(values) if len(values) > 1 else None, len(values), len(group))


def _write_hparams(grid: Grid, outcomes: Sequence[Outcome], folder: Path) -> None:
    for stale in folder.glob("*/events.out.tfevents.*"):  # the axes may have changed since the last time
        with suppress(PermissionError):  # TensorBoard may have it open
            stale.unlink()
    # A column has one type in TensorBoard, so [8, "off"] must become text.
    numeric = {key: all(type(value) in (int, float) for value in values) for key, values in grid.axes.items()}
    for outcome in outcomes:
        if outcome.metrics:
            settings = {key: value if numeric[key] else show(value) for key, value in outcome.trial.point.items()}
            scores = {key: outcome.metrics[key] for key in ("test_accuracy", "test_loss")}
            with open_writer(folder / outcome.folder.name) as writer:
                writer.add_hparams(settings | {"seed": outcome.trial.experiment.seed}, scores, run_name=".")


def _field(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return "" if value is None else show(value)
