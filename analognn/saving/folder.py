"""The two files of a saved network.

The JSON file names the file of tensors, whose name is new each time. So replacing the JSON file is the one step that
makes a save count, and a save that is cut short leaves the last one whole.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from analognn import __version__, _files
from analognn.graph import GraphError

FORMAT = 1
INDEX = "analognn.json"
MAX_INDEX_BYTES = 64 * 2**20
_TENSORS = re.compile(r"analognn-[0-9a-f]{8}\.safetensors")


def write(folder: Path, content: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    name = f"analognn-{secrets.token_hex(4)}.safetensors"
    complex_keys = [key for key, tensor in tensors.items() if tensor.is_complex()]
    index = {"format": FORMAT, "analognn": __version__, "tensors": name, "complex": complex_keys, **content}
    text = json.dumps(index, indent=1, allow_nan=False).encode()
    if len(text) > MAX_INDEX_BYTES:
        raise GraphError(f"The edits take {len(text):,} bytes, and the limit is 64 MiB. Keep large tables in buffers.")
    stored = _storable(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _files.write_with(folder / name, lambda path: save_file(stored, path))
        _files.write(folder / INDEX, text)
    except SafetensorError as error:
        raise OSError(f"{folder / name} could not be written: {error}") from error
    for old in folder.iterdir():
        if old.name != name and _TENSORS.fullmatch(old.name):
            old.unlink(missing_ok=True)


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Real, dense, and each in memory of its own, as safetensors wants them."""
    stored, seen = {}, set()
    for key, tensor in tensors.items():
        if tensor.is_meta or tensor.layout != torch.strided or type(tensor.data) is not Tensor:
            raise GraphError(f'"{key}" is sparse, sharded or without values, and cannot be saved. Make it a plain one.')
        tensor = tensor.detach().resolve_conj().cpu().contiguous()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        stored[key] = tensor.clone() if (memory := tensor.untyped_storage().data_ptr()) in seen else tensor
        seen.add(memory)
    return stored


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = folder / INDEX
    if not path.is_file():
        raise FileNotFoundError(f"There is no {INDEX} in {folder}. Give the folder that ann.save wrote.")
    if (size := path.stat().st_size) > MAX_INDEX_BYTES:
        raise GraphError(f"{path} has {size:,} bytes, and the limit is 64 MiB. It is no saved network.")
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(index, dict) or type(found := index.get("format")) is not int or found < 1:
        raise damaged(path, "it has no format number")
    if found > FORMAT:
        raise GraphError(f"{path} has format {found}, which a newer analognn wrote. Upgrade analognn.")
    if not _TENSORS.fullmatch(name := str(index.get("tensors"))):
        raise damaged(path, f"{name!r:.80} is no name for its file of tensors")
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{folder} lacks {name}, which holds the weights. Copy the whole folder.")
    try:
        tensors = load_file(folder / name)
        # A copy, since the file aligns the parts and not the pairs, which would crash torch.
        return index, tensors | {key: torch.view_as_complex(tensors[key].clone()) for key in index["complex"]}
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise damaged(folder / name, error) from error


def damaged(path: Path, cause: object) -> GraphError:
    cause = f"{cause} is missing" if isinstance(cause, KeyError) else cause
    return GraphError(f"{path} is damaged: {str(cause)[:300].rstrip('.')}. Copy it again, or save the network again.")
