"""Train PyTorch models for noisy, coarse, drifting analog hardware."""

import importlib
from typing import TYPE_CHECKING, Any

from analognn import _moved

if TYPE_CHECKING:
    from analognn import analysis, experiment, hardware, kernels, nn, precision
    from analognn import remote as remote  # not in __all__, since it needs an extra
    from analognn.analysis import explain, write_tensorboard
    from analognn.graph import (
        INPUT,
        OUTPUT,
        Gradients,
        GraphError,
        Network,
        after,
        before,
        between,
        convert,
        from_graph,
        grad,
        noise_key,
        on_chip,
        param,
        record,
    )
    from analognn.saving import load, save

_moved.install()

__version__ = "0.1.0"
__all__ = [
    "INPUT",
    "OUTPUT",
    "Gradients",
    "GraphError",
    "Network",
    "after",
    "analysis",
    "before",
    "between",
    "convert",
    "experiment",
    "explain",
    "from_graph",
    "grad",
    "hardware",
    "kernels",
    "load",
    "nn",
    "noise_key",
    "on_chip",
    "param",
    "precision",
    "record",
    "save",
    "write_tensorboard",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can show its help or reject a flag without waiting for torch.
    if name in ("analysis", "experiment", "graph", "hardware", "kernels", "nn", "precision", "remote"):
        return importlib.import_module(f"analognn.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'analognn' has no attribute {name!r}")
    home = {"explain": "analysis", "write_tensorboard": "analysis", "save": "saving", "load": "saving"}.get(
        name, "graph"
    )
    globals()[name] = getattr(importlib.import_module(f"analognn.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
