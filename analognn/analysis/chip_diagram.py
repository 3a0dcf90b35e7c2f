"""The inside of a converted layer as a small graph of plain data: its converters, its array and its noise."""

from __future__ import annotations

import itertools
from typing import Any

from torch import nn

from analognn.graph.introspect import describe
from analognn.hardware.crossbar.circuit.adc_tables import Thresholds
from analognn.kernels import draws_noise
from analognn.precision import Quantize, ReducePrecision, StochasticReducePrecision

_CONVERTERS = Thresholds, Quantize, ReducePrecision, StochasticReducePrecision
_ROLES = {"inputs": ("DAC", "input noise"), "weights": ("weight DAC", "weight noise")}


def chip_diagram(points: dict[str, Any], chip: str) -> dict[str, Any]:
    """`points` is a layer's entry in a node's `inside`. An edge is the positions of its two ends among the nodes."""
    branches = {"inputs": [_node("inputs", "")], "weights": [_node("weights", "")], "sums": [_node("array", chip)]}
    for name, (point, spliced) in points.items():
        nodes = branches.get(name, branches["sums"])
        nodes += [_node("devices", point.note)] if point.note else []
        # A backward graph is read from its end. The gradient meets a DAC behind the sums, and an ADC before the inputs.
        nodes += _stages(point.backward, "sums")[::-1] if name == "inputs" else []
        nodes += _stages(point.before, name)
        for one in spliced:  # a module, or the word for a stop
            nodes.append(
                _node(f"{one} at {name}", "", "stop")
                if isinstance(one, str)
                else _node(f"spliced at {name}", describe(one), "effect")
            )
        nodes += _stages(point.after, name)
        nodes += _stages(point.backward, "inputs")[::-1] if name != "inputs" else []
    inputs, weights, sums = branches.values()
    nodes, array = [*inputs, *weights, *sums], len(inputs) + len(weights)
    edges = [(start, array if end == len(inputs) else end) for start, end in itertools.pairwise(range(len(nodes)))]
    return {"nodes": nodes, "edges": edges}


def _stages(effects: nn.Module | None, point: str) -> list[dict[str, str]]:
    if isinstance(effects, nn.Sequential):
        return [node for effect in effects for node in _stages(effect, point)]
    if effects is None or getattr(effects, "only_scales", False):
        return []
    converter, noise = _ROLES.get(point, ("ADC", "noise"))
    role = converter if isinstance(effects, _CONVERTERS) else noise if draws_noise(effects) else type(effects).__name__
    return [_node(role, describe(effects))]


def _node(role: str, label: str, kind: str = "part") -> dict[str, str]:
    return {"name": role, "label": label, "kind": kind}
