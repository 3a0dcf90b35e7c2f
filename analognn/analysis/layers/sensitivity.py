"""What each layer's hardware costs, found by turning it on and off."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from analognn.analysis.grouping import Layers, acts_forward
from analognn.analysis.isolation import untouched
from analognn.analysis.to_json import to_plain
from analognn.graph import GraphError, Network
from analognn.graph.introspect import (
    Added,
    Conversion,
    Edit,
    EditList,
    Replace,
    display,
    parts_of,
    planner_of,
    sandboxed,
)


@dataclass(frozen=True)
class LayerCost:
    layer: str
    cost: float  # the mean of `digital - alone` and `without - analog`
    alone: float  # the metric with only this layer on its hardware
    without: float  # with only this layer digital


@dataclass(frozen=True)
class Ranking:
    """What each layer's hardware costs, from `sensitivity`, in the units of its metric.

    `digital` and `analog` are the metric with every layer so. `layers` has a row for each, the costliest first.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ranking = ann.analysis.sensitivity(net, lambda net: -(net(x) - model(x)).norm(), progress=False)
        >>> ranking.analog < ranking.digital
        True
    """

    digital: float
    analog: float
    layers: tuple[LayerCost, ...]  # the costliest first

    @property
    def verdict(self) -> str:
        top = self.layers[0]
        if not top.cost > 0:
            return "No layer's hardware lowers the score."
        change = f"from {self.analog:.3g} to {top.without:.3g}"
        return f'"{top.layer}" costs most: making only it digital takes the score {change}.'

    def to_dict(self) -> dict[str, Any]:
        return to_plain(self) | {"verdict": self.verdict}

    def __repr__(self) -> str:
        from tabulate import tabulate

        headers = "layer", "cost", "only it analog", "only it digital"
        table = tabulate(list(map(astuple, self.layers)), headers, floatfmt=".4f", disable_numparse=[0])
        return f"{table}\n\nAll digital: {self.digital:.4f}. All analog: {self.analog:.4f}."


def sensitivity(net: Network, metric: Callable[[Network], Any], *, progress: bool = True) -> Ranking:
    """Rank layers by how much of a metric their chip, splices or replacement costs. `net` is left as it was.

    Args:
        net: A converted or edited network.
        metric: A function from a network to one number, where higher is better. It must call the network that it is
            given, which is a copy. It runs twice for each layer and twice more, in evaluation mode, without gradients,
            and each time with the same noise.
        progress: Whether to show a progress bar.

    Returns:
        A `Ranking`, which prints as a table.

    Raises:
        GraphError: The network has no chip and no forward splice.
        TypeError: The metric does not return one number.
        ValueError: The metric calls the original network.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ranking = ann.analysis.sensitivity(net, lambda net: -(net(x) - model(x)).norm(), progress=False)
    """
    with untouched(net):
        switches = _Switches(net)
        if not (everything := set(switches.groups)):
            raise GraphError("This network has no hardware and no forward splice to rank. Use convert() or splice().")
        with tqdm(total=2 * len(everything) + 2, desc="sensitivity", leave=False, disable=not progress) as bar:

            def score(analog: Collection[str]) -> float:
                bar.update()
                return switches.score(analog, metric)

            analog = score(everything)
            everything = set(switches.regrouped())  # the metric may have reached layers that had never run
            bar.total = 2 * len(everything) + 2
            digital = score(())
            scores = {layer: (score({layer}), score(everything - {layer})) for layer in switches.groups}
    rows = [
        LayerCost(display(layer), (digital - alone + without - analog) / 2, alone, without)
        for layer, (alone, without) in scores.items()
    ]
    return Ranking(
        digital, analog, tuple(sorted(rows, key=lambda row: -math.inf if math.isnan(row.cost) else -row.cost))
    )


class _Switches:
    """A copy of a network's edits, on the same source, in which each layer's can be turned off."""

    def __init__(self, net: Network) -> None:
        planner = planner_of(net)
        self._layers = Layers(planner.example_plan())
        self._edits: EditList = copy.deepcopy(planner.edit_list, parts_of(net.source))
        self._net = Network(net.source, self._edits, planner.example, net.engine)
        self._original = planner
        self.regrouped()

    def regrouped(self) -> Collection[str]:
        """Note what each layer has, while all are turned on."""
        self.groups: dict[str, list[tuple[Edit, str, list[Added]]]] = defaultdict(list)
        for edit in filter(acts_forward, self._edits.edits):
            for key, group in edit.added.items():
                self.groups[self._layers.of(edit, key, group[0].path)].append((edit, key, group))
        return self.groups

    def score(self, analog: Collection[str], metric: Callable[[Network], Any]) -> float:
        for layer, groups in self.groups.items():
            for edit, key, group in groups:
                _switch(edit, key, group, layer in analog)
        planner = planner_of(self._net)
        (planner.reset if self._edits.of(Replace) else planner.replan)()
        call_wrapper, self._original.call_wrapper = self._original.call_wrapper, _refuse
        try:
            # Only the source is put back. The copy's chips stay programmed from one score to the next.
            with sandboxed(list(self._net.source.modules())), torch.no_grad():
                value = metric(self._net.eval())
        finally:
            self._original.call_wrapper = call_wrapper
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            raise TypeError(f"The metric returned a {type(value).__name__}. It must return one number.")
        return float(value)


def _refuse(*_: object) -> None:
    raise ValueError(
        "The metric called the original network, whose layers are never turned off. "
        "Call the one that it is given, as in lambda net: evaluate(net, data.test)."
    )


def _switch(edit: Edit, key: str, group: list[Added], on: bool) -> None:
    if isinstance(edit, Conversion):
        next(layer for layer in edit.layers.values() if layer.name == key).enabled = on
    elif on:
        edit.added[key] = group
    elif isinstance(edit, Replace):
        edit.added.pop(key, None)
    else:  # as many, so that the others at this site keep their streams of noise
        edit.added[key] = [replace(added, module=nn.Identity()) for added in group]
