"""Drift compensation: the digital factor that gives an aged tile its strength back."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.graph.introspect import current_host, display, warn
from analognn.kernels import noise_scope

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer

_FAINTEST = 1e-4  # the least strength, as in aihwkit
_FAR = 1.5  # from a factor that is wrong by this much on, a warning is given


def compensation(layer: CrossbarLayer, fresh: Tensor, aged: Tensor, index: int, product: Product) -> Tensor:
    """The factor on each output of a tile. A coarse ADC can make it far too large, or hide the drift from it."""
    was, now = (
        _strength(layer, weights, index, age, product)
        for weights, age in ((fresh, layer.earliest_age), (aged, layer.age))
    )
    factor, host, topic = was / now, current_host.get(), f"compensation with {layer.hardware.adc_bits} bits"
    if layer.hardware.adc_bits and host is not None and topic not in host.said and not aged.is_meta:
        due = _mean_magnitude(layer, fresh.T, product) / _mean_magnitude(layer, aged.T, product)
        worst = torch.where(was > _FAINTEST, factor / due, due).argmax()
        if factor[worst] > _FAR * due[worst] or (was[worst] <= _FAINTEST and due[worst] > _FAR):
            host.said.add(topic)
            warn(
                f'Drift compensation multiplies a tile of "{display(layer.name)}" by {factor[worst].item():.3g}, where '
                f"{due[worst].item():.3g} would undo the drift. It reads single weights, and an ADC of "
                f"{layer.hardware.adc_bits} bits up to {layer.hardware.out_bound:g} is too coarse for them. Raise "
                "adc_bits, lower out_bound, or pass drift_compensation=False."
            )
    return factor


def _strength(layer: CrossbarLayer, weights: Tensor, index: int, age: float, product: Product) -> Tensor:
    """For each output, the mean magnitude that its tile reads out when the rows are driven one at a time.

    Only the standard tile reads it through its noise and ADC. With an offset or slices, one device is far less than a
    step of the ADC, and a table has no level at zero. Such a chip would drive many rows at once, and resolve the mean.
    """
    readings, operands = layer.array.probe(layer.needs, weights)
    if layer.outputs is not None and layer.mapping.is_direct and layer.hardware.adc is None:
        with noise_scope(layer.key(f"tile {index}: probe at {float(age)}")):
            readings = layer.outputs(readings, unit=weights.new_ones(()), **operands)
    return _mean_magnitude(layer, readings, product)


def _mean_magnitude(layer: CrossbarLayer, readings: Tensor, product: Product) -> Tensor:
    """From `[rows, outputs]`, that of each output's array."""
    parts = readings.abs().mean(0).split(layer.columns_of_tiles(product))
    return torch.cat([part.mean().expand(len(part)) for part in parts]).clamp_min(_FAINTEST)[:, None]
