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
    """Round to a multiple of `1 / precision`, without clipping.

    The result has the input's shape and dtype, and the gradient passes through unchanged.

    Args:
        precision: The number of steps between 0 and 1, as a whole number or a tensor of them. It is not a number of
            bits: 16 gives 33 levels from -1 to 1.
        divide: The fraction of a step, from 0 to 1, above which a value is rounded away from zero. 0.5 rounds to the
            nearest level, with ties toward zero.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> ann.precision.ReducePrecision(4)(torch.tensor([0.1, 0.2, -0.7])).tolist()
        [0.0, 0.25, -0.75]
    """

    on_complex = "parts"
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
    """Round at random to one of the two nearest multiples of `1 / precision`, so that the mean is the input.

    It draws afresh at each call, also in evaluation mode. The result has the input's shape and dtype, and the gradient
    passes through unchanged.

    Args:
        precision: The number of steps between 0 and 1, as a whole number or a tensor of them.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> y = ann.precision.StochasticReducePrecision(4)(torch.full((10_000,), 0.1))
        >>> y.unique().tolist(), round(y.mean().item(), 2)
        ([0.0, 0.25], 0.1)
    """

    on_complex = "parts"
    checks: ClassVar[dict[str, Check]] = {"precision": _settings.precision}

    def __init__(self, precision: int | Tensor) -> None:
        super().__init__()
        self.precision = precision

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        return straight_through(round_stochastically(x * self.precision, noise) / self.precision, x)
