"""The trials of a search as an Optuna study: keeping them in a file, and proposing the next."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from analognn.hardware.searching.front import unbeaten
from analognn.hardware.searching.scoring import Score
from analognn.hardware.searching.space import Candidate, SearchSpace
from analognn.kernels import derive

FORMAT = 1
MAX_BYTES = 2**28
_DIRECTIONS = "maximize", "minimize"  # the metric, and the logarithm of the energy
_PROPOSALS = 8  # that may be known already, before a neighbour of the front is taken instead


@contextmanager
def quiet_optuna() -> Iterator[Any]:
    try:
        import optuna
    except ImportError:
        raise ImportError('search needs Optuna. Install it with: pip install "analognn[search]"') from None
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(level)


class TrialLog:
    """The candidates that have been scored, in order. With a `path`, each is in that file as soon as it is added."""

    def __init__(self, optuna: Any, space: SearchSpace, identity: dict[str, Any], path: Path | None) -> None:
        self._optuna, self._space = optuna, space
        self._study = optuna.create_study(directions=_DIRECTIONS) if path is None else self._opened(path)
        identity = {"format": FORMAT} | identity
        if (began := self.recall("identity")) is None:
            self.remember("identity", identity)
        elif changed := [name for name in identity if began.get(name) != identity[name]]:
            raise ValueError(
                f"{path} holds a search that differs from this one in its {changed[0]}. "
                "Give the same, or another storage."
            )
        self.scores: dict[Candidate, Score] = {}
        for trial in self._study.get_trials(deepcopy=False):
            candidate = tuple(None if one is None else tuple(one) for one in trial.user_attrs["candidate"])
            self.scores[candidate] = Score(*trial.user_attrs["score"])

    def _opened(self, path: Path) -> Any:
        journal = self._optuna.storages.journal
        if path.is_file():
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"{path} is over 256 MiB, which is the most that search reads. Give another storage.")
            with path.open("rb+") as file:
                content = file.read()
                if content and not content.startswith(b'{"op_code"'):
                    raise ValueError(f"{path} exists, and holds no search. Give another storage.")
                file.truncate(content.rfind(b"\n") + 1)  # a kill may have torn the last line
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Optuna's usual lock is a symbolic link, which Windows does not let everyone make.
            backend = journal.JournalFileBackend(str(path), journal.JournalFileOpenLock(str(path)))
            storage = journal.JournalStorage(backend)
        except (ValueError, LookupError, AssertionError) as error:
            raise ValueError(f"{path} is damaged ({error!r:.100}). Delete it, or give another storage.") from None
        return self._optuna.create_study(
            storage=storage, study_name="analognn", directions=_DIRECTIONS, load_if_exists=True
        )

    def recall(self, name: str) -> Any:
        return self._study.user_attrs.get(name)

    def remember(self, name: str, value: Any) -> None:
        self._study.set_user_attr(name, value)

    def add(self, candidate: Candidate, score: Score) -> None:
        self.scores[candidate], trial = score, self._optuna.trial
        is_known = math.isfinite(score.metric) and 0 < score.energy < math.inf
        self._study.add_trial(
            trial.create_trial(
                state=trial.TrialState.COMPLETE if is_known else trial.TrialState.FAIL,
                values=[score.metric, math.log(score.energy)] if is_known else None,
                params=self._parameters(candidate),
                distributions=self._distributions(),
                user_attrs={"candidate": candidate, "score": list(score)},
            )
        )

    def front(self, among: Any = None) -> list[Candidate]:
        return unbeaten((one for one in self.scores if among is None or one in among), self.scores.__getitem__)

    def propose(self, seed: int) -> Candidate | None:
        """A new one, or None if none is left. It follows from the trials so far, so a resumed search goes on alike."""
        seed, optuna = derive(seed, len(self.scores)) % 2**32, self._optuna
        # A study of its own, so that refused proposals stay out of the file.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1)
        study = optuna.create_study(directions=_DIRECTIONS, sampler=sampler)
        study.add_trials(self._study.get_trials(deepcopy=False))
        for _ in range(_PROPOSALS):
            trial = study.ask(self._distributions())
            if (candidate := self._candidate(trial.params)) not in self.scores and self._space.allows(candidate):
                return candidate
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        for near in self.front(), list(self.scores):
            if new := [one for known in near for one in self._space.neighbours(known) if one not in self.scores]:
                return random.Random(seed).choice(new)
        return None

    def _distributions(self) -> dict[str, Any]:
        kinds, found = self._optuna.distributions, {}
        for one in self._space.layers:
            if self._space.may_be_digital:
                found[f"{one.name}: digital"] = kinds.CategoricalDistribution([False, True])
            for name in one.settings:
                values = self._space.values[name]
                is_ordered = all(type(value) in (int, float) for value in values)
                found[f"{one.name}: number of {name}"] = (
                    kinds.IntDistribution(0, len(values) - 1)
                    if is_ordered
                    else kinds.CategoricalDistribution(range(len(values)))
                )
        return found

    def _parameters(self, candidate: Candidate) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for one, option, allowed in zip(self._space.layers, candidate, self._space.options, strict=True):
            if self._space.may_be_digital:
                found[f"{one.name}: digital"] = option is None
            numbers = zip(self._space.values, allowed[-1] if option is None else option, strict=True)
            found |= {f"{one.name}: number of {name}": at for name, at in numbers if name in one.settings}
        return found

    def _candidate(self, parameters: dict[str, Any]) -> Candidate:
        return tuple(
            None
            if parameters.get(f"{one.name}: digital")
            else tuple(parameters.get(f"{one.name}: number of {name}", 0) for name in self._space.values)
            for one in self._space.layers
        )
