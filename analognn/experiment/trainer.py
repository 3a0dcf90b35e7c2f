"""The computation of one experiment, an epoch at a time. It touches no files."""

from __future__ import annotations

import copy
import hashlib
import itertools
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
from tqdm.auto import tqdm

import analognn
from analognn.experiment import chips, loop
from analognn.experiment.checkpoint import Checkpoint, restore
from analognn.experiment.config import Experiment, TrainingTable
from analognn.experiment.data import split
from analognn.experiment.distributed import Team
from analognn.experiment.errors import ExperimentError, RunStopped, blaming_model
from analognn.experiment.models import build_model

_CALIBRATION_IMAGES = 1024
_BUILD, _ORDER, _TRAIN, _CALIBRATE, _TEST, ANALYSE = range(6)


class Trainer:
    """`net` is the network on its hardware. `trainee` is the same one, or a digital model that is copied onto it."""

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
        # A copy, because a crossbar would clip the weights of the digital model as they are trained.
        apart = not self.settings.hardware_aware and experiment.hardware.name != "digital"
        with blaming_model(f'The model "{name}" cannot be put on "{experiment.hardware.name}"'):
            self.net = chips.convert(
                copy.deepcopy(model) if apart else model, experiment.hardware, example, experiment.seed
            )
        self.net.to(team.device)
        chips.set_age(self.net, experiment.hardware)  # an impossible age is refused now, not after an epoch
        self.trainee = model if apart else self.net
        self.optimizer = _optimizer(self.trainee, self.settings)
        self.parallel = team.wrap(self.trainee)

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
        steps = itertools.count(done * len(batches))
        rates = (self.settings.lr * decay(step / (epochs * len(batches))) for step in steps)
        self.reseed(_TRAIN, self.team.rank)
        bar = tqdm(batches, desc=f"epoch {done + 1}/{epochs}", leave=False, disable=None if progress else True)
        with bar, self._running_model(training=True):
            train = loop.train_epoch(self.parallel, self._load(bar), self.optimizer, rates, self.team.all_finite)
        train = self.team.total(train)
        self._deploy()
        test = self.test(self.net)
        if not (math.isfinite(test.loss) and all(p.isfinite().all() for p in self.trainee.parameters())):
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
        share = self.data.test.shard(self.team.rank, self.team.size)
        with self._running_model(training=False):
            tally = loop.measure(net, share, self.settings.batch_size)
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

    def _deploy(self) -> None:
        """Put this epoch's weights on the chip that will be tested."""
        self.team.share_state(self.trainee)
        hardware = self.experiment.hardware
        if self.trainee is not self.net:
            self.reseed(_CALIBRATE)
            self.net.load_state_dict(self.trainee.state_dict())
            images = self.data.train.subset(_CALIBRATION_IMAGES)
            batches = [x.to(self.team.device) for x, _ in images.batches(self.settings.batch_size)]
            with blaming_model(f'The model "{self.experiment.model.name}" fails in calibration'):
                analognn.hardware.calibrate(self.net, batches)
        chips.program(self.net, hardware, self.experiment.seed)
        chips.set_age(self.net, hardware)

    def checkpoint(self) -> Checkpoint:
        table = self.experiment.table()
        return Checkpoint(table, self.facts, self.history, self.net.state_dict(), self.optimizer.state_dict())

    def resume(self, saved: Checkpoint) -> None:
        if changed := [key for key, value in self.facts.items() if saved.data.get(key) != value]:
            raise ExperimentError(
                f"The data is not what this run began with (its {changed[0]} differs). Restore it, or start a new run."
            )
        restore(self.net, saved.network)
        if self.trainee is not self.net:
            restore(self.trainee, {key: value for key, value in saved.network.items() if not key.startswith("analog.")})
        if len(saved.optimizer["param_groups"]) == 1:  # a run goes on with the recipe that it began with
            self.optimizer = _optimizer(self.trainee, self.settings, decays_ranges=True)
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
