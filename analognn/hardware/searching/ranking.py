"""Turning layers on and off in a copy of a network, to rank them. `sensitivity` and `search` both start from this."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from analognn.graph import Network
from analognn.graph.introspect import display, parts_of, planner_of, sandboxed


@dataclass(frozen=True)
class LayerCost:
    """One row of a `Ranking`.

    Attributes:
        layer: The name of the layer, or of the effect.
        cost: The mean of what the digital model loses with only this one analog, and what the analog network gains with
            only this one digital.
        alone: The metric with only this one analog.
        without: The metric with only this one digital.
    """

    layer: str  # or the effect
    cost: float  # the mean of `digital - alone` and `without - analog`
    alone: float  # the metric with only this layer on its hardware
    without: float  # with only this layer digital


def rank(
    names: Sequence[str], score: Callable[[Collection[str]], float], analog: float
) -> tuple[float, tuple[LayerCost, ...]]:
    """The score with all turned off, and a row for each, the costliest first.

    `score` is given the names that are to be on, and gave `analog` with all of them.
    """
    digital, rows = score(()), []
    for name in names:
        alone, without = score({name}), score(set(names) - {name})
        rows.append(LayerCost(display(name), (digital - alone + without - analog) / 2, alone, without))
    return digital, tuple(sorted(rows, key=lambda row: -math.inf if math.isnan(row.cost) else -row.cost))


def working_copy(net: Network) -> Network:
    """A copy of a network's edits and chips, on the same source."""
    planner = planner_of(net)
    return Network(net.source, copy.deepcopy(planner.edit_list, parts_of(net.source)), planner.example, net.engine)


@contextmanager
def scoring_a_copy(original: Network) -> Iterator[None]:
    """For a user's metric. It cannot call the original, and what it does to the shared source is undone."""
    planner = planner_of(original)
    call_wrapper, planner.call_wrapper = planner.call_wrapper, _refuse
    try:
        # Only the source is put back. The copy's chips stay programmed from one score to the next.
        with sandboxed(list(original.source.modules())), torch.no_grad():
            yield
    finally:
        planner.call_wrapper = call_wrapper


def _refuse(*_: object) -> None:
    raise ValueError(
        "The metric called the original network, whose layers are never turned off or changed. "
        "Call the one that it is given, as in lambda net: evaluate(net, data.test)."
    )
