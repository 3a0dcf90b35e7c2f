"""The remedy that chooses each layer's range by trying several on the chip itself.

A narrow range clips inputs and saturates the ADC, and a wide one leaves the signal in the noise. Where the best lies
depends on all of a chip's effects, so they are run and not modelled.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from analognn.graph.introspect import LayerCall
from analognn.hardware.adaptation import Adaptation
from analognn.hardware.deployment.padding import Padding
from analognn.hardware.layer import ChipLayer
from analognn.hardware.statistics import TINY, wide
from analognn.kernels import noise_scope

RANGES = "searched ranges"
_FACTORS = tuple(2 ** (step / 2) for step in range(-3, 6))
_VECTORS, _LONGEST = 128, 4  # that a layer is tried on; and the longest of each call, which are added to those
_POSITIONS = 1024  # for a convolution, whose samples cannot be taken apart
# Clipping is a bias and hits the rare inputs that matter most, so it harms a model more than noise of the same power.
# The widest range is taken whose error is within this factor of the least.
_TOLERANCE = 1.15


def range_of(module: Any) -> float | None:
    """A layer's static range, or its headroom. None if it has neither."""
    if not isinstance(module, ChipLayer):
        return None
    if module.takes_headroom:
        return (
            1.0
            if module.digital_corrections is None or module.digital_corrections.headroom is None
            else float(module.digital_corrections.headroom)
        )
    return module.read_input_range()


def set_range(module: Any, value: float) -> None:
    if module.takes_headroom:
        module.set_corrections(module.digital_corrections or Adaptation())
        module.digital_corrections.headroom = None if value == 1 else torch.tensor(value)
    else:
        module.write_input_range(value)


class RangeSearch:
    """Computes layers digitally, and on the way tries their chips on a few of the inputs."""

    def __init__(self) -> None:
        self._tried: dict[Any, int] = defaultdict(int)
        self._sums: dict[Any, dict[float, Tensor]] = defaultdict(dict)

    def __call__(self, call: LayerCall, padding: Padding) -> Tensor:
        module, enough = call.layer.module, _VECTORS if call.product.channel_dim == -1 else _POSITIONS
        if self._tried[module] < enough and (start := range_of(module)) is not None:
            few = _few(padding.removed(call))
            digital = _columns(few.digital(), few)
            # A silent input, such as a recurrent layer's first state, says nothing.
            if few.x.any() and digital.isfinite().all():
                self._tried[module] += len(digital)
                try:
                    self._try(few, digital, start)
                finally:
                    set_range(module, start)
        return call.digital()

    def _try(self, call: LayerCall, digital: Tensor, start: float) -> None:
        module: Any = call.layer.module
        for factor in (one for one in _FACTORS if one >= 1 or not module.takes_headroom):
            set_range(module, start * factor)
            with noise_scope(self._tried[module]):  # the same noise for each
                actual = _columns(call.on_chip(), call)
            terms = torch.ones_like(actual), actual, digital, actual * actual, actual * digital, digital * digital
            sums = self._sums[module]
            sums[start * factor] = sums.get(start * factor, 0) + torch.stack([term.sum(0) for term in terms])

    def finish(self) -> None:
        for module, sums in self._sums.items():
            errors = {value: _error(*terms) for value, terms in sums.items()}
            least, most = min(errors.values()), max(errors.values())
            if _TOLERANCE * least < most:  # otherwise the range makes no difference
                set_range(module, max(value for value, error in errors.items() if error <= _TOLERANCE * least))


def _few(call: LayerCall) -> LayerCall:
    x, dim = call.x, call.product.channel_dim
    x = x.reshape(-1, *x.shape[dim:])
    wanted = _VECTORS if dim == -1 else max(_POSITIONS // math.prod(x.shape[2:]), 2)
    if len(x) <= wanted:
        return call._replace(x=x)
    spread = torch.linspace(0, len(x) - 1, wanted, device=x.device).long()
    longest = x.flatten(1).abs().amax(1).topk(min(_LONGEST, wanted // 2)).indices
    return call._replace(x=x[torch.cat([spread, longest]).unique()])


def _columns(y: Tensor, call: LayerCall) -> Tensor:
    """As `[vectors, outputs]`, for at most 512 of the outputs."""
    y = y.movedim(call.product.channel_dim, -1).flatten(0, -2)
    return wide(y[:, :: math.ceil(y.shape[1] / 512)]).to("cpu", torch.float64)


def _error(count: Tensor, a: Tensor, d: Tensor, aa: Tensor, ad: Tensor, dd: Tensor) -> float:
    """The share of the digital result `d` that no gain and offsets on the actual one `a` can give back.

    Each output is measured against its own variance, since a normalisation that follows makes weak ones count.
    """
    actual, shared, digital = (both - x * y / count for both, x, y in ((aa, a, a), (ad, a, d), (dd, d, d)))
    weights = 1 / digital.clamp_min(max(0.01 * float(digital.median()), 1e-6 * float(digital.mean()), TINY**2))
    power, common, signal = (float(one @ weights) for one in (actual, shared, digital))
    return max(signal - common**2 / power, 0.0) if power > 0 else signal
