"""What training assumes of a chip's age: how far its devices have drifted, and how much their error has grown."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from analognn._torch_private import outside_transforms, without_function_modes
from analognn.hardware.crossbar.devices import Device
from analognn.kernels import normal, stream_id

_AGES, _WEIGHTS = 32, 8192
_LEAST_DRIFT = 0.01  # a device whose mean moves by less has no drift to prepare for
# Growth is measured against at least this error, about that of new PCM. Against a quiet device's own, the spread that
# drift adds would multiply the training noise a hundredfold.
_LEAST_ERROR = 0.035


class Aged(NamedTuple):
    """A tile at one age, beside the same tile when it was new."""

    strength: float  # the factor on its weights
    error: float  # the factor on their random error, after the loss of strength has been compensated


def ages_to_train_for(device: Device | None, oldest: float | None) -> tuple[Aged, ...]:
    """The device at ages up to `oldest` seconds, evenly spaced in the logarithm of time. Empty if it does not drift."""
    if device is None or not oldest or not device.ages or oldest <= device.earliest_age:
        return ()
    try:
        hash(device)
    except TypeError:  # a user's device may hold a list
        return _table.__wrapped__(device, oldest)
    return _table(device, oldest)


@lru_cache(maxsize=64)
def _table(device: Device, oldest: float) -> tuple[Aged, ...]:
    span = math.log1p(oldest - device.earliest_age)
    ages = [device.earliest_age + math.expm1(span * at / (_AGES - 1)) for at in range(_AGES - 1)] + [oldest]
    with outside_transforms(), without_function_modes(), torch.autocast("cpu", enabled=False):
        found = [_written(device, age) for age in ages if device.covers(age)]
    (strength, error), *_ = found
    base = max(error, _LEAST_ERROR)
    growth = (math.sqrt(base**2 - error**2 + one.error**2) / base for one in found)
    table = tuple(Aged(one.strength / strength, factor) for one, factor in zip(found, growth, strict=True))
    return table if any(abs(one.strength - 1) > _LEAST_DRIFT for one in table) else ()


def _written(device: Device, age: float) -> Aged:
    """Write weights such as clipping leaves, a normal distribution cut at 2.5σ, to pairs of devices. Read them back."""

    def draw(name: str) -> torch.Tensor:
        return normal((2, _WEIGHTS), stream_id(name), dtype=torch.float64, device=torch.device("cpu"))

    weights, (low, high) = (draw("weights")[0] / 2.5).clamp(-1, 1), device.window
    pairs = device.conductance(low + (high - low) * torch.stack([weights, -weights]).clamp_min(0), age, draw)
    read = (pairs[0] - pairs[1]) / (high - low)
    strength = max(float(read @ weights / (weights @ weights)), 1e-4)
    return Aged(strength, float((read / strength - weights).std()))
