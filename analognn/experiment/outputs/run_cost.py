"""What one image costs on a run's hardware: measured when the run ends, and again for `analognn cost`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from analognn import graph, hardware
from analognn._wording import suggest
from analognn.experiment import checkpoint, config, storage, tomlfile
from analognn.experiment.data.load import load_data
from analognn.experiment.data.split import Split
from analognn.experiment.errors import ExperimentError
from analognn.experiment.outputs.report import read_json
from analognn.hardware import Cost, Technology
from analognn.hardware.targets import evaluating

PRESETS: dict[str, Callable[[], Technology]] = {
    "default": Technology,
    "hermes": Technology.hermes,
    "neurram": Technology.neurram,
}
_IMAGES = 32
_PIXELS = _IMAGES * 32 * 32  # fewer images if they are large


def measure(net: nn.Module, test: Split, technology: Technology | None = None) -> Cost:
    """The mean over some test images. A digital model gets the allowance for its products."""
    count = min(max(_PIXELS // math.prod(test[:1][0].shape[2:]), 2), _IMAGES)
    x = test.subset(count)[:][0].to(next(net.parameters()).device)
    with evaluating(net):
        net = net if any(isinstance(module, graph.Network) for module in net.modules()) else graph.record(net, x)
        return hardware.cost(net, x, technology=technology).per_sample(len(x))


def for_metrics(net: nn.Module, test: Split) -> dict[str, Any] | None:
    """A model that cannot be looked into has still been trained."""
    try:
        return measure(net, test).to_dict()
    except Exception as error:
        warnings.warn(f"The cost of this run could not be estimated: {type(error).__name__}: {error}", stacklevel=1)
        return None


def of_run(folder: Path, technology: str | None, data_dir: str | None, trust_model: bool) -> Cost:
    """The stored cost. For another technology, or a run that has none, its network is loaded and measured."""
    chosen = None if technology is None else _technology(technology)
    if not storage.holds_run(folder):
        raise ExperimentError(
            f"{folder} holds no run. Give a folder that `analognn train` wrote; for a sweep, one of those in its "
            "trials folder."
        )
    stored = read_json(folder / storage.METRICS).get("cost") if (folder / storage.METRICS).is_file() else None
    if stored:
        try:
            repr(found := Cost.from_dict(stored))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ExperimentError(
                f"The cost in {folder / storage.METRICS} is not as analognn wrote it ({error}). "
                "Restore the file from a copy."
            ) from error
        if chosen in (None, found.technology):
            return found
    if (path := checkpoint.latest(folder)) is None:
        raise ExperimentError(f"{folder} holds no checkpoint, so its network cannot be measured. Train the run again.")
    saved = checkpoint.load(path)
    experiment = config.resolve(saved.experiment)
    if ":" in (name := experiment.model.name) and not trust_model:
        raise ExperimentError(f'Measuring {folder} would import and call "{name}". If you trust it, add --trust-model.')
    source: Any = experiment.data
    data = load_data(source.name, data_dir or source.dir, size=source.size, pixels=source.pixels)
    if list(data.shape) != saved.data["shape"]:
        raise ExperimentError(
            f"The run's images had the shape {saved.data['shape']}, and these have {list(data.shape)}. Give the "
            "--data-dir that it was trained with."
        )
    return measure(checkpoint.load_run(path, trust_model=True), data.test.subset(source.test_images), chosen)


def _technology(name: str) -> Technology:
    if name in PRESETS:
        return PRESETS[name]()
    if not name.lower().endswith(".toml"):
        raise ExperimentError(f'--technology "{name}" is unknown. {suggest(name, PRESETS)} Your own is a .toml file.')
    settings = tomlfile.read(Path(name))
    if not isinstance(preset := settings.pop("preset", "default"), str) or preset not in PRESETS:
        raise ExperimentError(f"{name}: preset = {preset!r} is unknown. {suggest(preset, PRESETS)}")
    try:
        return Technology.from_dict(PRESETS[preset]().to_dict() | settings)
    except (TypeError, ValueError) as error:
        raise ExperimentError(f"{name}: {error}") from error
