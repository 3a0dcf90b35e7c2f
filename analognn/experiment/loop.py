"""An ordinary training loop for classifiers. It knows nothing of hardware."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn.experiment.data.split import Split
from analognn.experiment.errors import RunStopped
from analognn.hardware.targets import evaluating

Score = tuple[Tensor, Tensor, int]  # a batch's mean loss and its correct images, still on the device, and its size
# From logits, images and labels: the loss to minimise, and the one to report.
Objective = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_UNREAD_STEPS = 100  # on a GPU, where reading a loss makes the host wait


@dataclass
class Tally:
    """Sums, not means, so that unequal batches and processes add up exactly."""

    loss_sum: float = 0.0
    correct: int = 0
    images: int = 0

    def add(self, scores: list[Score]) -> list[float]:
        """Read the scores of some batches, which empties the list, and return their losses."""
        if not scores:
            return []
        losses, correct, images = zip(*scores, strict=True)
        values = torch.stack(losses).tolist()
        self.loss_sum = sum(map(operator.mul, values, images), self.loss_sum)
        self.correct += int(torch.stack(correct).sum())
        self.images += sum(images)
        scores.clear()
        return values

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def loss(self) -> float:
        return self.loss_sum / self.images

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


def evaluate(net: nn.Module, split: Split, batch_size: int = 128) -> float:
    """Measure a classifier's accuracy, in evaluation mode and without gradients.

    Hardware noise stays on, so two calls may differ.

    Args:
        net: Any module that gives a score for each class. It is put back in the mode that it was in.
        split: The images to classify, such as `data.test`. There must be at least one.
        batch_size: The number of images in one call of `net`.

    Returns:
        The share of the images whose highest score is that of their label, from 0 to 1.

    Example:
        >>> data = ann.experiment.load_data("digits")
        >>> untrained = ann.experiment.build_model("mlp", data.shape)
        >>> ann.experiment.evaluate(untrained, data.test) < 0.3
        True
    """
    return measure(net, split, batch_size).accuracy


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def cross_entropy(logits: Tensor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return (loss := F.cross_entropy(logits, labels)), loss


def cut(order: Tensor, batch_size: int, least: int = 2) -> list[Tensor]:
    """Cut into batches. A last one of under `least` images, which batch norm would refuse, joins the one before."""
    batches = list(order.split(batch_size))
    if len(batches) > 1 and len(batches[-1]) < min(least, batch_size):
        batches[-2:] = [torch.cat(batches[-2:])]
    return batches


def train_epoch(
    net: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor, float]],
    optimizer: torch.optim.Optimizer,
    rates: Iterator[float],
    all_finite: Callable[[float], bool] = math.isfinite,
    objective: Objective = cross_entropy,
) -> Tally:
    """One optimiser step, at the next of `rates`, for each batch of images, labels and the weight of its loss."""
    net.train()
    tally, device, step = Tally(), device_of(net), 0
    scores: list[Score] = []

    def check() -> None:
        losses = tally.add(scores)
        for number, loss in enumerate(losses, step + 1 - len(losses)):
            if not all_finite(loss):
                raise RunStopped(f"The loss turned NaN or infinite at step {number}. Try a lower learning rate.")

    for step, (x, y, weight) in enumerate(batches, 1):
        x, y, rate = _sent(x, device), _sent(y, device), next(rates)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        logits = net(x)
        loss, reported = objective(logits, x, y)
        (loss if weight == 1 else loss * weight).backward()
        scores.append(_score(logits, y, reported))
        if step % _steps_between_reads(device) == 0:
            check()
        optimizer.step()
    check()
    return tally


def _steps_between_reads(device: torch.device) -> int:
    return 1 if device.type == "cpu" else _UNREAD_STEPS


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def _score(logits: Tensor, labels: Tensor, loss: Tensor) -> Score:
    return loss.detach(), (logits.argmax(1) == labels).sum(), len(labels)


def measure(net: nn.Module, split: Split, batch_size: int, logit_scale: float = 1.0) -> Tally:
    tally, device, scores = Tally(), device_of(net), []
    with evaluating(net):
        for x, y in split.batches(batch_size) if len(split) else ():
            logits, y = net(_sent(x, device)), _sent(y, device)
            scores.append(_score(logits, y, F.cross_entropy(logit_scale * logits, y)))
    tally.add(scores)
    return tally


def device_of(net: nn.Module) -> torch.device:
    return next((parameter.device for parameter in net.parameters()), torch.device("cpu"))
