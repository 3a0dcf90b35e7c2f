"""Putting a candidate on a copy of the network, ranging it, and measuring its metric and its cost."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from analognn._wording import quoted
from analognn.graph import GraphError, Network, converted_layers
from analognn.graph.introspect import Conversion, planner_of
from analognn.hardware.batches import call_with
from analognn.hardware.control import configure, evaluate_chips
from analognn.hardware.costs.meter import cost
from analognn.hardware.costs.record import Cost
from analognn.hardware.deployment import passes
from analognn.hardware.deployment.ranges import read_ranges
from analognn.hardware.layer import Calibration, ProgrammedLayer
from analognn.hardware.searching.point import DesignPoint, forget_output_gains
from analognn.hardware.searching.ranking import scoring_a_copy, working_copy
from analognn.hardware.searching.space import Candidate, SearchSpace
from analognn.hardware.targets import one_number
from analognn.hardware.technology import Technology


class Score(NamedTuple):
    """Of one candidate, on the search's own chip."""

    metric: float
    energy: float
    layers: list[float]  # the energy of each `Choosable` on its chip


class Scorer:
    """Holds the copy on which all candidates are tried. It has the original's seed and age."""

    space: SearchSpace

    def __init__(
        self,
        net: Network,
        metric: Callable[[Network], Any],
        call: tuple[Any, dict[str, Any] | None],
        batches: Sequence[Any] | None,
        technology: Technology,
    ) -> None:
        self._original, self.net = net, working_copy(net)
        self._metric, self._call, self._batches, self._technology = metric, call, batches, technology
        self.calibration, self.notes = Calibration(), list[str]()
        layers = converted_layers(self.net)
        self.seed = next((one.module.seed for one in layers if isinstance(one.module, ProgrammedLayer)), 0)
        ages: list[Any] = [layer.module.age for layer in layers if layer.is_as_programmed()]
        self.age: float | None = max(ages, default=None)
        if forget_output_gains(self.net):
            self.notes.append("The output gains of adapt are left out, since they were measured for one chip.")

    def cost(self) -> Cost:
        found = cost(self.net, *self._call, technology=self._technology)
        if found.unknown:
            raise GraphError(
                f"search cannot compare energies: {quoted(found.unknown, limit=3)} has no cost model. Use a "
                "Crossbar, an MZIMesh or a RingBank, or give your own chip's layer a cost method."
            )
        return found

    def set(self, candidate: Candidate) -> None:
        """Give the copy these settings, and ranges that suit them."""
        for one, option in zip(self.space.layers, candidate, strict=True):
            for layer in one.layers if option is not None and one.settings else ():
                configure(self.net, only=layer.name, **self.space.settings(one, option))  # type: ignore[arg-type]
        self.turn_on([one.name for one, option in zip(self.space.layers, candidate, strict=True) if option is not None])
        conversions = planner_of(self.net).edit_list.of(Conversion)
        with passes.only_looking(self.net), passes.calibration(conversions, self.calibration):
            if self._batches is None:
                args, kwargs = passes.copy_of(self._call)
                self.net(*(args if type(args) is tuple else (args,)), **kwargs or {})
            else:
                passes.each_batch(self._batches, "search", lambda batch: call_with(self.net, passes.copy_of(batch)))

    def turn_on(self, names: Collection[str]) -> None:
        for one in self.space.layers:
            for layer in one.layers:
                layer.enabled = one.name in names
        planner_of(self.net).replan()

    def on_chips(self, seeds: Sequence[int], with_cost: bool = True) -> list[dict[str, Any]]:
        """A row for each, with its `metric` and its `cost`. The noise follows from the seed."""

        def measure(net: Network) -> dict[str, Any]:
            with scoring_a_copy(self._original):
                value = one_number(self._metric(net))
            return {"metric": value, "cost": self.cost() if with_cost else None}

        ages = None if self.age is None else [self.age]
        return evaluate_chips(self.net, measure, chips=seeds, ages=ages, progress=False)

    def score(self, candidate: Candidate) -> Score:
        self.set(candidate)
        (row,) = self.on_chips([self.seed])
        energies = {layer["layer"]: layer["energy"] for layer in row["cost"].layers}
        layers = [sum(energies.get(layer.name, 0.0) for layer in one.layers) for one in self.space.layers]
        return Score(row["metric"], row["cost"].energy, layers)

    def point(self, seeds: Sequence[int]) -> tuple[DesignPoint, tuple[str, ...]]:
        """The copy as it is now, scored on these chips, and what its cost assumes."""
        rows = self.on_chips(seeds)
        values, means = [row["metric"] for row in rows], partial(_mean_of, [row["cost"] for row in rows])
        settings: dict[str, dict[str, Any] | None] = {}
        adc_ranges = {}
        for one, layer in ((group, layer) for group in self.space.layers for layer in group.layers):
            chip: Any = getattr(layer.module, "hardware", None)
            settings[layer.name] = {name: getattr(chip, name) for name in one.settings} if layer.enabled else None
            if layer.enabled and self.calibration.adc and "adc" in getattr(layer.module, "calibration_options", ()):
                adc_ranges[layer.name] = chip.out_bound
        ranges = read_ranges(self.net).items()
        mean = statistics.fmean(values)
        point = DesignPoint(
            mean,
            (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5 if len(values) > 1 else None,
            means("energy"),
            means("latency"),
            means("area"),
            settings,
            {name: value for name, value in ranges if value is not None and settings.get(name) is not None},
            adc_ranges,
            {layer.name: one.parameter for one in self.space.layers for layer in one.layers},
        )
        return point, rows[0]["cost"].notes


def _mean_of(costs: Sequence[Cost], name: str) -> float:
    return statistics.fmean(getattr(one, name) for one in costs)
