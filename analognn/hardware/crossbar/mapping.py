"""How a crossbar turns weights into conductances, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from analognn.hardware.crossbar.part import Part
from analognn.hardware.statistics import peaks
from analognn.hardware.tiles import Tiles


class WeightMapping(Part):
    """Scales each output of a tile to a largest weight of 1, and writes each weight to a pair of devices.

    `scales` acts in both modes. The two conversions act in evaluation, when the weights are written to the devices.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_mapping`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.WeightMapping):
        ...     def to_conductances(self, weights, low, high):  # 16 levels
        ...         return super().to_conductances((15 * weights).round() / 15, low, high)
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_mapping(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    def scales(self, matrix: Tensor, tiles: Tiles) -> Tensor:
        """`[outputs, tiles]`: the weight that a device at full scale stands for."""
        if len(tiles.sizes) == 1:
            return peaks(matrix)
        scales = [peaks(stack) for stack in tiles.stacks(matrix)]
        return (scales[0] if len(scales) == 1 else torch.cat(scales, 1)).squeeze(2)

    def to_conductances(self, weights: Tensor, low: float, high: float) -> Tensor:
        """The targets in µS for a tile's weights in [-1, 1], with one plane for each of a weight's devices.

        `low` and `high` are the device's window. The idle device of a pair is written to `low`.
        """
        return low + (high - low) * torch.stack([weights, -weights]).clamp_min(0)

    def to_weights(self, conductances: Tensor, low: float, high: float) -> Tensor:
        """The weights that those planes stand for."""
        return (conductances[0] - conductances[1]) / (high - low)
