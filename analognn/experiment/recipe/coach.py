"""Following a recipe, epoch by epoch. `fit` and `analognn train` share this."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn import graph, hardware
from analognn._wording import quoted
from analognn.experiment import loop
from analognn.experiment.data.split import Split
from analognn.experiment.recipe.choice import Recipe
from analognn.graph.introspect import warn
from analognn.hardware.deployment.calibrate import set_ranges

_CALIBRATION_IMAGES = 1024
_TRIAL_IMAGES = 512  # to tell whether a network has learned anything


def chips_of(net: nn.Module) -> list[object]:
    return [layer.hardware for layer in graph.converted_layers(net)]


def has_ranges(net: nn.Module) -> bool:
    return any(layer.has_range for layer in graph.converted_layers(net))


def is_at_chance(net: nn.Module, images: Split, batch_size: int) -> bool:
    images = images.subset(_TRIAL_IMAGES)
    commonest = int(images[:][1].bincount().max()) / len(images)
    return loop.evaluate(net, images, batch_size) < commonest + min(commonest, 0.1)


@dataclass
class Coach:
    net: nn.Module
    recipe: Recipe
    images: Split
    epochs: int
    batch_size: int
    has_start: bool = False  # digital weights were loaded
    hardware_aware: bool = True
    teacher: nn.Module | None = None

    @property
    def model(self) -> nn.Module:
        """The digital model, whose weights `net` shares."""
        return self.net.source if isinstance(self.net, graph.Network) else self.net

    def trainee(self, epoch: int) -> nn.Module:
        return self.net if self.hardware_aware and epoch >= self.recipe.digital_epochs else self.model

    def hand_over(self) -> None:
        """Before the first epoch that follows the digital ones."""
        if self.recipe.distillation:
            self.keep_teacher()
            if is_at_chance(self.model, self.images, self.batch_size):
                warn(
                    "The digital weights that distillation learns from are at chance on these images, so it will do "
                    "harm. Give start_from or more digital_epochs, or distillation=0."
                )
        if self.recipe.initial_rms and chips_of(self.net) and is_at_chance(self.net, self.images, self.batch_size):
            self._widen(self.recipe.initial_rms)
        if self.has_start or (self.recipe.digital_epochs and has_ranges(self.net)):  # those were for other weights
            self.calibrate()

    def keep_teacher(self, state: Mapping[str, Tensor] | None = None) -> None:
        # A weight that pruning has computed cannot be copied while it has a graph.
        held = [value for module in self.model.modules() for value in vars(module).values()]
        computed = {id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and value.grad_fn}
        self.teacher = copy.deepcopy(self.model, computed).eval().requires_grad_(False)
        if state is not None:
            self.teacher.load_state_dict(state)

    def calibrate(self) -> None:
        if chips_of(self.net):
            device, images = loop.device_of(self.net), self.images.subset(_CALIBRATION_IMAGES)
            set_ranges(self.net, [x.to(device) for x, _ in images.batches(self.batch_size)])

    def rates(self, epoch: int, steps: int, lr: float, decay: Callable[[float], float]) -> Iterator[float]:
        """From the start of `epoch` on. One decay spans all epochs, of `steps` each."""
        recipe, total = self.recipe, self.epochs * steps
        first = recipe.digital_epochs * steps
        for step in itertools.count(epoch * steps):
            rise = min((step - first + 1) / max(recipe.warmup * (total - first), 1), 1)
            yield lr * decay(step / total) * (recipe.lr_factor * rise if step >= first else 1)

    def objective(self, epoch: int) -> loop.Objective:
        return self._losses if epoch >= self.recipe.digital_epochs else loop.cross_entropy

    def gradients(self) -> AbstractContextManager[None]:
        return hardware.soft_clamps(self.net) if self.recipe.soft_clamps else nullcontext()

    def _losses(self, logits: Tensor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Distillation is that of Hinton, Vinyals and Dean (2015)."""
        recipe = self.recipe
        scale, share, temperature = recipe.logit_scale, recipe.distillation, recipe.distillation_temperature
        logits = logits if scale == 1 else scale * logits
        loss = F.cross_entropy(logits, labels)
        if self.teacher is None:
            return loss, loss
        with torch.no_grad():
            targets = (self.teacher(x) / temperature).softmax(1)
        return (1 - share) * loss + share * temperature**2 * F.cross_entropy(logits / temperature, targets), loss

    def _widen(self, rms: float) -> None:
        stuck = []
        for layer in graph.converted_layers(self.net):
            parameter, matrix = layer.product.parameter, layer.product.read()
            size = float(matrix.abs().float().square().mean().sqrt())
            if parameter is not None and parameter.requires_grad and 0 < size < rms:
                layer.product.write(matrix * (rms / size))
            elif 0 < size < rms:
                stuck.append(layer.name)
        if stuck:
            warn(
                f"The network is at chance on its chip, and the weights of {quoted(stuck, limit=3)} are below "
                f"initial_rms = {rms:g}. They are frozen or computed, so they stay so. Scale them up yourself, or use "
                "a chip with gains (autorange=True)."
            )
