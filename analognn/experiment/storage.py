"""A run's folder: what it holds, who may write there, and writes that a kill cannot tear."""

from __future__ import annotations

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from analognn import __version__
from analognn._files import write
from analognn.experiment.errors import ExperimentError

EXPERIMENT = "experiment.toml"
METRICS = "metrics.json"
ANALYSIS = "analysis.json"
ANALYSIS_FORMAT = 1
REPORT = "report.html"
VERSIONS = "versions.json"
CHECKPOINT = "checkpoint.pt"
PREVIOUS = "checkpoint.previous.pt"
LOCK_WAIT_SECONDS = 5.0  # a killed process may take a moment to let go


def write_json(path: Path, value: Any) -> None:
    write(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (EXPERIMENT, METRICS, CHECKPOINT, PREVIOUS))


def finished_metrics(folder: Path) -> dict[str, Any] | None:
    """The metrics of a finished run. Damaged ones count as unfinished: resuming writes them again."""
    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except (OSError, ValueError):
        return None
    return metrics if isinstance(metrics, dict) and metrics.get("finished") is True else None


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock when a process dies."""
    lock = FileLock(folder / ".lock", timeout=LOCK_WAIT_SECONDS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ExperimentError(f"Another process is writing to {folder}. Wait for it, or give another --out.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise ExperimentError(
            f"{folder} is no folder that can be written ({error.strerror}). Give another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


def versions() -> dict[str, str]:
    found = {"analognn": __version__, "python": platform.python_version(), "platform": platform.platform()}
    for package in ("torch", "torchvision", "numpy", "numba", "triton", "networkx", "pillow"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
