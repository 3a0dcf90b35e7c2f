"""The digital weights that training starts from."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from analognn._wording import quoted
from analognn.experiment import checkpoint
from analognn.experiment.errors import ExperimentError

_HOLDERS = "state_dict", "model_state_dict", "model"  # where training scripts put the weights
_WRAPPERS = "module.", "_orig_mod."  # what DDP and torch.compile put before each key
_SAVE = "Save the weights with torch.save(model.state_dict(), path), or give a run's folder."


def weights(source: nn.Module | Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Tensor]:
    """The model's own entries. Those of a chip are left out."""
    label = f'start_from = "{source}"' if isinstance(source, str | os.PathLike) else "start_from"
    found: Any = _read(Path(source), label) if isinstance(source, str | os.PathLike) else source
    if isinstance(found, nn.Module):
        found = found.state_dict()
    if isinstance(found, Mapping):
        found = next((found[key] for key in _HOLDERS if isinstance(found.get(key), Mapping)), found)
    if not isinstance(found, Mapping) or not all(isinstance(key, str) for key in found):
        raise ExperimentError(f"{label} holds a {type(found).__name__}, and no state dict. {_SAVE}")
    return {key: value for key, value in found.items() if "analog" not in key.split(".")[:2]}


def load(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """All of it or nothing."""
    state, own = dict(state), model.state_dict()
    for prefix in _WRAPPERS * 2:
        if not any(key.startswith(prefix) for key in own):
            consume_prefix_in_state_dict_if_present(state, prefix)
    faults = []
    if missing := [key for key in own if key not in state]:
        faults.append(f"lacks {quoted(missing, limit=3)}")
    if extra := [key for key in state if key not in own]:
        faults.append(f"has {quoted(extra, limit=3)}, which the model has not")
    for key in (key for key in own if key in state and isinstance(own[key], Tensor) and not faults):
        if (shape := tuple(getattr(state[key], "shape", ()))) != own[key].shape or not torch.is_tensor(state[key]):
            faults.append(f'has the shape {shape} for "{key}", where the model has {tuple(own[key].shape)}')
    if faults:
        raise ExperimentError(f"start_from {', and '.join(faults)}. Give weights of the same model, with its options.")
    model.load_state_dict(state)


def _read(path: Path, label: str) -> Any:
    file = checkpoint.latest(path) if path.is_dir() else path
    if file is None or not file.is_file():
        raise ExperimentError(f"{label} {'holds no checkpoint' if path.is_dir() else 'does not exist'}. {_SAVE}")
    if file.stat().st_size > checkpoint.MAX_BYTES:
        raise ExperimentError(f"{label} is over 16 GiB, which is the most that is read.")
    if path.is_dir():
        return checkpoint.load(file).network
    try:
        is_pickle = file.suffix != ".safetensors"
        found = torch.load(file, map_location="cpu", weights_only=True) if is_pickle else load_file(file)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ExperimentError(
            f"{label} cannot be read as plain tensors: it is damaged, of another kind, or a whole model. {_SAVE}"
        ) from error
    is_ours = isinstance(found, dict) and {"format", "network"} <= found.keys()
    return checkpoint.load(file).network if is_ours else found
