"""The gains of `SignalChain(autorange=True)`. A signal's level is the value that its gain brings to 1."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import in_backward, is_plain_eager, transform_depth
from analognn.graph.introspect import active_replicas
from analognn.hardware import after_step
from analognn.hardware.functorch_support import on_plain_tensors
from analognn.hardware.statistics import TINY, in_training, pooled_mean, wide
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr, finite, peak, total, where

Measure = Callable[[Expr, Expr], Expr]  # from a signal and its number of elements
MOMENTUM = 0.1
# In training, a gain lags its batch by at most this factor. Behind lagging gains that clip, a deep network does not
# see its weights grow, and they run away.
SURGE = 1.25


def input_level(x: Expr, count: Expr) -> Expr:
    return peak(x).minimum(4 * _rms(x, count))


def output_level(y: Expr, count: Expr) -> Expr:
    return 3 * _rms(y, count)


def _rms(x: Expr, count: Expr) -> Expr:
    return total(x * x).sqrt() / count.sqrt()


def weight_level(matrix: Tensor) -> Tensor:
    return _weight_level(matrix)[0]


@Calculation
def _weight_level(matrix: Expr) -> tuple[Expr]:
    return (peak(matrix).maximum(TINY),)


@cache
def _gain(measure: Measure) -> Calculation:
    """A batch's own level, the one to use for it, and the running level after it."""

    def formula(x: Expr, stored: Expr, running: Expr, count: Expr, share: Expr) -> tuple[Expr, Expr, Expr]:
        level = finite(measured := measure(x, count))
        # NaN in one sample must not spread to the others through their gain.
        used = where(stored > 0, stored.maximum(level * share), finite(measured, 1).maximum(TINY))
        # A silent batch, such as a recurrent layer's first state, says nothing about the level; nor does NaN.
        moved = where(running > 0, running + MOMENTUM * (level - running), level)
        return level, used, where(level > 0, moved, running)

    return Calculation(formula)


class Gain(nn.Module):
    """A running level. Evaluation uses `running` and leaves it alone. While that is 0, a batch uses its own level.

    Training uses `held`, which follows `running` only after an optimiser's step. So a forward that checkpointing runs
    again gives the same result, and DDP's ranks hold the same gains.
    """

    running: Tensor
    held: Tensor

    def __init__(self, measure: Measure) -> None:
        super().__init__()
        self.measure = measure
        self.register_buffer("running", torch.zeros(()))
        self.register_buffer("held", torch.zeros(()))
        self._seen: list[tuple[Tensor, Any]] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self._seen is not None:
            level, used, _ = self._measured(x, torch.zeros_like(self.held))
            self._seen.append((level, active_replicas()))
            return used
        if not self.training:
            # Only on the CPU is a look at the value cheaper than measuring a level that will not be used.
            if self.running.is_cpu and is_plain_eager() and self.running > 0:
                return wide(self.running).clone()
            return self._measured(x, self.running.detach())[1]
        if not in_backward():  # where checkpointing repeats a forward
            used = self._observe(x)
            if not transform_depth():
                return used
        return self._measured(x, self.held)[1]

    def _measured(self, x: Tensor, stored: Tensor, update: bool = False) -> list[Tensor]:
        numbers = max(x.numel(), 1), 1 / SURGE if self.training else 0.0
        return _gain(self.measure)(x, stored, self.running, numbers=numbers, update=update)

    @contextmanager
    def calibration(self) -> Iterator[None]:
        seen: list[tuple[Tensor, Any]] = []
        self._seen = seen
        try:
            yield
        finally:
            self._seen = None
        if seen:
            levels = torch.stack([level for level, _ in seen])
            self.settle(_mean_of_set(levels, seen[0][1]))

    @on_plain_tensors("autorange cannot follow the signal's level. Calibrate the network, and call net.eval().")
    def _observe(self, x: Tensor) -> Tensor:
        after_step.subscribe(self, Gain._follow, active_replicas())
        return self._measured(x, self.held, update=True)[1]

    def _follow(self, replicas: Any) -> None:
        if replicas is None:
            after_step.copy_with_the_others(self.held, self.running)
            return
        if gains := in_training(replicas, Gain):
            levels = torch.stack([wide(gain.running) for gain in gains])
            for gain, level in zip(gains, _mean_of_set(levels[None], replicas), strict=True):
                gain.settle(level)

    def settle(self, level: Tensor) -> None:
        self.running.copy_(torch.where(level > 0, level, self.running))
        self.held.copy_(self.running)
        after_step.cancel(self)


def _mean_of_set(levels: Tensor, replicas: Any) -> Tensor:
    """The mean of the levels that are not 0, along the first axis and over all ranks."""
    return pooled_mean(levels.sum(0), (levels > 0).sum(0), replicas)[0]
