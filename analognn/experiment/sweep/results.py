"""A sweep's results as tables, TensorBoard hyper-parameters and heat maps."""

from __future__ import annotations

import csv
import io
import itertools
import math
import statistics
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from analognn._wording import in_units
from analognn.analysis.drawing.energy import Marker, against_energy
from analognn.experiment import storage
from analognn.experiment.errors import RunStopped
from analognn.experiment.outputs.logs import open_writer
from analognn.experiment.sweep import heatmap
from analognn.experiment.sweep.grid import Grid, Trial, show
from analognn.experiment.sweep.heatmap import Cell
from analognn.hardware import Cost
from analognn.hardware.costs.record import allowance_remark, overhead_remark
from analognn.hardware.technology.estimate import DIGITAL

_METRICS = ("test_accuracy", "test_loss", "digital_accuracy", "epochs", "seconds")
_COSTS = ("energy", "latency", "area", "tops_per_watt")  # for one image, in SI units
_ENERGY = "energy.png"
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

    @property
    def cost(self) -> dict[str, Any]:
        """Empty for a trial that has none, as one from before costs were stored."""
        return (self.metrics or {}).get("cost") or {}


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
            *map(outcome.cost.get, _COSTS),
            _cost_note([outcome]),
        ]
        for outcome in outcomes
    ]
    header = [*grid.axes, "seed", "status", *_METRICS, "folder", "error", *_COSTS, "cost_note"]
    files.write_csv("results.csv", header, rows)


def write_summaries(grid: Grid, outcomes: Sequence[Outcome], files: ResultFiles) -> str:
    """Write everything that is made from finished trials. Returns the means as a table to print."""
    axes = {key: [show(value) for value in values] for key, values in grid.axes.items()}
    groups: dict[tuple[str, ...], list[Outcome]] = {point: [] for point in itertools.product(*axes.values())}
    for outcome in outcomes:
        groups[tuple(map(show, outcome.trial.point.values()))].append(outcome)
    cells = {point: _cell(group) for point, group in groups.items()}
    energies = {point: _mean_energy(group) for point, group in groups.items()}
    rows = [
        [*group[0].trial.point.values(), *vars(cells[point]).values(), energies[point], _cost_note(group)]
        for point, group in groups.items()
    ]
    files.write_csv("summary.csv", [*axes, "mean", "std", "finished", "seeds", "energy", "cost_note"], rows)
    for stale in files.folder.glob("heatmap-[0-9][0-9][0-9].png"):
        with suppress(PermissionError):
            stale.unlink()
    for number, picture in enumerate(heatmap.draw(axes, cells), 1):
        files.write("heatmap.png" if number == 1 else f"heatmap-{number:03}.png", picture)
    _write_hparams(grid, outcomes, files.folder / "hparams")
    lines = [[*point, cell.text(" ")] for point, cell in cells.items()]
    if not any(energies.values()):
        with suppress(OSError):
            (files.folder / _ENERGY).unlink()
        return tabulate(lines, [*axes, "test accuracy, %"], disable_numparse=True)
    note = _cost_note(outcomes, with_layers=False)
    if any(outcome.cost.get("notes") for outcome in outcomes):
        note += " The cost_note in summary.csv says what is assumed for single settings."
    files.write(_ENERGY, _draw_energies(axes, cells, energies, note))
    lines = [[*line, in_units(energy or math.nan, "J")] for line, energy in zip(lines, energies.values(), strict=True)]
    return f"{tabulate(lines, [*axes, 'test accuracy, %', 'energy for an image'], disable_numparse=True)}\n{note}"


def _mean_energy(group: Sequence[Outcome]) -> float | None:
    energies = [energy for outcome in group if (energy := outcome.cost.get("energy")) is not None]
    return statistics.fmean(energies) if energies else None


def _cost_note(outcomes: Sequence[Outcome], with_layers: bool = True) -> str:
    """What the figures assume and whether they include an overhead, or why there are none."""
    costs = [Cost.from_dict(outcome.cost) for outcome in outcomes if outcome.cost]
    known = [cost for cost in costs if not cost.unknown]
    notes = [note for cost in known if with_layers for note in cost.notes]
    notes += [allowance_remark(cost.technology) for cost in known if DIGITAL in cost.components]
    notes += [cost.why_unknown or overhead_remark(cost.technology) for cost in costs]
    return " ".join(dict.fromkeys(notes))


def _draw_energies(axes: dict[str, list[str]], cells: dict[Any, Cell], energies: dict[Any, Any], note: str) -> bytes:
    varying = [(place, key.rpartition(".")[2]) for place, (key, values) in enumerate(axes.items()) if len(values) > 1]
    markers = [
        Marker(energies[point], 100 * cell.mean, 100 * (cell.std or 0), " ".join(f"{k}={point[i]}" for i, k in varying))
        for point, cell in cells.items()
        if energies[point] and cell.mean is not None
    ]
    figure, picture = against_energy({"": markers}, "Test accuracy, %"), io.BytesIO()
    figure.supxlabel(textwrap.fill(f"For one image. {note}", 110), size=7, parse_math=False)
    figure.savefig(picture, format="png", dpi=130)
    return picture.getvalue()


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
            scores |= {"energy_nJ": 1e9 * outcome.cost["energy"]} if outcome.cost.get("energy") else {}
            with open_writer(folder / outcome.folder.name) as writer:
                writer.add_hparams(settings | {"seed": outcome.trial.experiment.seed}, scores, run_name=".")


def _field(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return "" if value is None else show(value)
