"""The computation of one experiment, an epoch at a time. It touches no files."""

from __future__ import annotations

import copy
import functools
import hashlib
import math
import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import analognn
from analognn._progress import tqdm
from analognn.experiment import chips, loop, start
from analognn.experiment.checkpoint import Checkpoint, restore
from analognn.experiment.config import Experiment, TrainingTable
from analognn.experiment.data import split
from analognn.experiment.distributed import Team
from analognn.experiment.errors import ExperimentError, RunStopped, blaming_model
from analognn.experiment.models import build_model
from analognn.experiment.recipe.coach import Coach

_BUILD, _ORDER, _TRAIN, _CALIBRATE, _TEST, ANALYSE, _HAND_OVER = range(7)


class Trainer:
    """`net` is the network on its hardware, which is tested after each epoch. `coach` says what is trained, and how."""

    def __init__(self, experiment: Experiment, data: split.Data, team: Team) -> None:
        self.experiment, self.team, self.settings = experiment, team, experiment.training
        self.data = data = replace(
            data,
            train=data.train.subset(experiment.data.train_images),
            test=data.test.subset(experiment.data.test_images),
        )
        if min(self.settings.batch_size, len(data.train)) < team.size:
            raise ExperimentError(
                f"A batch of {min(self.settings.batch_size, len(data.train))} cannot be shared among "
                f"{team.size} processes. Raise training.batch_size, or start fewer."
            )
        self.history: list[dict[str, float]] = []
        self.facts = _facts(data)
        self.reseed(_BUILD)
        options = experiment.model.model_extra or {}
        name, example = experiment.model.name, data.example.to(team.device)
        with blaming_model(f'The model "{name}" cannot be built'):
            model = build_model(name, data.shape, len(data.classes), **options).to(team.device)
        _check_fit(model, example, len(data.classes), name)
        self._try_single_images(model, example[:1])
        settings, recipe = self.settings, experiment.recipe()
        has_start, is_aware = settings.start_from is not None, settings.hardware_aware
        enough = experiment.choices().get("initial_rms")
        is_widened = enough is not None and recipe.initial_rms >= enough.value
        will_change = has_start or not is_aware or recipe.digital_epochs > 0 or is_widened
        with blaming_model(f'The model "{name}" cannot be put on "{experiment.hardware.name}"'):
            self.net = chips.convert(model, experiment.hardware, example, experiment.seed, quiet=will_change)
        self.net.to(team.device)
        chips.set_age(self.net, experiment.hardware)  # an impossible age is refused now, not after an epoch
        self.coach = Coach(self.net, recipe, data.train, settings.epochs, settings.batch_size, has_start, is_aware)
        self.optimizer = _optimizer(self.net if is_aware else model, settings)
        self._parallel = functools.lru_cache(maxsize=1)(team.wrap)

    def load_start(self) -> None:
        """Only a run that has no checkpoint yet needs the file."""
        if (path := self.settings.start_from) is not None:
            start.load(self.coach.model, self.team.first(lambda: start.weights(path)))

    def _batch_sizes(self, training: bool) -> list[int]:
        """Of the batches that any of the processes gets."""
        size, ranks = self.settings.batch_size, range(self.team.size)
        if training:
            batches = loop.cut(torch.arange(len(self.data.train)), size, least=2 * self.team.size)
            return sorted({len(rows[rank :: self.team.size]) for rows in (batches[0], batches[-1]) for rank in ranks})
        shares = (len(self.data.test.shard(rank, self.team.size)) for rank in ranks)
        return sorted({count for share in shares for count in (min(share, size), share % size)} - {0})

    def _running_model(self, training: bool) -> AbstractContextManager[None]:
        sizes, stage = self._batch_sizes(training), "training" if training else "evaluation"
        shapes = " or ".join(str((size, *self.data.shape)) for size in sizes)
        advice = f"training.batch_size = {self.settings.batch_size} makes a batch of one image: try another size."
        failure = f'The model "{self.experiment.model.name}" fails in {stage}, on a batch of shape {shapes}'
        return blaming_model(failure, advice if 1 in sizes else "")

    def _try_single_images(self, model: nn.Module, image: Tensor) -> None:
        """Batch normalisation and `squeeze()` fail on a batch of one. Find out before anything is written."""
        for training in (mode for mode in (True, False) if 1 in self._batch_sizes(mode)):
            with self._running_model(training), loop.evaluating(model):
                state = copy.deepcopy(model.state_dict())
                model.train(training)(image).argmax(1)
                model.load_state_dict(state)

    def reseed(self, stage: int, rank: int = 0) -> None:
        """Each stage of each epoch has its own seed. So a resumed run draws what an unbroken one does."""
        seed = self._seed(stage, rank)
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _seed(self, stage: int, rank: int = 0) -> int:
        sequence = np.random.SeedSequence(self.experiment.seed, spawn_key=(len(self.history), stage, rank))
        return int(sequence.generate_state(1, np.uint64)[0])

    def epoch(self, *, progress: bool) -> dict[str, float]:
        started, done, epochs = time.perf_counter(), len(self.history), self.settings.epochs
        order = torch.randperm(len(self.data.train), generator=torch.Generator().manual_seed(self._seed(_ORDER)))
        batches = loop.cut(order, self.settings.batch_size, least=2 * self.team.size)
        decay = loop.cosine if self.settings.schedule == "cosine" else lambda _: 1.0
        coach, trainee = self.coach, self.coach.trainee(done)
        rates = coach.rates(done, len(batches), self.settings.lr, decay)
        if done == coach.recipe.digital_epochs:
            self.reseed(_HAND_OVER)
            if done and trainee is not coach.model and not coach.has_start:
                # Unset the ranges of the last test. The narrower ones that training finds stand up better to drift.
                self.net.load_state_dict(coach.model.state_dict())
            with self._running_model(training=False):
                coach.hand_over()
        self.reseed(_TRAIN, self.team.rank)
        bar = tqdm(batches, desc=f"epoch {done + 1}/{epochs}", leave=False, disable=None if progress else True)
        with bar, self._running_model(training=True), coach.gradients():
            parallel, objective = self._parallel(trainee), coach.objective(done)
            train = loop.train_epoch(parallel, self._load(bar), self.optimizer, rates, self.team.all_finite, objective)
        train = self.team.total(train)
        self._deploy(trainee)
        test = self.test(self.net)
        if not (math.isfinite(test.loss) and all(p.isfinite().all() for p in trainee.parameters())):
            raise RunStopped("The weights or the test loss turned NaN or infinite. Try a lower learning rate.")
        self.history.append(
            {
                "epoch": done + 1,
                "train_loss": train.loss,
                "train_accuracy": train.accuracy,
                "train_images": train.images,
                "test_loss": test.loss,
                "test_accuracy": test.accuracy,
                "test_images": test.images,
                "lr": self.optimizer.param_groups[0]["lr"],
                "seconds": time.perf_counter() - started,
            }
        )
        return self.history[-1]

    def test(self, net: nn.Module) -> loop.Tally:
        self.reseed(_TEST, self.team.rank)
        return self.measure(net)

    def measure(self, net: nn.Module) -> loop.Tally:
        share = self.data.test.shard(self.team.rank, self.team.size)
        with self._running_model(training=False):
            tally = loop.measure(net, share, self.settings.batch_size, self.coach.recipe.logit_scale)
        return self.team.total(tally)

    def _load(self, batches: tqdm[Tensor]) -> Iterator[tuple[Tensor, Tensor, float]]:
        for rows in batches:
            mine = rows[self.team.rank :: self.team.size]
            x, y = self.data.train[mine]
            if self.experiment.data.shift:
                x = split.shift(x, self.experiment.data.shift)
            if self.experiment.data.flip:
                x = split.flip(x)
            # DDP averages over processes. The weight makes that the average over images when their shares differ.
            yield x, y, len(mine) * self.team.size / len(rows)

    def _deploy(self, trainee: nn.Module) -> None:
        """Put this epoch's weights on the chip that will be tested."""
        self.team.share_state(trainee)
        hardware = self.experiment.hardware
        if trainee is not self.net:
            self.reseed(_CALIBRATE)
            with blaming_model(f'The model "{self.experiment.model.name}" fails in calibration'):
                self.coach.calibrate()
        chips.program(self.net, hardware, self.experiment.seed)
        chips.set_age(self.net, hardware)

    def checkpoint(self) -> Checkpoint:
        states = self.net.state_dict(), self.optimizer.state_dict()
        teacher = None if self.coach.teacher is None else self.coach.teacher.state_dict()
        return Checkpoint(self.experiment.table(), self.facts, self.history, *states, teacher)

    def resume(self, saved: Checkpoint) -> None:
        if changed := [key for key, value in self.facts.items() if saved.data.get(key) != value]:
            raise ExperimentError(
                f"The data is not what this run began with (its {changed[0]} differs). Restore it, or start a new run."
            )
        restore(self.net, saved.network)
        if saved.teacher is not None:
            self.coach.keep_teacher(saved.teacher)
        if len(saved.optimizer["param_groups"]) < len(self.optimizer.param_groups):  # it began with decaying ranges
            self.optimizer = _optimizer(self.net, self.settings, decays_ranges=True)
        self.optimizer.load_state_dict(saved.optimizer)
        self.history = saved.history


def _facts(data: split.Data) -> dict[str, Any]:
    """What a checkpoint remembers of the data. The fingerprint covers a sample: enough to notice another set."""
    digest = hashlib.sha256()
    for part in (data.train, data.test):
        for tensor in part.subset(64)[:]:
            digest.update(tensor.mul(127).round().short().numpy().tobytes())
    return {
        "name": data.name,
        "shape": list(data.shape),
        "classes": list(data.classes),
        "size": [len(data.train), len(data.test)],
        "fingerprint": digest.hexdigest()[:16],
    }


def _check_fit(model: nn.Module, example: Tensor, classes: int, name: str) -> None:
    """Try a batch now, so that a model that does not suit the data is refused before anything is written."""
    advice = 'A factory is told both if it has parameters named "shape" and "classes".'
    failure = f'The model "{name}" fails on a batch of shape {tuple(example.shape)}'
    with blaming_model(failure, advice), loop.evaluating(model):
        output = model(example)
    if not (
        isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(example) and output.shape[1] >= classes
    ):
        got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ExperimentError(
            f'The model "{name}" returns {got} for a batch of shape {tuple(example.shape)}, '
            f"but must return scores of shape {(len(example), classes)}. {advice}"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ExperimentError(f'The model "{name}" has no parameters to train.')


def _optimizer(net: nn.Module, settings: TrainingTable, decays_ranges: bool = False) -> torch.optim.Optimizer:
    """Weight decay would narrow the input ranges until they clip, so they get a group without it."""
    ranges = [module.limit for module in net.modules() if isinstance(module, analognn.hardware.InputRange)]
    groups: list[dict[str, Any]] = [{"params": list(net.parameters())}]
    if ranges and settings.weight_decay and not decays_ranges:
        others = [parameter for parameter in net.parameters() if parameter not in set(ranges)]
        groups = [{"params": others}, {"params": ranges, "weight_decay": 0.0}]
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, **common)
    kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    return kind(groups, betas=(settings.momentum, 0.999), **common)
