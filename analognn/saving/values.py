"""The parts of edits as JSON, and back.

Numbers, text, None, lists and dicts with text keys stand for themselves. Anything else is a dict with one of the tags
below, which start with "$". Tensors are kept aside, and the model's own modules and tensors are only named.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analognn._settings import Checked
from analognn._torch_private import MODULE_INTERNALS
from analognn.graph import GraphError
from analognn.saving.names import Names

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$size": torch.Size}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$ordered": OrderedDict}


def _parts_of(model: nn.Module) -> dict[str, Any]:
    named = model.named_modules(), model.named_parameters(), model.named_buffers()
    return {name: part for pairs in named for name, part in pairs}


class Encoder:
    """`tensors` starts with those that are saved anyway, and gains the others that it meets."""

    def __init__(self, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        self.names, self.tensors = Names(), tensors
        self._in_model = {id(part): name for name, part in _parts_of(model).items()}
        self._keys = {id(tensor): key for key, tensor in tensors.items()}
        self._objects: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            return self(value.item())
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is list:
            return list(map(self, value))
        if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self(item) for key, item in value.items()}
        for tag, known in (_COLLECTIONS | _MAPPINGS).items():
            if kind is known:
                items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
                return {tag: self(list(map(list, value.items())) if tag in _MAPPINGS else list(items))}
        if id(value) in self._in_model:
            return {"$model": self._in_model[id(value)]}
        if kind is torch.dtype:
            return {"$dtype": str(value).removeprefix("torch.")}
        if kind is np.ndarray:
            return {"$array": self(torch.from_numpy(value.copy()))}
        if kind in (Tensor, nn.Parameter):
            key = self._keys.setdefault(id(value), f"edits.{len(self.tensors)}")
            self.tensors[key] = value
            return {"$tensor": key} | ({"learned": value.requires_grad} if kind is nn.Parameter else {})
        if inspect.isclass(value) or inspect.isroutine(value):
            return {"$name": self.names.name_of(value)}
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, nn.Module):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return {"$made": self.names.name_of(kind), "settings": self(fields)}
        if id(value) in self._objects:
            return {"$again": self._objects[id(value)][0]}
        if kind.__new__ is not object.__new__ or not isinstance(state := value.__getstate__() or {}, dict):
            raise GraphError(f"It holds a {kind.__name__}, which is more than its attributes. Keep tensors and numbers")
        self._objects[id(value)] = (number := len(self._objects)), value
        # Most of a module's own tables are empty, and differ between versions of torch. Loading makes them anew.
        state = {key: one for key, one in state.items() if key not in MODULE_INTERNALS or one}
        return {"$object": self.names.name_of(kind), "number": number, "attributes": self(state)}


class Decoder:
    """It calls nothing but the constructors of dataclasses and `__setstate__`, of the classes in `names`."""

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor], names: Names) -> None:
        self._in_model, self._tensors, self._names = _parts_of(model), tensors, names
        self._device = next((one.device for one in model.parameters()), torch.device("cpu"))
        self._made: dict[Any, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, dict):
            return value
        if (tag := next((key for key in value if key.startswith("$")), None)) is None:
            return {key: self(item) for key, item in value.items()}
        if tag in _COLLECTIONS or tag in _MAPPINGS:
            return (_COLLECTIONS | _MAPPINGS)[tag](self(value[tag]))
        return self._tagged(tag, value[tag], value)

    def _tagged(self, tag: str, name: Any, value: dict[str, Any]) -> Any:
        match tag:
            case "$float":
                return float(name)
            case "$model":
                return self._in_model[name]
            case "$dtype" if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            case "$array":
                return self(name).cpu().numpy()
            case "$tensor":
                if name not in self._made:
                    tensor = self._tensors[name].to(self._device, copy=True)
                    self._made[name] = nn.Parameter(tensor, value["learned"]) if "learned" in value else tensor
                return self._made[name]
            case "$name":
                return self._names[name]
            case "$made" if dataclasses.is_dataclass(kind := self._names[name]):
                return kind(**self(value["settings"]))  # type: ignore[operator]
            case "$again":
                return self._made[name]
            case "$object":
                return self._object(self._names[name], value)
        raise ValueError(f"{tag!r:.40} with {name!r:.80} means nothing")

    def _object(self, kind: type, value: dict[str, Any]) -> Any:
        made: Any = object.__new__(kind)
        self._made[value["number"]] = made
        if isinstance(made, nn.Module):
            nn.Module.__init__(made)
        getattr(made, "__setstate__", vars(made).update)(self(value["attributes"]))
        for name, check in made.checks.items() if isinstance(made, Checked) else ():  # the file may have been edited
            check(f"{kind.__name__}'s {name}", getattr(made, name))
        return made
