"""The arithmetic of pulse trains that needs no tensors. The loop compiles these very functions."""

from __future__ import annotations

import math
from typing import Any

# The streams of noise. The first four belong to an array of devices, and count from its own `stream`.
ROWS, OUTPUTS, PULSE, WRITE = range(4)
SLOW, FAST, READ, CHOP = 0, 4, 8, 9
STREAMS = 16  # a formula's second draw is this much further on


def train_shape(x_peak: float, grad_peak: float, rate: float, step: float, longest: int) -> tuple[int, float, float]:
    """A train's slots, and the factors from an input's and a gradient's size to their lines' chances of firing."""
    pulses = rate * x_peak * grad_peak / step  # for the largest entry
    if not pulses > 0:
        return 0, 0.0, 0.0
    slots = longest if pulses > longest else math.ceil(pulses)
    if pulses > longest:
        grad_peak *= longest / pulses
    common = math.sqrt(rate / (step * slots))
    return slots, common * math.sqrt(grad_peak / x_peak), common * math.sqrt(x_peak / grad_peak)


def running_mean(mean: float, new: float, weight: float) -> float:
    """The first value starts it, and zeros are skipped."""
    if new == 0:
        return mean
    return new if mean == 0 else mean + weight * (new - mean)


def scaled_rate(rate: float, x_mean: float, grad_mean: float, step: float, longest: int) -> float:
    """That at which a typical sample sends the share `rate` of the longest train."""
    return rate * longest * step / (x_mean * grad_mean) if x_mean * grad_mean > 0 else 0.0


def key_words(key: int, sample: Any, block: int, slot: Any, stream: int) -> tuple[Any, Any]:
    """The two halves of the key for one draw of many lines or devices. `random_bits` scrambles them."""
    low = (key & 0xFFFFFFFF) + sample * 0x278DDE6D + block * 0x2179B1A7 + slot * 0x30AEB8CF + stream * 0x1B873593
    high = (key >> 32) + sample * 0x165667B1 + block * 0x27D4EB2F + slot * 0x1CE4E5B9 + stream * 0x3C6EF35F
    return low & 0xFFFFFFFF, high & 0xFFFFFFFF
