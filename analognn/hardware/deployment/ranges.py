"""Reading and setting layers' input ranges by hand."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from analognn._wording import suggest
from analognn.graph import GraphError
from analognn.graph.introspect import display
from analognn.hardware.targets import layers_by_name


def read_ranges(net: nn.Module, only: Any = None) -> dict[str, float | None]:
    """Read each layer's input range, which is the input that its converter's full scale stands for.

    After `adapt`, it is in the units of the corrected input.

    Args:
        net: A converted network, or a module that contains one.
        only: Modules with their descendants, as for `ann.before`, or the name of a layer. None means all layers.

    Returns:
        The range of each layer, by its name. It is None where it is unset, follows each vector, or the chip has none.

    Raises:
        GraphError: No converted layer is selected.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.calibrate(net, [x], quantile=1)
        >>> ann.hardware.read_ranges(net)["0"] == x.abs().max().item()
        True
    """
    return {name: layer.module.read_input_range() for name, layer in layers_by_name(net, "read_ranges", only).items()}


def write_ranges(net: nn.Module, values: Mapping[str, float | None]) -> None:
    """Set layers' input ranges, as `calibrate` does. If any value is refused, nothing changes.

    Args:
        net: A converted network, or a module that contains one.
        values: Ranges by the layers' names, as `read_ranges` gives them. A layer with None, or with no entry, stays.

    Raises:
        TypeError: `values` is no dict, or a range is no number.
        ValueError: A name is unknown, a range is not positive and finite, or a layer's chip has no fixed range.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.write_ranges(net, {"0": 4.0, "2": 2.5})
        >>> ann.hardware.read_ranges(net)
        {'0': 4.0, '2': 2.5}
    """
    layers = layers_by_name(net, "write_ranges", None)
    if not isinstance(values, Mapping):
        raise TypeError(f"write_ranges got {values!r}. Give a dict from each layer's name to its range.")
    changes: list[tuple[Any, float]] = []
    for name, value in values.items():
        if name not in layers:
            raise GraphError(f"write_ranges found no converted layer {name!r}. {suggest(name, list(layers))}")
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f'The range of "{display(name)}" must be a number, not {value!r}.')
        if not 0 < value < math.inf:
            raise ValueError(f'The range of "{display(name)}" must be positive and finite, not {value}.')
        if (module := layers[name].module).has_input_range is None:
            raise GraphError(
                f'"{display(name)}" has no fixed range to set on this {type(module.hardware).__name__}. A Crossbar has '
                'one with input_range="static" and a converter or noise, and a SignalChain with autorange=True.'
            )
        changes.append((module, float(value)))
    for module, value in changes:
        module.write_input_range(value)
