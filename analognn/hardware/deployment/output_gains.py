"""The remedy that gives each output a gain and an offset, measured on the chip as it is.

They bring the output's mean and deviation to those that it has in the digital model, on the same batches. That makes up
for drift and for the fixed errors of the devices, and it does for any layer what measuring batch-norm statistics again
does for a convolution (Joshi et al., Nat. Commun. 11, 2473, 2020).
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from analognn.graph import Product
from analognn.graph.introspect import LayerCall
from analognn.hardware.adaptation import Adaptation
from analognn.hardware.deployment.moments import Moments
from analognn.hardware.deployment.padding import Padding
from analognn.hardware.statistics import TINY

GAINS = "output gains"
_DOUBT = 4  # with this many vectors, half of a correction is applied
_MOST = 16.0  # a gain lies between this and its inverse


class OutputGains:
    """Each batch runs first through `digitally` and then through `on_chip`.

    A layer corrects its result at once, with all that it has seen so far. So the next layer is measured on corrected
    inputs, and one pass fits them all, layer after layer.
    """

    def __init__(self, modules: Mapping[Any, Product]) -> None:
        self._modules = modules
        self._waiting: dict[Any, deque[Moments]] = defaultdict(deque)  # for each use of a layer in this batch
        self._digital: dict[Any, Moments] = defaultdict(Moments)
        self._actual: dict[Any, Moments] = defaultdict(Moments)

    def next_batch(self) -> None:
        self._waiting.clear()

    def digitally(self, call: LayerCall, padding: Padding) -> Tensor:
        y = call.digital()
        if call.layer.module in self._modules:
            self._waiting[call.layer.module].append(Moments.of(padding.vectors(y, call.product)))
        return y

    def on_chip(self, call: LayerCall, padding: Padding) -> Tensor:
        y, module = call.on_chip(), call.layer.module
        if self._waiting[module]:
            self._digital[module].add(self._waiting[module].popleft())
            self._actual[module].add(Moments.of(padding.vectors(y, call.product)))
        if (found := self._correction(module)) is None:
            return y
        gain, offset = map(call.product.per_output, found)
        return (y * gain + offset).to(y.dtype)

    def _correction(self, module: Any) -> tuple[Tensor, Tensor] | None:
        digital, actual = self._digital[module], self._actual[module]
        if not (count := min(digital.count, actual.count)):
            return None
        trust = (count - 1) / (count - 1 + _DOUBT)
        floor = 1e-4 * digital.variance.mean() + TINY**2  # an output that never varies keeps a gain of 1
        gain = ((digital.variance + floor) / (actual.variance + floor)).pow(trust / 2).clamp(1 / _MOST, _MOST)
        return gain, actual.mean.lerp(digital.mean, count / (count + 1)) - gain * actual.mean

    def finish(self) -> None:
        for module in self._modules:
            if (found := self._correction(module)) is not None:
                module.set_corrections(module.digital_corrections or Adaptation())
                module.digital_corrections.measure(module, self._modules[module], gain=found[0], offset=found[1])
