"""Shot noise, sampled without a loop so that it fuses."""

from __future__ import annotations

from functools import lru_cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise, straight_through
from analognn.nn.noise import GaussianNoise, half_step

_SMALL_MEAN = 8.0
_LARGEST_COUNT = 28  # a mean of 8 exceeds it with probability 8e-9
_LEAKAGE_TOLERANCE = 0.005


class PoissonNoise(Checked, Elementwise):
    """Shot noise: turn each value into a random count of photons, and scale that back.

    The result is `sign(x) * Poisson(|x| * rate) / rate`, drawn afresh at each call, also in evaluation mode. Its mean
    is the input, and the gradient passes through unchanged.

    Args:
        rate: The mean number of photons for an input of 1, so a higher rate means less noise. It may be a number, a
            tensor that broadcasts against the input, or an `nn.Parameter`, which is then learned. None turns the noise
            off.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> y = ann.nn.PoissonNoise(100)(torch.ones(10_000))
        >>> round(y.std().item(), 2)
        0.1
    """

    on_complex = "refuse"
    checks: ClassVar[dict[str, Check]] = {"rate": _settings.also(None, _settings.positive)}

    def __init__(self, rate: float | Tensor | None) -> None:
        super().__init__()
        self.rate = rate

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        if self.rate is None:
            return x
        mean = (x.abs() * self.rate).detach()
        small = _count_by_inversion(mean.clamp(max=_SMALL_MEAN), noise.uniform())
        large = _count_by_expansion(mean.clamp(min=_SMALL_MEAN), noise.normal())
        count = torch.where(mean < _SMALL_MEAN, small, large)
        y = torch.where(mean < torch.inf, x.sign() * count / self.rate, x)
        if not isinstance(self.rate, Tensor):
            return straight_through(y, x)
        # The error shrinks as rate ** -0.5, which is the gradient that a learned rate gets.
        return straight_through(y, x + (y - x).detach() * (self.rate.detach() / self.rate).sqrt())

    @classmethod
    def from_leakage(cls, leakage: float, precision: int) -> Self:
        """Make the noise that moves a given share of full-scale values to another level.

        Counts are whole, so leakage is a saw-toothed function of the rate, and several rates may give it. This takes
        the one nearest to the normal approximation.

        Args:
            leakage: The chance that the noise moves a value to another level, from 0 to below 1.
            precision: The number of steps between 0 and 1, so that the levels are the multiples of `1 / precision`.

        Returns:
            A new effect. For a leakage of 0, its rate is None.

        Raises:
            ValueError: A setting is outside its range, or no rate comes within 0.005 of this leakage.
            TypeError: A setting is not a number.
        """
        _settings.leakage("leakage", leakage)
        _settings.precision("precision", precision)
        return cls(_rate(float(leakage), int(precision)) if leakage else None)

    def leakage(self, precision: int) -> float | Tensor:
        """The chance that this noise moves a full-scale value, `|x| = 1`, to another multiple of `1 / precision`.

        Args:
            precision: The number of steps between 0 and 1.

        Returns:
            A probability, which is a tensor if the rate is one.

        Raises:
            ValueError: The noise is on, and `precision` is not a whole number of at least 1.
        """
        if isinstance(self.rate, Tensor):
            return _leakage(self.rate.detach().double(), precision)
        return 0.0 if self.rate is None else _leakage(torch.tensor(self.rate, dtype=torch.float64), precision).item()


@lru_cache
def _rate(leakage: float, precision: int) -> float:
    guess = float(GaussianNoise.from_leakage(leakage, precision).std) ** -2
    spread = 0.5 * guess + 3 * precision
    rates = torch.linspace(max(guess - spread, 1e-3), guess + spread, 20_001, dtype=torch.float64, device="cpu")
    # Keep away from the jumps, where float32 would decide the level.
    errors = [(_leakage(rates * (1 + nudge), precision) - leakage).abs() for nudge in (-2e-6, 2e-6)]
    error = torch.maximum(*errors)
    if error.min() > _LEAKAGE_TOLERANCE:
        nearest = _leakage(rates[error.argmin()], precision)
        raise ValueError(
            f"No Poisson rate gives leakage={leakage!r} at precision={precision!r}, since counts are whole. "
            f"The nearest is leakage={nearest:.3f}."
        )
    good = rates[error <= max(float(error.min()), 1e-3 * leakage)]
    return good[(good - guess).abs().argmin()].item()


def _leakage(rate: Tensor, precision: int) -> Tensor:
    def at_most(value: float) -> Tensor:
        return torch.special.gammaincc((value * rate).floor() + 1, rate)

    # Ties round toward zero: a count on the lower edge leaks, and one on the upper edge stays.
    return 1 - (at_most(1 + half_step(precision)) - at_most(1 - half_step(precision)))


def _count_by_inversion(mean: Tensor, u: Tensor) -> Tensor:
    chances = [torch.exp(-mean)]
    for k in range(1, _LARGEST_COUNT + 1):
        chances.append(chances[-1] * mean * (1 / k))
    # Summed from the top. From the bottom, float32 can stall below 1 and then gives the largest count now and then.
    tail = count = 0 * mean
    for chance in reversed(chances[1:]):
        tail = tail + chance
        count = torch.where(u < tail, count + 1, count)
    return count


def _count_by_expansion(mean: Tensor, w: Tensor) -> Tensor:
    """The Poisson quantile at the normal quantile `w`, as a series in `mean ** -0.5`."""
    root, w2 = mean.sqrt(), w * w
    inverse = 1 / root
    correction = w * (671 / 38880 - w2 * (137 / 38880 + w2 * (23 / 17280)))
    correction = correction * inverse + (-8 / 405 + w2 * (7 / 810 + w2 * (1 / 270)))
    correction = correction * inverse - w * (1 / 36 + w2 * (1 / 72))
    correction = correction * inverse + (1 / 3 + w2 * (1 / 6))
    return (mean + root * w + correction).floor().clamp(min=0)
