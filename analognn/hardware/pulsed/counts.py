"""Counting the pulses that training has sent."""

from __future__ import annotations

from typing import Any

from torch import nn

from analognn.graph import GraphError
from analognn.hardware.pulsed.layer import PulsedLayer
from analognn.hardware.targets import layers_by_name


def count_pulses(net: nn.Module) -> list[dict[str, Any]]:
    """Count the pulses that each layer's devices have had, since the network was converted.

    The counts are part of the `state_dict`, so they go on after a checkpoint.

    Args:
        net: A network with layers on a `PulsedCrossbar`, or a module that contains one.

    Returns:
        A row for each such layer, for a data frame. It has its name as `layer`, its number of `weights`, the `steps`
        that it has made, the `pulses` to its weights' devices, and the `fast_pulses` to its hidden array.

    Raises:
        GraphError: No layer is on a `PulsedCrossbar`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.PulsedCrossbar(), x)
        >>> net(x).square().mean().backward()
        >>> torch.optim.SGD(net.parameters(), lr=0.5).step()
        >>> ann.hardware.count_pulses(net)
        [{'layer': '0', 'weights': 8, 'steps': 1, 'pulses': ..., 'fast_pulses': 0}]
    """
    rows = [
        {"layer": name, "weights": layer.product.rows * layer.product.outputs}
        | {count: getattr(layer.module.memory.counters, count) for count in ("steps", "pulses", "fast_pulses")}
        for name, layer in layers_by_name(net, "count_pulses", None).items()
        if isinstance(layer.module, PulsedLayer)
    ]
    if not rows:
        raise GraphError("count_pulses found no layer on a PulsedCrossbar, and only that chip is trained by pulses.")
    return rows
