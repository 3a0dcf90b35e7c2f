"""Telling whether a model is built like the one that was saved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph import GraphError
from analognn.graph.introspect import warn

ANALOG = "analog."


def outline_of(model: nn.Module) -> dict[str, Any]:
    """What its `state_dict` does not show: each module's class, and which parameters are one."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return {
        "modules": {path: type(module).__name__ for path, module in model.named_modules(remove_duplicate=False)},
        "tied": {name: min(group) for group in names.values() if len(group) > 1 for name in group},
    }


def check_model(model: nn.Module, state: Mapping[str, Any], saved: Mapping[str, Any], folder: Path) -> None:
    own, outline = model.state_dict(), outline_of(model)
    sizes = {key: value.shape for key, value in own.items() if _has_shape(value) and _has_shape(state.get(key))}
    differences = {
        "lacks": [key for key in state if key not in own and not key.startswith(ANALOG)],
        "also has": [key for key in own if key not in state],
        "has another shape for": [key for key, shape in sizes.items() if shape != state[key].shape],
        "has no module": [path for path in saved["modules"] if path not in outline["modules"]],
        "differs in the tying of": sorted({key for key, _ in outline["tied"].items() ^ saved["tied"].items()}),
    }
    if found := [f"{words} {quoted(keys, limit=4)}" for words, keys in differences.items() if keys]:
        raise GraphError(f"The network in {folder} is for another model: this one {', and '.join(found)}.")
    if empty := [key for key in sizes if own[key].is_meta]:
        raise GraphError(f'"{empty[0]}" is on the meta device. Call model.to_empty(device=...), or build it on one.')
    # A class may only have been renamed, and the outermost is often a subclass.
    for path, kind in saved["modules"].items():
        if path and kind not in ((now := outline["modules"][path]), now.removeprefix("Lazy")):
            warn(f'"{path}" is a {now}, but was a {kind} in the network in {folder}. The results may differ.')
            break


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
