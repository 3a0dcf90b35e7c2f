"""Fitting a set of remedies to a network's chips, and scoring the result."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from analognn.hardware.adaptation import Adaptation
from analognn.hardware.deployment import passes
from analognn.hardware.deployment.divergence import Divergence
from analognn.hardware.deployment.output_gains import GAINS, OutputGains
from analognn.hardware.deployment.patch_means import PATCHES, PatchMeans, has_large_patches
from analognn.hardware.deployment.range_search import RANGES, RangeSearch, range_of
from analognn.hardware.deployment.sample import Sample, calibrating
from analognn.hardware.layer import Calibration
from analognn.hardware.targets import chip_layers, conversions_of, one_number


class _Fitted(NamedTuple):
    """All that a trial changes in one layer."""

    adaptation: Adaptation | None
    input_range: float | None
    buffers: dict[str, Tensor]  # of the chip's own, such as a signal chain's gains


class Scored(NamedTuple):
    remedies: frozenset[str]
    score: float  # lower is better
    layers: dict[Any, _Fitted]


class Trials:
    """Making one reads the batches and calibrates the network. Each set of remedies is then fitted and scored once."""

    def __init__(self, net: nn.Module, batches: Iterable[Any], metric: Callable[[Any], Any] | None, bar: Any) -> None:
        self.net, self.metric, self._bar = net, metric, bar
        conversions = conversions_of(net, "adapt")
        modules = [layer.module for layer in chip_layers(conversions)]
        # Measured devices stand for the weights as an earlier `adapt` left them, so those must stay as they are.
        is_measured = any(getattr(module, "measured", None) for module in modules)
        for module in modules:
            if is_measured and (kept := copy.deepcopy(module.digital_corrections)) is not None:
                kept.forget_measured()
                kept.headroom = None
            module.set_corrections(kept if is_measured else None)
        bar.set_postfix_str("reading the batches")
        self.sample = Sample(net, holds_out=metric is None)
        with passes.calibration(conversions, Calibration()):
            self.sample.read(batches)
        self._channels = self.sample.channels
        self._products = {module: one.product for module, one in self._channels.items()}
        self._with_patches = {module: one for module, one in self._products.items() if has_large_patches(one)}
        self.possible = {name for one in self._channels.values() for name in one.remedies()} | {GAINS}
        self.possible |= {PATCHES} if self._with_patches else set()
        self.possible |= {RANGES} if any(range_of(module) for module in self._channels) else set()
        if is_measured or not all(module.takes_other_weights for module in modules):
            self.possible &= {GAINS, PATCHES, RANGES}
        self._fitted: dict[frozenset[str], dict[Any, _Fitted]] = {frozenset(): self._state()}
        self._scores: dict[frozenset[str], float] = {}
        self.calibrated = self.run()

    @property
    def measure(self) -> str:
        return "metric" if self.metric is not None else self.sample.digital[0].measure

    def expect(self, count: int) -> None:
        self._bar.total = count

    def run(self, *remedies: str) -> Scored:
        if (chosen := frozenset(remedies)) not in self._scores:
            self._bar.set_postfix_str(", ".join(sorted(name.split()[0] for name in chosen)) or "calibration alone")
            self._fit(chosen)
            score = self._divergence() if self.metric is None else -self._metric(self.metric)
            self._scores[chosen] = math.inf if math.isnan(score) else score
            self._bar.total = self._bar.total and max(self._bar.total, self._bar.n + 1)
            self._bar.update()
        return Scored(chosen, self._scores[chosen], self._fitted[chosen])

    def is_better(self, trial: Scored, other: Scored, margin: float) -> bool:
        """By this share of the divergence. A metric's zero means nothing, so any gain in it counts."""
        return trial.score < (other.score * (1 - margin) if self.metric is None else other.score)

    def shown(self, trial: Scored) -> float:
        return trial.score if self.metric is None else -trial.score

    def put_on(self, trial: Scored) -> None:
        self._load(trial.layers)

    def _fit(self, remedies: frozenset[str]) -> None:
        """Leave the network with these remedies. Each is fitted on top of those that come before it in the signal."""
        if remedies in self._fitted:
            return self._load(self._fitted[remedies])
        last = next((name for name in (GAINS, PATCHES, RANGES) if name in remedies), None)
        self._fit(frozenset() if last is None else remedies - {last})
        if last is None:
            self._fit_inputs(remedies)
        elif last == GAINS:
            self._fit_gains()
        else:
            fitter = RangeSearch() if last == RANGES else PatchMeans(self._with_patches)
            self._pass(fitter)
            fitter.finish()
        self._fitted[remedies] = self._state()

    def _pass(self, compute: passes.Compute) -> None:
        for batch in self.sample.fitted.batches:
            passes.run(self.net, batch, compute)

    def _fit_inputs(self, remedies: Collection[str]) -> None:
        adapted = {module for module, channels in self._channels.items() if channels.remedies() & set(remedies)}
        with ExitStack() as stack:
            for module in (one for one in self._channels if one in adapted):
                module.set_corrections(self._channels[module].adaptation(remedies))
                stack.enter_context(module.calibrated_with(Calibration()))
            self._pass(lambda call, pad: calibrating(call, pad) if call.layer.module in adapted else call.digital())

    def _fit_gains(self) -> None:
        gains = OutputGains(self._products)
        for index, batch in enumerate(self.sample.fitted.batches):
            gains.next_batch()
            for compute in gains.digitally, gains.on_chip:
                passes.run(self.net, batch, compute, -1 - index)
        gains.finish()

    def _divergence(self) -> float:
        divergence = Divergence()
        for index, (batch, digital) in enumerate(zip(self.sample.held_out.batches, self.sample.digital, strict=True)):
            divergence.add(passes.run(self.net, batch, passes.on_chip, index)(), digital)
        if divergence.value is None:
            raise ValueError(
                "adapt finds nothing to compare in this model's output: no floating-point tensor that is not all zero "
                "and has the digital model's shape. Give it metric=, a function that scores the network."
            )
        return divergence.value

    def _metric(self, metric: Callable[[Any], Any]) -> float:
        with passes.only_looking(self.net):
            return one_number(metric(self.net))

    def _state(self) -> dict[Any, _Fitted]:
        return {
            module: _Fitted(
                copy.deepcopy(module.digital_corrections)
                if module.digital_corrections is not None and module.digital_corrections.state_dict()
                else None,
                module.read_input_range(),
                {
                    key: value.clone()
                    for key, value in module.named_buffers()
                    if not key.startswith("digital_corrections.")
                },
            )
            for module in self._channels
        }

    def _load(self, state: dict[Any, _Fitted]) -> None:
        for module, (adaptation, input_range, buffers) in state.items():
            module.set_corrections(adaptation and adaptation.following(module.digital_corrections))
            for key, value in buffers.items():
                module.get_buffer(key).copy_(value)
            if input_range is not None:
                module.write_input_range(input_range)
