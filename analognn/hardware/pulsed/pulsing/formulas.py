"""What happens to one device or one reading. The reference runs these on tensors, and the loop compiles them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from analognn.hardware.pulsed.devices import PulsedDevice

OPERANDS = "step", "high", "low", "reference"


class Formula:
    """Like an `Elementwise` effect, but its noise goes by the number of a device or a line, and not by position."""

    operands: tuple[str, ...] = ()
    formula: Any


class Pulse(Formula):
    operands = OPERANDS

    def __init__(self, device: PulsedDevice) -> None:
        self.device = device

    def formula(self, x: Tensor, noise: Any, step: Tensor, high: Tensor, low: Tensor, reference: Tensor) -> Tensor:
        device, up = self.device, step > 0
        size = device.response((x + reference) / torch.where(up, high, low), up)
        if device.pulse_noise:
            error = device.pulse_noise * noise.normal()
            size = size + error if device.additive_noise else size * (1 + error)
        return torch.minimum(torch.maximum(x + step * size, low - reference), high - reference)


class WriteError(Formula):
    operands = OPERANDS

    def __init__(self, std: float) -> None:
        self.std = std

    def formula(self, x: Tensor, noise: Any, step: Tensor, high: Tensor, low: Tensor, reference: Tensor) -> Tensor:
        return torch.where(high > low, x + self.std * noise.normal(), x)  # a stuck device takes no notice of a pulse


class ColumnReading(Formula):
    """One input is driven at full scale, so the sums are that column's weights, in the tile's units."""

    def __init__(self, effects: Sequence[Any]) -> None:
        self.effects = tuple(effects)

    def formula(self, x: Tensor, noise: Any) -> Tensor:
        for effect in self.effects:
            x = effect.formula(x, noise)
        return x


class Dice(Formula):
    def formula(self, x: Tensor, noise: Any) -> Tensor:
        return noise.uniform()
