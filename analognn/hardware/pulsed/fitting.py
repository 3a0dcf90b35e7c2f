"""Fitting runs of equal pulses. In each direction, a pulse takes the conductance g to `ratio * g + offset`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

_LEAST_POINTS = 4  # of a run
_CLEARLY = 0.7  # the share of the squared error that a fit with a rail must get below
_RETREAT = 0.3  # the share of the window by which the conductance must fall back, for a turn to count


class Law(NamedTuple):
    ratio: float
    offset: float

    def change(self, conductance: float) -> float:
        return (self.ratio - 1) * conductance + self.offset

    def after(self, start: np.ndarray | float, pulses: np.ndarray) -> np.ndarray:
        kept = self.ratio**pulses
        return start * kept + self.offset * (pulses if self.ratio == 1 else (1 - kept) / (1 - self.ratio))


class Curve(NamedTuple):
    pulses: tuple[int, ...]
    conductances: tuple[float, ...]
    turns: tuple[int, ...]
    starts_up: bool
    start: float  # the fit's first conductance
    laws: tuple[Law, Law]  # up and down
    window: tuple[float, float]  # the lowest and the highest that the fit reaches
    error: float  # rms
    pulse_noise: float  # what each pulse adds for good
    read_noise: float  # what each reading has by itself
    strays: tuple[int, ...]  # the pulses whose readings were left out


def fit_curve(pulses: Sequence[float], conductances: Sequence[float], turns: Sequence[int] | None) -> Curve:
    n, g = _checked(pulses, conductances)
    is_stray = _strays(g)
    strays, n, g = n[is_stray], n[~is_stray], g[~is_stray]
    inner = _find_turns(g) if turns is None else np.searchsorted(n, sorted(turns), "right") - 1
    runs = [slice(first, last + 1) for first, last in itertools.pairwise([0, *inner, len(n) - 1])]
    if len(runs) < 2:
        raise ValueError(
            "The conductance goes only one way. Give a run of pulses up and a run down, and go on counting the pulses "
            "through both. If the table has both, give turns=."
        )
    if short := [run for run in runs if run.stop - run.start < _LEAST_POINTS]:
        raise ValueError(
            f"The run from pulse {n[max(short[0].start, 0)]:.0f} has fewer than {_LEAST_POINTS} points. Give turns=, "
            "the pulse numbers inside the table after which the direction changed, or measure longer runs."
        )
    trends = [np.polyfit(n[run] - n[run.start], g[run], 1)[0] for run in runs]
    starts_up = sum(trends[::2]) > sum(trends[1::2])
    sides, signs = (runs[::2], runs[1::2]), (1, -1) if starts_up else (-1, 1)
    (first, first_fits, first_free), (second, second_fits, second_free) = map(partial(_fit_side, n, g), sides, signs)
    fits = np.concatenate([first_fits, second_fits])
    measured = np.concatenate([g[run] for side in sides for run in side])
    steps = [(law, n[run], g[run]) for law, free in ((first, first_free), (second, second_free)) for run in free]
    return Curve(
        tuple(map(int, n)),
        tuple(g.tolist()),
        tuple(int(n[at]) for at in inner),
        bool(starts_up),
        float(first_fits[0]),
        (first, second) if starts_up else (second, first),
        (float(fits.min()), float(fits.max())),
        float(np.sqrt(np.mean((fits - measured) ** 2))),
        *_noises(steps),
        tuple(map(int, strays)),
    )


def _checked(pulses: Sequence[float], conductances: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    n, g = (np.array([float(value) for value in column]) for column in (pulses, conductances))
    if len(n) != len(g) or len(n) < 2 * _LEAST_POINTS - 1:
        raise ValueError(
            f"There are {len(n)} pulse numbers and {len(g)} conductances. Give one of each for every reading, and at "
            f"least {2 * _LEAST_POINTS - 1} readings."
        )
    if not (np.isfinite(n).all() and np.isfinite(g).all()):
        raise ValueError("The table holds NaN or infinity. Remove those readings.")
    if (broken := n[n != n.round()]).size:
        raise ValueError(
            f"The pulse number {broken[0]:g} is not whole. Are the columns swapped? Give the pulse number first, and "
            "then the conductance."
        )
    if (back := np.flatnonzero(np.diff(n) <= 0)).size:
        raise ValueError(f"Pulse {n[back[0] + 1]:g} follows {n[back[0]]:g}. Go on counting through all the runs.")
    return n, g


def _scatter(g: np.ndarray) -> float:
    """The standard deviation of the readings round their course, whatever the few turns do."""
    return float(1.4826 * np.median(np.abs(np.diff(g, 2))) / np.sqrt(6))


def _strays(g: np.ndarray) -> np.ndarray:
    """Single readings that jump away and back, by far more than their neighbours move."""
    changes = np.diff(g)
    jump = np.where(changes[:-1] * changes[1:] < 0, np.minimum(np.abs(changes[:-1]), np.abs(changes[1:])), 0)
    beside = np.abs(np.pad(changes, 1, "reflect"))
    usual = 3 * np.maximum(beside[:-3], beside[3:]) + 8 * _scatter(g) + 0.02 * np.ptp(np.percentile(g, [2, 98]))
    return np.pad(jump > usual, 1)


def _find_turns(g: np.ndarray) -> list[int]:
    """A run has ended when the conductance clearly falls back from its extreme."""
    noise = _scatter(g)
    clear = max(_RETREAT * np.ptp(g), min(6 * noise, 0.6 * np.ptp(g)))
    turns: list[int] = []
    left = np.flatnonzero(np.abs(g - g[0]) > clear)
    start, sign = (left[0], np.sign(g[left[0]] - g[0])) if left.size else (len(g), 1)
    extreme = start
    for at in range(start, len(g)):
        extreme = at if sign * g[at] > sign * g[extreme] else extreme
        if sign * (g[extreme] - g[at]) > clear:
            turns.append(extreme + _knee(sign * g[extreme : at + 1]))
            sign, extreme = -sign, at
    return turns


def _knee(falling: np.ndarray) -> int:
    """Where a plateau ends: the reading that is furthest above a line with half the slope of what follows it."""
    knee, last = 0, len(falling) - 1
    for _ in range(4):
        slope = (falling[knee] - falling[last]) / (last - knee)
        knee = int(np.argmax((falling + slope / 2 * np.arange(last + 1))[:last]))
    return knee


def _fit_side(n: np.ndarray, g: np.ndarray, runs: list[slice], sign: int) -> tuple[Law, np.ndarray, list[slice]]:
    """The law of one direction, what it gives for these runs, and the parts of them in which it holds.

    A device may stop dead at a rail. If that fits clearly better, the law is fitted only to the way there.
    """
    law, fits = _fit_runs(n, g, runs)
    rail = float(np.median(np.concatenate([g[run][-max((run.stop - run.start) // 10, 2) :] for run in runs])))
    near = 2 * _scatter(g) + 1e-6 * np.ptp(g)
    free = [slice(run.start, run.start + int(np.argmax([*(sign * (g[run] - rail) >= -near), True]))) for run in runs]
    if min(run.stop - run.start for run in free) < _LEAST_POINTS:
        return law, fits, runs
    railed, starts = _fit_runs(n, g, free)
    starts = starts[np.cumsum([0, *(run.stop - run.start for run in free[:-1])])]
    with np.errstate(over="ignore", invalid="ignore"):
        courses = np.concatenate(
            [railed.after(one, n[run] - n[run.start]) for one, run in zip(starts, runs, strict=True)]
        )
    clipped, values = sign * np.fmin(sign * courses, sign * rail), np.concatenate([g[run] for run in runs])
    is_better = np.sum((clipped - values) ** 2) < _CLEARLY * np.sum((fits - values) ** 2)
    return (railed, clipped, free) if is_better else (law, fits, runs)


def _fit_runs(n: np.ndarray, g: np.ndarray, runs: list[slice]) -> tuple[Law, np.ndarray]:
    """One law for all these runs, each with a start of its own, and what it gives for their readings."""
    counts = np.concatenate([n[run] - n[run.start] for run in runs])
    values = np.concatenate([g[run] for run in runs])
    owner = np.repeat(np.arange(len(runs)), [run.stop - run.start for run in runs])

    def fitted(rate: float) -> tuple[float, Law, np.ndarray]:
        """For a given ratio, the offset and the starts are linear least squares."""
        ratio = float(np.exp(-rate / counts.max()))
        kept, driven = ratio**counts, Law(ratio, 1.0).after(0.0, counts)

        def without_starts(column: np.ndarray) -> np.ndarray:
            return column - kept * (np.bincount(owner, kept * column) / np.bincount(owner, kept * kept))[owner]

        target, direction = without_starts(values), without_starts(driven)
        offset = float(target @ direction / (direction @ direction))
        misses = target - offset * direction
        return float(misses @ misses), Law(ratio, offset), values - misses

    grid = np.linspace(-2.0, 6.0, 81)  # the rate is its sinh, so that it is fine near zero and reaches 200
    for _ in range(5):
        best = int(np.argmin([fitted(np.sinh(one))[0] for one in grid]))
        chosen, grid = grid[best], np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 21)
    return fitted(np.sinh(chosen))[1:]


def _noises(runs: list[tuple[Law, np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """A reading's own noise is taken back by the next, which shows as a negative covariance of neighbouring errors."""
    errors = [g[1:] - law.after(g[:-1], np.diff(n)) for law, n, g in runs]
    gaps = np.concatenate([np.diff(n) for _, n, _ in runs])
    kept = np.concatenate([law.ratio ** np.diff(n) for law, n, _ in runs])
    variance = np.mean(np.concatenate(errors) ** 2)
    covariance = np.mean(np.concatenate([one[1:] * one[:-1] for one in errors]))
    doubt = variance / np.sqrt(len(gaps))  # of the covariance. What is within twice its doubt counts as none
    read = -covariance / np.mean(kept) if -covariance > 2 * doubt else 0.0
    rest = variance - read * np.mean(1 + kept**2)
    if read and rest < 3 * doubt:
        read, rest = variance / np.mean(1 + kept**2), 0.0
    return float(np.sqrt(rest / gaps.mean())), float(np.sqrt(read))
