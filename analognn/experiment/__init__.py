"""Data, models, a training loop, and whole runs and sweeps described by TOML files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analognn.experiment.checkpoint import load_run
    from analognn.experiment.data.load import load_data
    from analognn.experiment.errors import ExperimentError
    from analognn.experiment.fitting import fit
    from analognn.experiment.loop import evaluate
    from analognn.experiment.models import build_model
    from analognn.experiment.outputs.report import write_report

__all__ = ["ExperimentError", "build_model", "evaluate", "fit", "load_data", "load_run", "write_report"]

_HOMES = {
    "ExperimentError": "errors",
    "build_model": "models",
    "evaluate": "loop",
    "fit": "fitting",
    "load_data": "data.load",
    "load_run": "checkpoint",
    "write_report": "outputs.report",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line can reject a bad flag without waiting for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
