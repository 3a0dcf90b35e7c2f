"""Rounding to multiples of `1 / precision`, as in Shah and Youngblood, APL Machine Learning 1(2), 2023."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise, straight_through


def round_stochastically(x: Tensor, noise: Noise) -> Tensor:
    """Up with a probability equal to the fractional part. `floor(x + u)` would move large whole numbers."""
    below = x.floor()
    return torch.where(noise.uniform() < x - below, below + 1, below)


class ReducePrecision(Checked, Elementwise):
    """Round to a multiple of `1 / precision`: away from zero where the fraction of a step is above `divide`."""

    checks: ClassVar[dict[str, Check]] = {"precision": _settings.precision, "divide": _settings.fraction}

    def __init__(self, precision: int | Tensor, divide: float | Tensor = 0.5) -> None:
        super().__init__()
        self.precision = precision
        self.divide = divide

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        steps = (x * self.precision).abs()
        level = torch.maximum(steps.floor(), (steps - self.divide).ceil())
        return straight_through(torch.copysign(level, x) / self.precision, x)


class StochasticReducePrecision(Checked, Elementwise):
    """Round to one of the two nearest multiples of `1 / precision`, so that the mean is the input."""

    checks: ClassVar[dict[str, Check]] = {"precision": _settings.precision}

    def __init__(self, precision: int | Tensor) -> None:
        super().__init__()
        self.precision = precision

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        return straight_through(round_stochastically(x * self.precision, noise) / self.precision, x)
