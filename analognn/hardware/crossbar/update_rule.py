"""What a training step does to a crossbar's weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from analognn.hardware.crossbar.part import Part
from analognn.hardware.statistics import spread


class UpdateRule(Part):
    """Clips a layer's weights to `clip_sigma` standard deviations after each training step.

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

    def after_step(self, weight: Tensor) -> None:
        """Change the layer's weights in place, after an optimiser has updated them."""
        if (sigmas := self.chip.clip_sigma) is None:
            return
        # A weight with no spread, such as a constant start, is left alone: clipping would erase it.
        if isinstance(std := spread(weight), Tensor):
            bound = torch.where(std > 0, sigmas * std, math.inf).to(weight.dtype)
            weight.clamp_(-bound, bound)
        elif 0 < (size := sigmas * std) < torch.finfo(weight.dtype).max:
            weight.clamp_(-size, size)
