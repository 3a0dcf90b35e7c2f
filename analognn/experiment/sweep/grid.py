"""A sweep file: an experiment, the settings to vary, and the seeds."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analognn.experiment import chips, config, tomlfile
from analognn.experiment.config import Experiment
from analognn.experiment.errors import ExperimentError
from analognn.experiment.recipe.choice import SETTINGS

MAX_TRIALS = 10_000
# Left out of a digest, so that it names the same trial as in folders that were written without these settings.
_IDLE = {f"training.{name}": value for name, value in SETTINGS.items()} | {
    "hardware.train_age": "off",
    "hardware.input_range": "static",
    **{f"hardware.{name}": "off" for name in ("wires", "weight_bits", "on_off_ratio", "pass_bits", "adc")},
    **{f"hardware.{name}": False for name in ("bound_management", "correction", "loss_db")},
    "hardware.slices": 1,
    "hardware.mapping": "differential",
    "hardware.accumulate": "analog",
}
_IDLE_IN_OPTICS = _IDLE | {f"hardware.{name}": "off" for name in chips.CONVERTERS}


@dataclass(frozen=True)
class Trial:
    point: dict[str, Any]  # the value on each axis
    experiment: Experiment
    with_fixed_recipe: Experiment | None = None  # the same, unless the sweep leaves a recipe to be chosen

    @property
    def digest(self) -> str:
        """Of every setting that decides the result, so that an edited sweep never reuses a stale trial."""
        identity = self.experiment.identity().items()
        idle = _IDLE_IN_OPTICS if self.experiment.hardware.name in chips.PHOTONIC else _IDLE
        used = {key: value for key, value in identity if key not in idle or value != idle[key]}
        settings = json.dumps(used, sort_keys=True, default=str)
        return hashlib.sha256(settings.encode()).hexdigest()[:12]

    @property
    def label(self) -> str:
        settings = [f"{key.rpartition('.')[2]}={show(value)}" for key, value in self.point.items()]
        return " ".join([*settings, f"seed={self.experiment.seed}"])

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^A-Za-z0-9=.+-]+", "_", self.label)[-100:] + "_" + self.digest


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[Any]]
    trials: list[Trial]

    def as_begun(self, digests: Collection[str]) -> Grid:
        """With the fixed recipe throughout if trials that exist have it, so that one table does not mix two."""
        fixed = [Trial(trial.point, trial.with_fixed_recipe or trial.experiment) for trial in self.trials]
        pairs = [(new.digest, old.digest) for new, old in zip(self.trials, fixed, strict=True)]
        has_new, has_old = (any(pair[at] in digests for pair in pairs if pair[0] != pair[1]) for at in (0, 1))
        return Grid(self.axes, fixed) if has_old and not has_new else self


def show(value: Any) -> str:
    """A setting as TOML spells it, less the quotes."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def read(path: Path, data_dir: str | None = None) -> Grid:
    """Every trial is checked here, so that a slip in the last one does not show up hours later."""
    base = config.read(path)
    grid = base.pop("grid", None)
    if not isinstance(grid, dict):
        raise ExperimentError(f"{path} has no [grid] table. Add one, with lines such as hardware.precision = [4, 16].")
    axes = {
        f"{key}.name" if key in config.NAMED_TABLES else key: value for key, value in tomlfile.flatten(grid).items()
    }
    if "seed" in base:
        base["seed"] = [base["seed"]]
    given = [table.pop(key) for table in (base, axes) for key in ("seeds", "seed") if key in table]
    if len(given) > 1:
        raise ExperimentError(f"{path} gives its seeds twice. Keep one line at the top, such as seeds = [0, 1, 2].")
    seeds = given[0] if given else [0]
    for key, values in {**axes, "seeds": seeds}.items():
        if not isinstance(values, list) or not values:
            raise ExperimentError(f"{path}: {key} = {values!r} must be a list of the values to try, such as [0, 1].")
    if (count := len(seeds) * math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise ExperimentError(f"{path} has {count:,} trials, and a sweep takes up to {MAX_TRIALS:,}. Split it.")

    trials: dict[str, Trial] = {}
    # Seeds vary slowest, so a sweep that is stopped early has covered the whole grid.
    for seed, *values in itertools.product(seeds, *axes.values()):
        point = dict(zip(axes, values, strict=True))
        table = tomlfile.put({"analysis": False, **base, "seed": seed}, point)
        try:
            table, _ = config.override(config.anchor(table, path.parent), {"data.dir": data_dir} if data_dir else {})
            trial = Trial(point, config.resolve(table), config.resolve_as_fixed(table))
        except ExperimentError as error:
            where = ", ".join(f"{key} = {show(value)}" for key, value in {**point, "seed": seed}.items())
            raise ExperimentError(f"{path}, in the trial with {where}: {error}") from error
        if (twin := trials.setdefault(trial.digest, trial)) is not trial:
            raise ExperimentError(f"{path}: the trials {twin.label} and {trial.label} are the same. Remove the repeat.")
    return Grid(axes, list(trials.values()))
