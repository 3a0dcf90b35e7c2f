"""What time does to weights that pulses have left on the devices."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from analognn.kernels import normal

if TYPE_CHECKING:
    from analognn.hardware.pulsed.layer import PulsedLayer


def aged(layer: PulsedLayer, weights: Tensor) -> tuple[Tensor, float]:
    """The weights at the layer's age, times the digital gain that makes up for their drift, and that gain.

    Each weight stands for a pair of conductances, with the top of their window at the device's bound, or at the largest
    weight if that is beyond it. It changes by as much as that pair does after it was written.
    """
    chip = layer.hardware
    if chip.ageing is None or not weights.numel():
        return weights, 1.0
    (low, high), top = chip.ageing.window, max(*map(abs, chip.device.bounds), float(weights.abs().max()))
    pairs = low + (high - low) / top * torch.stack([weights, -weights]).clamp_min(0)

    def draw(name: str) -> Tensor:
        return normal(pairs.shape, layer.key(f"ageing: {name}"), dtype=pairs.dtype, device=pairs.device)

    change = chip.ageing.conductance(pairs, layer.age, draw) - chip.ageing.conductance(pairs, layer.earliest_age, draw)
    now = weights + (change[0] - change[1]) * (top / (high - low))
    was, left = (float(one.abs().sum(dtype=torch.float64)) for one in (weights, now))
    gain = torch.tensor(was / left, dtype=torch.float32).item() if chip.drift_compensation and was and left else 1.0
    return now * gain, gain
