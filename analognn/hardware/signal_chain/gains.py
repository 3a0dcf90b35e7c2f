"""The gains of `SignalChain(autorange=True)`. A signal's level is the value that its gain brings to 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import active_ddp, in_backward, is_plain_eager
from analognn.hardware import after_step
from analognn.hardware.functorch_support import on_plain_tensors
from analognn.hardware.statistics import TINY, in_training, pooled_mean, wide

MOMENTUM = 0.1
# In training, a gain lags its batch by at most this factor. Behind lagging gains that clip, a deep network does not
# see its weights grow, and they run away.
SURGE = 1.25


def input_level(x: Tensor) -> Tensor:
    return torch.minimum(_peak(x), 4 * _rms(x))


def output_level(y: Tensor) -> Tensor:
    return 3 * _rms(y)


def weight_level(matrix: Tensor) -> Tensor:
    return _peak(matrix.detach()).clamp_min(TINY)


def _peak(x: Tensor) -> Tensor:
    if not x.numel():
        return wide(x.new_zeros(()))
    return wide(torch.maximum(x.amax(), -x.amin()))


def _rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(wide(x)) / math.sqrt(max(x.numel(), 1))


class Gain(nn.Module):
    """A running level. Evaluation uses `running` and leaves it alone. While that is 0, a batch uses its own level.

    Training uses `held`, which follows `running` only after an optimiser's step. So a forward that checkpointing runs
    again gives the same result, and DDP's ranks hold the same gains.
    """

    running: Tensor
    held: Tensor

    def __init__(self, measure: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.measure = measure
        self.register_buffer("running", torch.zeros(()))
        self.register_buffer("held", torch.zeros(()))
        self._seen: list[tuple[Tensor, Any]] | None = None

    def forward(self, x: Tensor) -> Tensor:
        stored = wide(self.held if self.training else self.running)
        # Only on the CPU is a look at the value cheaper than measuring a level that will not be used.
        if not self.training and self._seen is None and stored.is_cpu and is_plain_eager() and stored > 0:
            return stored.clone()
        level = self.measure(x.detach())
        if self._seen is not None:
            self._seen.append((level, active_ddp()))
            return _usable(level)
        if self.training and not in_backward():
            self._observe(level)
        used = torch.maximum(stored, level.nan_to_num(0.0, 0.0) / SURGE) if self.training else stored
        return torch.where(stored > 0, used, _usable(level))

    @contextmanager
    def calibration(self) -> Iterator[None]:
        seen: list[tuple[Tensor, Any]] = []
        self._seen = seen
        try:
            yield
        finally:
            self._seen = None
        if seen:
            levels = torch.stack([level for level, _ in seen]).nan_to_num(0.0, 0.0)
            self.settle(_mean_of_set(levels, seen[0][1]))

    @on_plain_tensors("autorange cannot follow the signal's level. Calibrate the network, and call net.eval().")
    def _observe(self, level: Tensor) -> None:
        running = self.running.to(level.dtype)
        # A silent batch, such as a recurrent layer's first state, says nothing about the level; nor does NaN.
        informative = level.nan_to_num(0.0, 0.0) > 0
        moved = torch.where(running > 0, running.lerp(level, MOMENTUM), level)
        self.running.copy_(torch.where(informative, moved, running))
        after_step.subscribe(self, Gain._follow, active_ddp())

    def _follow(self, ddp: Any) -> None:
        if ddp is None:
            self.held.copy_(self.running)
            return
        if gains := in_training(ddp, Gain):
            levels = torch.stack([wide(gain.running) for gain in gains])
            for gain, level in zip(gains, _mean_of_set(levels[None], ddp), strict=True):
                gain.settle(level)

    def settle(self, level: Tensor) -> None:
        self.running.copy_(torch.where(level > 0, level, self.running))
        self.held.copy_(self.running)
        after_step.cancel(self)


def _usable(level: Tensor) -> Tensor:
    """NaN in one sample must not spread to the others through their gain."""
    return level.nan_to_num(1.0, 1.0).clamp_min(TINY)


def _mean_of_set(levels: Tensor, ddp: Any) -> Tensor:
    """The mean of the levels that are not 0, along the first axis and over all ranks."""
    return pooled_mean(levels.sum(0), (levels > 0).sum(0), ddp)[0]
