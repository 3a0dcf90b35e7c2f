"""Running a network only to look at it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from analognn.graph import Network
from analognn.graph.introspect import outside_checkpoint, outside_inference_mode, planner_of, sandboxed
from analognn.hardware import after_step


def modules_of(net: Network) -> list[nn.Module]:
    """The source's modules, and those that edits have added."""
    added = (one.module for _, _, one in planner_of(net).edit_list.added())
    return list(dict.fromkeys(inner for module in (net.source, *added) for inner in module.modules()))


@contextmanager
def untouched(net: Network) -> Iterator[None]:
    """Afterwards, buffers, chips, training flags and generators are as they were."""
    planner = planner_of(net)
    with planner.lock, outside_inference_mode(), outside_checkpoint(), after_step.suspended():
        planner.follow_training_flags()
        try:
            with sandboxed(modules_of(net)):
                yield
        finally:
            planner.follow_training_flags()
