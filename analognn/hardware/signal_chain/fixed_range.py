"""What a signal chain asks of training. Without gains, its signals must fit [-1, 1] and stand clear of the noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from analognn.hardware.signal_chain import SignalChain, SignalChainLayer
from analognn.nn import Clamp, GaussianNoise


class FixedRange(NamedTuple):
    """In the units of the trained weights. Sizes are 0 where the chip has no such limit."""

    bounds_outputs: bool = False
    clamps_outputs: bool = False
    half_step: float = 0.0  # smaller weights round to zero
    weight_error: float = 0.0  # the standard deviation of a weight's rounding and noise


def fixed_range(chip: object) -> FixedRange:
    if not isinstance(chip, SignalChain):
        return FixedRange()
    outputs = chip._choice("output", "normalization")
    if chip.autorange:
        return FixedRange(clamps_outputs=outputs == "clamp")
    half_step = noise = 0.0
    if chip.precision and chip._choice("weight", "normalization") in ("clamp", None):  # a norm discards their size
        if chip._choice("weight", "rounding"):
            half_step = 1 / (2 * chip.precision)
        if chip.leakage and chip._choice("weight", "noise"):
            noise = float(GaussianNoise.from_leakage(chip.leakage, chip.precision).std)
    return FixedRange(outputs is not None, outputs == "clamp", half_step, math.hypot(half_step / math.sqrt(3), noise))


@contextmanager
def soft_clamps(net: nn.Module) -> Iterator[None]:
    """Give the clamps on a signal chain's outputs a soft gradient, so that a saturated output can still learn.

    Only the backward pass changes. `ann.nn.Clamp` has the formula.

    Args:
        net: A converted network, or a module that contains one. Layers on other chips are left alone.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.SignalChain(), x)
        >>> with ann.hardware.soft_clamps(net):
        ...     net(x).sum().backward()
    """
    layers = [module for module in net.modules() if isinstance(module, SignalChainLayer)]
    clamps = [one for layer in layers for one in layer.outputs if isinstance(one, Clamp) and not one.soft_gradient]
    for clamp in clamps:
        clamp.soft_gradient = True
    try:
        yield
    finally:
        for clamp in clamps:
            clamp.soft_gradient = False
