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
from analognn._torch_private import MODULE_INTERNALS, memory
from analognn.graph import GraphError
from analognn.saving.names import Names

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$size": torch.Size}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$ordered": OrderedDict}


class _Opaque(GraphError):
    """An object that is more than its attributes."""


def _parts_of(model: nn.Module) -> dict[str, Any]:
    named = model.named_modules(), model.named_parameters(), model.named_buffers()
    return {name: part for pairs in named for name, part in pairs}


class Encoder:
    """`tensors` starts with those that are saved anyway, and gains the others that it meets."""

    def __init__(self, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        self.names, self.tensors = Names(), tensors
        self._in_model = {id(part): name for name, part in _parts_of(model).items()}
        owned = (*model.named_parameters(), *model.named_buffers())
        self._memory = {memory(tensor): (name, tensor) for name, tensor in owned if tensor.numel()}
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
        if kind is complex:
            return {"$complex": self([value.real, value.imag])}
        if kind is list:
            return list(map(self, value))
        if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self._entry(key, item) for key, item in value.items()}
        for tag, known in (_COLLECTIONS | _MAPPINGS).items():
            if kind is known:
                items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
                return {tag: self(list(map(list, value.items())) if tag in _MAPPINGS else list(items))}
        if id(value) in self._in_model:
            return {"$model": self._in_model[id(value)]}
        if kind is torch.dtype:
            return {"$dtype": str(value).removeprefix("torch.")}
        if kind is torch.device:
            return {"$device": None}  # that of the model which it is loaded on
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return {"$array": self(torch.from_numpy(value.copy()))}
        if kind is Tensor and (shared := self._memory.get(memory(value))) and shared[1].dtype == value.dtype:
            start = value.storage_offset() - shared[1].storage_offset()  # it must go on following the model's
            return {"$view": shared[0], "as": [list(value.shape), list(value.stride()), start]}
        if kind in (Tensor, nn.Parameter):
            key = self._keys.setdefault(id(value), f"edits.{len(self.tensors)}")
            self.tensors[key] = value
            return {"$tensor": key} | ({"learned": value.requires_grad} if kind is nn.Parameter else {})
        if inspect.isclass(value) or inspect.isroutine(value) or kind is np.ufunc:
            return {"$name": self.names.name_of(value)}
        return self._object(value)

    def _entry(self, key: str, value: Any) -> Any:
        try:
            return self(value)
        except _Opaque as error:
            raise GraphError(f'Its "{key}" is or holds a {error}. Use numbers, text, tensors or lists there') from None

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind.__new__ is not object.__new__:
            raise _Opaque(kind.__name__)
        # A user's constructor may do more than store its arguments, so only those of the package are run again.
        if dataclasses.is_dataclass(value) and self.names.is_built_in(kind):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return {"$made": self.names.name_of(kind), "settings": self(fields)}
        if id(value) in self._objects:
            return {"$again": self._objects[id(value)][0]}
        if not isinstance(state := value.__getstate__() or {}, dict):
            raise _Opaque(kind.__name__)
        self._objects[id(value)] = (number := len(self._objects)), value
        # Most of a module's own tables are empty, and differ between versions of torch. Loading makes them anew.
        state = {key: one for key, one in state.items() if key not in MODULE_INTERNALS or one}
        return {"$object": self.names.name_of(kind), "number": number, "attributes": self(state)}


class Decoder:
    """It calls nothing but constructors and `__setstate__`, of the classes in `names`."""

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor], names: Names, casts: Mapping[Any, Any]) -> None:
        """`casts` leads from the saved model's type to this one's."""
        self._casts = casts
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
            case "$complex":
                return complex(*self(name))
            case "$device":
                return self._device
            case "$view":
                whole, (shape, strides, start) = self._in_model[name].detach(), value["as"]
                return whole.as_strided(shape, strides, whole.storage_offset() + start)
            case "$model":
                return self._in_model[name]
            case "$dtype" if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            case "$array":
                return self._tensors[name["$tensor"]].numpy().copy()
            case "$tensor":
                if name not in self._made:
                    tensor = self._tensors[name]
                    tensor = tensor.to(self._device, self._casts.get(tensor.dtype), copy=True)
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
