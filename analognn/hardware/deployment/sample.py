"""One pass over a user's batches: statistics from all of them, and a few that are kept for the trials."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from analognn.graph.introspect import LayerCall
from analognn.hardware.deployment import passes
from analognn.hardware.deployment.channels import Channels
from analognn.hardware.deployment.divergence import Outputs
from analognn.hardware.deployment.moments import Moments
from analognn.hardware.deployment.padding import Padding
from analognn.hardware.layer import ChipLayer

# Batches are kept until a typical layer has seen this many vectors and all have done this many multiply-accumulates.
# For distilgpt2 that is 768 tokens, and for ResNet-18 about 100 small images.
_VECTORS, _WORK, _BATCHES = 768, 3.2e10, 32
_UNEVEN = 4


@dataclass
class Kept:
    """Some batches, and how much work they give the layers."""

    batches: list[Any] = field(default_factory=list)
    vectors: Counter[Any] = field(default_factory=Counter)  # by layer

    def fullness(self, vectors: Counter[Any] | None = None) -> float:
        """The share of what is wanted that these vectors are. By default they are those of its batches."""
        if not (vectors := self.vectors if vectors is None else vectors):
            return 0.0
        work = sum(count * layer.product.rows * layer.product.outputs for layer, count in vectors.items())
        return min(statistics.median(vectors.values()) / _VECTORS, work / _WORK)

    @property
    def is_full(self) -> bool:
        return self.fullness() >= 1 or len(self.batches) >= _BATCHES


class Sample:
    """`fitted` and `held_out` share no sample, unless there was only one. Read the batches during a calibration."""

    def __init__(self, net: nn.Module, holds_out: bool) -> None:
        self.net, self._holds_out = net, holds_out
        self.fitted, self.held_out = Kept(), Kept()
        self.digital: list[Outputs] = []  # for each batch that is held out
        self.channels: dict[Any, Channels] = {}  # by a layer's module, for those that can be adapted
        self._first: list[tuple[int, Any]] = []  # with its size. It waits, to be cut in two if no other follows
        self._seen = 0

    def read(self, batches: Iterable[Any]) -> None:
        passes.each_batch(batches, "adapt", self._take)
        if self._first:
            self._share(self._first.pop()[1])
        # A layer that the trials never reach would get corrections without the range that goes with them.
        reached = {layer.module for layer in self.fitted.vectors}
        self.channels = {module: one for module, one in self.channels.items() if module in reached}

    @property
    def is_judged_on_fitted(self) -> bool:
        return self._holds_out and self.held_out.batches[0] is self.fitted.batches[0]

    def _take(self, batch: Any) -> None:
        batch = passes.copy_of(batch)  # a loader may reuse its memory
        self._seen += 1
        if self._seen == 1 and self._holds_out:
            self._first = [(self._count(batch).total(), batch)]
            return
        if self._first:
            pair = self._first.pop(), (self._count(batch).total(), batch)
            (least, small), (most, large) = sorted(pair, key=lambda one: one[0])
            if most > _UNEVEN * least and passes.samples_in(large) > 1:  # the small one would not do for either job
                self._share(large)
                return self._fit(small)
            self._fit(pair[0][1])
        if not (self._holds_out and self._seen % 2 == 0 and not self.held_out.is_full and self._hold_out(batch)):
            self._fit(batch)

    def _share(self, batch: Any) -> None:
        count = passes.samples_in(batch)
        halves = [self._part(batch, part) for part in (slice(0, None, 2), slice(1, None, 2))] if count > 1 else []
        if halves and all(half is not None for half in halves):
            self._fit(halves[0])
            self._hold_out(halves[1], always=True)
        else:
            self._fit(batch)
            self._keep(self.held_out, self.fitted.batches[0], self.fitted.vectors)

    def _count(self, batch: Any) -> Counter[Any]:
        vectors = Counter[Any]()

        def count(call: LayerCall, padding: Padding) -> Tensor:
            vectors[call.layer] += len(padding.vectors(y := call.digital(), call.product))
            return y

        passes.run(self.net, batch, count)
        return vectors

    def _part(self, batch: Any, samples: slice) -> Any:
        """None if the first axis turns out not to be one of independent samples, as the nodes of a graph are not."""
        part = passes.copy_of(batch, samples)
        try:
            self._count(part)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        return part

    def _fit(self, batch: Any) -> None:
        vectors = Counter[Any]()

        def measure(call: LayerCall, padding: Padding) -> Tensor:
            module, y = call.layer.module, calibrating(call, padding)
            vectors[call.layer] += len(padding.vectors(y, call.product))
            if isinstance(module, ChipLayer) and y.is_floating_point() and not call.x.is_nested:
                if module not in self.channels:
                    self.channels[module] = Channels(call.matrix, call.product)
                self.channels[module].inputs.add(Moments.of(padding.vectors(call.x, call.product)))
            return y

        passes.run(self.net, batch, measure)
        if vectors.keys() - self.fitted.vectors.keys() and self.fitted.batches:
            self.fitted.batches.append(batch)  # whole, as only some of its samples may reach the new layer
            self.fitted.vectors += vectors
        elif not self.fitted.is_full:
            self._keep(self.fitted, batch, vectors)

    def _hold_out(self, batch: Any, always: bool = False) -> bool:
        """Not if it is the first to reach some layer, which would then have nothing to be fitted to."""
        vectors = self._count(batch)
        if vectors.keys() - self.fitted.vectors.keys() and not always and self.held_out.batches:
            return False
        self._keep(self.held_out, batch, vectors)
        return True

    def _keep(self, kept: Kept, batch: Any, vectors: Counter[Any]) -> None:
        """Of a batch that is much larger than what is still wanted, only some samples are kept."""
        count, fullness = passes.samples_in(batch), kept.fullness(vectors)
        wanted = math.ceil(count * (1 - kept.fullness()) / fullness) if fullness else count
        if 0 < wanted < count and (part := self._part(batch, slice(0, None, count // wanted))) is not None:
            batch, vectors = part, self._count(part)
        kept.batches.append(batch)
        kept.vectors = kept.vectors + vectors
        if kept is self.held_out:
            self.digital.append(passes.run(self.net, batch, passes.digitally, len(self.digital))())


def calibrating(call: LayerCall, padding: Padding) -> Tensor:
    """Show a layer that is being calibrated its input without the padding."""
    y = (unpadded := padding.removed(call)).on_chip()
    return y if unpadded is call else call.digital()
