"""How a crossbar turns weights into conductances, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from analognn.hardware.crossbar.circuit.combinations import cell_bits
from analognn.hardware.crossbar.part import Part
from analognn.hardware.statistics import peaks
from analognn.hardware.tiles import Tiles
from analognn.kernels import straight_through


class WeightMapping(Part):
    """Scales each output of a tile to a largest weight of 1, and writes each weight to its devices.

    It follows `mapping`, `weight_bits`, `slices` and `on_off_ratio`. `scales` acts in both modes. The two conversions
    act in evaluation, when the weights are written to the devices, and with any of those settings or with `wires` also
    in training.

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
        """Give the weight that a device at full scale stands for, as `[outputs, tiles]`."""
        if len(tiles.sizes) == 1:
            return peaks(matrix)
        scales = [peaks(stack) for stack in tiles.stacks(matrix)]
        return (scales[0] if len(scales) == 1 else torch.cat(scales, 1)).squeeze(2)

    def to_conductances(self, weights: Tensor, low: float, high: float) -> Tensor:
        """The targets for weights in [-1, 1], with one plane for each of a weight's devices, lowest slice first.

        `low` and `high` are the device's window. The idle device of a pair is written to `low`, or to what
        `on_off_ratio` allows. The gradient passes through the top slice.
        """
        floor, levels = self._floor(low, high), self._levels(weights)
        if self.chip.mapping == "differential":
            positive = (weights >= 0).to(weights.dtype)
            pairs = ((level * positive, level) for level in levels)
            levels = [part for on, level in pairs for part in (on, on - level)]
        planes = (high - floor) * torch.stack(levels)
        return planes + floor if floor else planes

    def to_weights(self, conductances: Tensor, low: float, high: float) -> Tensor:
        """What the planes of one slice add to a column's sum, in the tile's units."""
        if self.chip.mapping == "offset":
            return conductances[0] / (high - low)
        positive, negative = conductances.unbind()
        return (positive - negative) / (high - low)

    @property
    def is_direct(self) -> bool:
        """Whether the array's sums are those of the weights themselves."""
        chip = self.chip
        return chip.weight_bits is None and chip.mapping == "differential" and chip.on_off_ratio is None

    def recombination(self, low: float, high: float) -> tuple[list[float], float]:
        """The digital factor on each slice's reading, and the weight with which the sum of the inputs is added."""
        floor, (significances, zero) = self._floor(low, high), self._significances()
        factors = [one * (high - low) / (high - floor) for one in significances]
        return factors, -zero - sum(factors) * floor / (high - low) if self.chip.mapping == "offset" else 0.0

    def _floor(self, low: float, high: float) -> float:
        return low if self.chip.on_off_ratio is None else high / self.chip.on_off_ratio

    def _significances(self) -> tuple[list[float], float]:
        """The weight that a full device of each slice stands for, and what the offset mapping adds to every weight."""
        bits, is_offset = self.chip.weight_bits, self.chip.mapping == "offset"
        if bits is None:
            return [2.0 if is_offset else 1.0], 1.0
        base, top = 2 ** cell_bits(bits, self.chip.slices, is_offset), 2 ** (bits - 1) - 1
        return [(base - 1) * base**place / top for place in range(self.chip.slices)], (top + 1) / top

    def _levels(self, weights: Tensor) -> list[Tensor]:
        """Each slice's digit as a share of the largest. In a pair, it has the weight's sign."""
        bits, is_offset = self.chip.weight_bits, self.chip.mapping == "offset"
        if bits is None:
            return [(1 + weights) / 2 if is_offset else weights]
        base, top = 2 ** cell_bits(bits, self.chip.slices, is_offset), 2 ** (bits - 1) - 1
        whole = (weights.detach() * top).round() + (top + 1 if is_offset else 0)
        levels = [(whole / base**place).trunc().fmod(base) / (base - 1) for place in range(self.chip.slices)]
        if weights.requires_grad:
            levels[-1] = straight_through(levels[-1], weights / self._significances()[0][-1])
        return levels
