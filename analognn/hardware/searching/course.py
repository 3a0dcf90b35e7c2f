"""`search`, from its checks to the final scoring."""

from __future__ import annotations

import math
import numbers
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from torch import Tensor

from analognn.graph import Network, converted_layers
from analognn.graph.introspect import display, flatten, generators_restored, key_in_force, planner_of, warn
from analognn.hardware.costs.meter import checked_technology
from analognn.hardware.crossbar.circuit.measured import refuse_measured
from analognn.hardware.deployment.calibrate import checked_calibration
from analognn.hardware.fingerprint import fingerprint_of
from analognn.hardware.layer import QUANTILE
from analognn.hardware.searching import openings
from analognn.hardware.searching.front import Front, unbeaten
from analognn.hardware.searching.ranking import LayerCost, rank
from analognn.hardware.searching.scoring import Scorer
from analognn.hardware.searching.space import Candidate, SearchSpace, checked_values
from analognn.hardware.searching.study import TrialLog, quiet_optuna
from analognn.hardware.targets import conversions_of
from analognn.hardware.technology import Technology


def search(
    net: Network,
    metric: Callable[[Network], Any],
    args: Any,
    space: Mapping[str, Iterable[Any]],
    *,
    trials: int,
    technology: Technology | None = None,
    kwargs: dict[str, Any] | None = None,
    batches: Iterable[Any] | None = None,
    quantile: float = QUANTILE,
    adc: bool | None = None,
    digital: bool = True,
    chips: int = 3,
    storage: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Front:
    """Find settings for each layer that give the best metric for their energy. It needs the extra `search`.

    The uniform settings are tried first. Then the layers are ranked as by `sensitivity`, and the sensitive ones get
    better settings or stay digital. Optuna proposes the rest. Each candidate is ranged again, as by `calibrate`, and
    scored at the network's present seed and age. The best are then scored again on other chips, with fresh noise.
    The network and torch's generator are left as they were, and nothing is trained.

    Args:
        net: A converted network.
        metric: A function from a network to one number, where higher is better, so negate a loss. It must call the
            network that it is given, which is a copy. It runs in evaluation mode, without gradients.
        args: The input of the call whose energy counts, as for `cost`.
        space: The values that each setting may take in each layer, such as `{"adc_bits": [4, 6, 8]}`.
        trials: The number of candidates. The ranking adds two runs of the metric for each layer, and the final
            scoring adds `chips` runs for each point.
        technology: The circuits' constants, as for `cost`.
        kwargs: The keyword arguments of the call.
        batches: Typical inputs, from which the ranges are set, as for `calibrate`. None uses the call itself.
        quantile: The share of a layer's inputs that are to lie within its range.
        adc: Whether each candidate's ADC ranges are fitted too. None does that if `calibrate` has fitted the network's.
        digital: Whether a layer may stay digital, at the technology's allowance.
        chips: The number of other chips for the final scoring.
        storage: A file that keeps each trial. If it exists, the search goes on until it holds `trials` in all.
        seed: Of the sampler.
        progress: Whether to show a progress bar.

    Returns:
        A `Front`, which prints as a table. It is a list with a `DesignPoint` for each design, the cheapest first. Each
        has its `metric`, `energy` and `settings`, and the methods `apply(net)` and `save(path)`.

    Raises:
        ImportError: Optuna is not installed.
        TypeError: An argument is of the wrong type, or the metric does not return one number.
        ValueError: No chip has a setting of the space, a layer cannot take one of its values, the metric calls the
            original network or is never finite, or `storage` holds another search.
        GraphError: A layer has no cost model, or holds measured conductances.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> def metric(net):
        ...     return -(net(x) - model(x)).norm()
        >>> front = ann.hardware.search(net, metric, x, {"adc_bits": [4, 6, 8]}, trials=5, progress=False)
        >>> net = front[-1].apply(net)
    """
    from analognn._progress import tqdm

    planner_of(net).follow_model()
    conversions_of(net, "search")
    refuse_measured(net.modules(), "search", "programs simulated ones for each candidate")
    technology, values = checked_technology(technology), checked_values(space)
    for name, count, least in ("trials", trials, 1), ("chips", chips, 1), ("seed", seed, 0):
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < least:
            raise (ValueError if type(count) is int else TypeError)(
                f"{name} is {count!r}. Give a whole number from {least}."
            )
    if not callable(metric):
        raise TypeError(f"metric is a {type(metric).__name__}. Give a function from a network to one number.")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(f"batches is one {type(batches).__name__}. Pass [batch].")
    if isinstance(storage, str) and "://" in storage:
        raise ValueError(f'storage is {storage!r}. Give the path of a file, such as "search.log", and no database.')
    batches = None if batches is None else list(batches)
    if adc and "out_bound" in values:
        raise ValueError('adc=True would replace the "out_bound" of the space. Leave one of them out.')
    is_fitted = any(getattr(layer.module, "has_fitted_adc", False) for layer in converted_layers(net))
    calibration = checked_calibration(quantile, is_fitted and "out_bound" not in values if adc is None else adc)

    bar = tqdm(total=trials, desc="search", unit="score", disable=not progress)
    with quiet_optuna() as optuna, bar, generators_restored(), key_in_force(None):
        scorer = Scorer(net, metric, (args, kwargs), batches, technology)
        scorer.calibration = calibration
        # These two refuse a chip without a cost model and a bad space, before the metric has run.
        scorer.cost()
        SearchSpace(scorer.net, values, digital)
        (first,) = scorer.on_chips([scorer.seed], with_cost=False)  # it may reach layers that have never run
        scorer.space = SearchSpace(scorer.net, values, digital)
        others = tuple((scorer.seed + 1 + number) % 2**63 for number in range(chips))
        identity = _identity(net, scorer, (args, kwargs, batches)) | {"technology": technology.to_dict()}
        log = TrialLog(optuna, scorer.space, identity, None if storage is None else Path(storage).expanduser())
        _check_metric(log, first["metric"], storage)
        original, _ = scorer.point(others)
        ranking = _Course(scorer, log, int(trials), bar).run(int(seed))

        if doubt := _doubt_about_direction(log, scorer.space, ranking):
            warn(doubt)
            scorer.notes.append(doubt)

        uniform = log.front(set(scorer.space.uniform()))
        finalists = dict.fromkeys([*log.front(), *uniform])
        bar.total, points, assumed = bar.n + len(finalists), {}, {}
        bar.set_description("final scoring")
        for candidate in finalists:
            scorer.set(candidate)
            points[candidate], assumed[candidate] = scorer.point(others)
            bar.update()
    best, plain = (tuple(points[one] for one in unbeaten(some, points.__getitem__)) for some in (points, uniform))
    if not best:
        raise ValueError("No candidate has a finite metric and energy. Check that the metric works on this network.")
    about = defaultdict[str, list[str]](list)
    for number, candidate in enumerate(unbeaten(points, points.__getitem__)):
        for note in assumed[candidate]:
            about[note].append(str(number))
    notes = (
        *scorer.notes,
        *(f"Point {', '.join(at)}: {note}" if len(at) < len(best) else note for note, at in about.items()),
    )
    return Front(best, plain, original, ranking, len(log.scores), others, technology, notes)


class _Course:
    """The order of the trials. What the log has already is passed by, so the same code resumes a search."""

    def __init__(self, scorer: Scorer, log: TrialLog, trials: int, bar: Any) -> None:
        self._scorer, self._space, self._log, self._bar = scorer, scorer.space, log, bar
        self._trials = min(trials, self._space.size())
        bar.total = max(self._trials, len(log.scores))
        bar.update(len(log.scores))

    def run(self, seed: int) -> tuple[LayerCost, ...]:
        space, log, ranking = self._space, self._log, tuple[LayerCost, ...]()
        every = space.uniform()
        self._try(openings.spread(every, max(2 * self._trials // 3, 2)) or [tuple(one[-1] for one in space.options)])
        if uniform := log.front(set(every)):
            ranking = self._ranking(uniform[(len(uniform) - 1) // 2])
            costs = {row.layer: 0.0 if math.isnan(row.cost) else row.cost for row in ranking}
            losses = [costs[display(one.name)] for one in space.layers]
            digital = openings.digital_first(uniform[-1], losses) if space.may_be_digital else []
            room = max(2 * (self._trials - len(every)) // 3 - len(digital), 1)
            self._try([*openings.spread(openings.upgrades(uniform, log.scores, losses), room), *digital])
        while len(log.scores) < self._trials and (candidate := log.propose(seed)) is not None:
            self._try([candidate])
        return ranking

    def _try(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if candidate not in self._log.scores and len(self._log.scores) < self._trials:
                self._log.add(candidate, self._scorer.score(candidate))
                self._bar.update()

    def _ranking(self, candidate: Candidate) -> tuple[LayerCost, ...]:
        """In the middle of the uniform front, where the layers lose enough to tell them apart."""
        if (rows := self._log.recall("ranking")) is not None:
            return tuple(LayerCost(*row) for row in rows)
        scorer, names = self._scorer, [one.name for one in self._space.layers]
        scorer.set(candidate)
        self._bar.total += 2 * len(names) + 1

        def score(analog: Collection[str]) -> float:
            scorer.turn_on(analog)
            self._bar.update()
            return scorer.on_chips([scorer.seed], with_cost=False)[0]["metric"]

        ranking = rank(names, score, self._log.scores[candidate].metric)[1]
        self._log.remember("ranking", list(map(astuple, ranking)))
        return ranking


def _doubt_about_direction(log: TrialLog, space: SearchSpace, ranking: Sequence[LayerCost]) -> str:
    """A loss that is given as the metric makes the worst design the best."""
    tried = sorted((log.scores[one] for one in space.uniform() if one in log.scores), key=lambda score: score.energy)
    gains_from_errors = sum(row.cost for row in ranking if not math.isnan(row.cost)) < 0
    if not (gains_from_errors and tried[0].metric >= tried[-1].metric):
        return ""
    return (
        f"The metric is higher on the chip than with digital layers, and is {tried[0].metric:.4g} for the cheapest "
        f"uniform setting against {tried[-1].metric:.4g} for the dearest. search takes higher as better, so for a loss "
        "or an error return its negative. If higher is better, the metric is too noisy to tell the designs apart: "
        "give it more data."
    )


def _identity(net: Network, scorer: Scorer, inputs: Any) -> dict[str, Any]:
    """What must be the same for a stored search to go on."""
    layers = [layer for one in scorer.space.layers for layer in one.layers]
    return {
        "space": repr((scorer.space.values, scorer.space.may_be_digital)),
        "chips": [f"{layer.name}: {getattr(layer.module, 'hardware', None)!r}" for layer in layers]
        if all(hasattr(layer.hardware, "to_dict") for layer in layers)
        else [layer.name for layer in layers],
        "seed or age": [scorer.seed, scorer.age],
        "weights": [fingerprint_of(one.detach().to_dense()) for one in net.source.parameters()],
        "input": [fingerprint_of(one.to_dense()) for one in flatten(inputs)[0]],
        "ranging": list(scorer.calibration),
    }


def _check_metric(log: TrialLog, value: float, storage: Any) -> None:
    """A function cannot be compared with the one of an earlier process, but what it gives for the network can."""
    if (before := log.recall("metric")) is None:
        log.remember("metric", value)
    elif not (math.isclose(before, value, rel_tol=1e-3) or (math.isnan(before) and math.isnan(value))):
        raise ValueError(
            f"{storage} holds a search whose metric gave {before:.6g} for this network, and this one gives "
            f"{value:.6g}. Give the same metric and data, or another storage."
        )
