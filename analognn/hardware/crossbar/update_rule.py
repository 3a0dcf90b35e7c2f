"""What a training step does to a crossbar's weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from analognn.hardware.crossbar.part import Part
from analognn.hardware.statistics import moments, peaks, wide
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr, finite, total, where

RELEASED_SIGMAS = 2.5
# "auto" bounds weights at this many times their typical size, which for a normal distribution is 3.5 deviations.
# A bound of 2.5 cost about a point on cluttered digits that were held out from training.
AUTO_BOUND = 3.5 * math.sqrt(2 / math.pi)
OUTLIER = 2.0  # a row whose largest weight is this many times the bound was meant to be so, and is left free


class UpdateRule(Part):
    """Clips a layer's weights after each training step, as `clip_sigma` says.

    A tile's largest weight sets its scale, so a few large ones would leave the rest in the noise.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_update_rule`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.UpdateRule):
        ...     def after_step(self, weight):  # no negative weights
        ...         weight.clamp_(min=0)
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_update_rule(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    _peaks: Tensor | None = None  # of each row, before the step

    def before_step(self, weight: Tensor) -> None:
        """Look at the layer's weights in a training call, before an optimiser has updated them."""
        if self.chip.clip_sigma == "auto" and weight.numel():
            now, earlier = peaks(weight.flatten(1), least=0.0), self._peaks
            is_alike = earlier is not None and (earlier.shape, earlier.device) == (now.shape, now.device)
            self._peaks = torch.maximum(earlier, now) if earlier is not None and is_alike else now

    def after_step(self, weight: Tensor) -> None:
        """Change the layer's weights in place, after an optimiser has updated them."""
        if (sigmas := self.chip.clip_sigma) == "auto":
            self._limit_growth(weight)
        elif sigmas is not None:
            clip(weight, sigmas)

    def _limit_growth(self, weight: Tensor) -> None:
        """It only ever takes back part of the step: no row is cut below the largest weight that it had before."""
        before, self._peaks = self._peaks, None
        if before is None or before.device != weight.device:
            return
        before = before.view(-1, *[1] * (weight.ndim - 1))
        _limited(weight.detach(), before, *_typical_size(weight), weight, update=True)


@Calculation
def _typical_size(weight: Expr) -> tuple[Expr]:
    """Σw² / Σ|w|, or infinity where that is not defined. Unlike a deviation, it takes no notice of zeros or signs."""
    return (finite(total(weight * weight) / total(weight.abs()), math.inf),)


@Calculation
def _limited(weight: Expr, before: Expr, typical_size: Expr, _: Expr) -> tuple[Expr]:
    bound = AUTO_BOUND * typical_size
    limit = where(before > OUTLIER * bound, math.inf, before.maximum(bound))
    return (weight.maximum(-limit).minimum(limit),)


@Calculation
def _clip_limits(std: Expr, sigmas: Expr) -> tuple[Expr, Expr]:
    # A weight with no spread, such as a constant start, is left alone: clipping would erase it.
    limit = where(std > 0, sigmas * std, math.inf)
    return -limit, limit


def clip(weight: Tensor, sigmas: float) -> None:
    weight.clamp_(*_clip_limits(moments(weight)[1], numbers=(sigmas,)))


def harm_of_clipping(weight: Tensor, sigmas: float) -> str | None:
    """What a clip would do, if that is much more than it does to a normal distribution."""
    clip(clipped := wide(weight).clone(), sigmas)
    share = float((clipped != weight).float().mean())
    energy = 1 - float(clipped.square().sum() / wide(weight).square().sum())
    normal_share = math.erfc(sigmas / math.sqrt(2))
    normal_energy = (1 - sigmas**2) * normal_share + sigmas * math.sqrt(2 / math.pi) * math.exp(-(sigmas**2) / 2)
    if share > max(0.1, 2 * normal_share) or energy > max(0.25, 2 * normal_energy):
        return f"cuts {share:.0%} of its weights and {energy:.0%} of their sum of squares"
    return None
