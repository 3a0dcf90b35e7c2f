"""A finished run's accuracy on several chips, at several ages."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from analognn import hardware
from analognn.experiment import chips
from analognn.experiment.trainer import Trainer

_UNITS = ("year", 365 * 86_400), ("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)


def measure(trainer: Trainer, *, progress: bool) -> list[dict[str, Any]]:
    """A row for each age. The first chip is the run's own."""
    experiment = trainer.experiment
    if experiment.hardware.name == "digital" or not experiment.evaluation.chips:
        return []
    seeds = [(experiment.seed + number) % 2**63 for number in range(experiment.evaluation.chips)]
    ages = chips.ages_to_test(experiment.hardware, experiment.evaluation.ages)
    found = hardware.evaluate_chips(
        trainer.net, lambda net: trainer.measure(net).accuracy, chips=seeds, ages=ages, progress=progress
    )
    rows = []
    for age in dict.fromkeys(row["age"] for row in found):
        values = [row["value"] for row in found if row["age"] == age]
        spread = {"std": statistics.stdev(values) if len(values) > 1 else None, "min": min(values), "max": max(values)}
        mean = {"age": age, "age_text": _in_words(age), "mean": statistics.fmean(values)}
        rows.append(mean | spread | {"seeds": seeds, "accuracies": values})
    return rows


def table(rows: Sequence[dict[str, Any]]) -> str:
    keys = "mean", "std", "min", "max"
    lines = [[row["age_text"], *("–" if row[key] is None else f"{row[key]:.2%}" for key in keys)] for row in rows]
    count = len(rows[0]["seeds"])
    heading = f"On {count} chip{'s' * (count > 1)}"
    return tabulate(lines, [heading, "mean", "std", "worst", "best"], disable_numparse=True)


def _in_words(age: float | None) -> str:
    if not age:
        return "new"
    unit, count = next(((unit, age / size) for unit, size in _UNITS if age % size == 0), ("second", age))
    return f"{count:.12g} {unit}{'s' * (count != 1)}"
