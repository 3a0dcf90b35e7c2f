"""The web page of a run. It is made from the run's JSON files alone, so it needs no data and runs no model."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from analognn.analysis.drawing.page import render
from analognn.experiment import storage
from analognn.experiment.errors import ExperimentError
from analognn.hardware import Cost

MAX_BYTES = 2**28


def write_report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    say: Callable[[str], None] = lambda line: None,
) -> Path:
    """Write one web page for a run, with its curves, its cost, its layers, their sensitivity and both graphs.

    The page is made from the run's JSON files, so it needs no data and runs no model.

    Args:
        folder: The folder that `analognn train` wrote. The run must have finished an epoch.
        out: The file to write, whose name ends in .html or .htm. The default is `report.html` in the run's folder.
        say: Called with each line of a short summary. Pass `print` to see them.

    Returns:
        The path of the page.

    Raises:
        ExperimentError: The folder holds no run, its files are damaged or from a newer release, or `out` has another
            ending.
        OSError: The page cannot be written.

    Example:
        After `analognn train --out run`:

        >>> ann.experiment.write_report("run").name  # doctest: +SKIP
        'report.html'
    """
    folder = Path(folder)
    if not (folder / storage.METRICS).is_file():
        raise ExperimentError(
            f"{folder} holds no {storage.METRICS}. Give the folder of a run that has finished an epoch; "
            "for a sweep, one of those in its trials folder."
        )
    path = folder / storage.REPORT if out is None else Path(out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ExperimentError(f"The report would be written to {path}. Give a name that ends in .html.")
    run = read_json(folder / storage.METRICS)
    found = read_json(folder / storage.ANALYSIS) if (folder / storage.ANALYSIS).exists() else {}
    if isinstance(version := found.get("format"), int) and version > storage.ANALYSIS_FORMAT:
        raise ExperimentError(f"{folder / storage.ANALYSIS} has the newer format {version}. Upgrade analognn.")
    try:
        notes = _notes(run, found)
        verdicts = [found[name]["verdict"] for name in ("ranking", "layers") if found.get(name)]
        parts = {name: found.get(name) for name in ("step", "layers", "ranking")}
        cost = Cost.from_dict(run["cost"]) if run.get("cost") else None
        page = render(folder.resolve().name, run=run, notes=notes, cost=cost, **parts)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, TemplateError) as error:
        raise ExperimentError(
            f"{storage.METRICS} or {storage.ANALYSIS} in {folder} is not as analognn wrote it "
            f"({type(error).__name__}: {error}). Restore it from a copy."
        ) from error
    storage.write(path, page.encode())
    for line in (*notes, *verdicts):
        say(line)
    return path


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ExperimentError(f"{path} is over 256 MiB, which is the most that is read.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ExperimentError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise ExperimentError(f"{path} holds no JSON object. Restore it from a copy.")
    return content


def _notes(run: dict[str, Any], found: dict[str, Any]) -> list[str]:
    if not found:
        return ["This run has only its curves. For the layers and the graphs, train with analysis = true."]
    if "failure" in found:
        return [str(found["failure"])]
    if not run["finished"]:
        return [f"The layers are as they were after epoch {found['epoch']}. The sensitivity comes when the run ends."]
    return []
