"""Recording is a real forward pass, and so is an analysis. This keeps them from leaving a mark on the model."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analognn._torch_private import (
    TransparentMode,
    children_by_name,
    is_wrapped,
    memory,
    parameter_store,
    set_version,
    version,
    without_function_modes,
    written_arguments,
)
from analognn.graph.model.attributes import COLLECTIONS, same, same_items
from analognn.graph.model.reachable import MAX_ITEMS, attribute_places, global_names, reachable
from analognn.graph.model.rng_state import GENERATORS, generator_state, generators_restored, set_generator_state


class _TensorState:
    """Values are copied only when something is about to write to them, since a model's weights may be large."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data, self.version = tensor, tensor.data, version(tensor)
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.grad = tensor.grad if tensor.is_leaf else None
        self.attributes = dict(vars(tensor))
        self.values: Tensor | None = None

    def keep_values(self) -> None:
        if self.values is None:
            self.values = self.data.clone()

    def restore(self) -> None:
        tensor = self.tensor
        if self.is_leaf and not tensor.is_leaf:
            with suppress(RuntimeError):  # a view cannot be detached in place
                tensor.detach_()
        if tensor.layout is torch.strided and (memory(tensor), tensor.shape) != (memory(self.data), self.data.shape):
            tensor.data = self.data
        if self.values is not None:
            with torch.inference_mode(tensor.is_inference()):
                self.data.copy_(self.values)
            set_version(tensor, self.version)  # or a backward pass that is still to come would fail
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
        _refill(vars(tensor), self.attributes)


class Sandbox(TransparentMode):
    """All that some modules can reach, as it was at one moment. As a mode, it sees writes to their tensors coming."""

    def __init__(self, modules: Sequence[nn.Module], through_code: bool) -> None:
        super().__init__()
        self._sizes = [(module, _size(module)) for module in modules]
        self._collections: list[tuple[str, Any, Any]] = []
        self._variables: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = []
        self._tensors: dict[int, list[_TensorState]] = {}
        for label, value in reachable(modules, through_code):
            if isinstance(value, COLLECTIONS):
                self._collections.append((label, value, _contents(value)))
            elif isinstance(value, Tensor) and not is_wrapped(value) and not nn.parameter.is_lazy(value):
                self._keep_tensor(value)
            elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= MAX_ITEMS:
                self._variables.append((lambda: None, partial(np.copyto, value), value.copy()))
            elif isinstance(value, types.CellType) and value != types.CellType():
                self._keep_variable(partial(getattr, value, "cell_contents"), partial(setattr, value, "cell_contents"))
            elif isinstance(value, types.FunctionType) and through_code:
                for name in global_names(value):
                    self._keep_variable(partial(value.__globals__.get, name), partial(setitem, value.__globals__, name))
            elif isinstance(value, GENERATORS):
                self._variables.append((lambda: None, partial(set_generator_state, value), generator_state(value)))
            elif through_code or not isinstance(value, type | types.ModuleType):
                for place in attribute_places(value):
                    self._keep_variable(partial(getattr, *place, None), partial(setattr, *place))

    def _keep_variable(self, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        self._variables.append((get, put, get()))

    def _keep_tensor(self, tensor: Tensor) -> None:
        self._tensors.setdefault(memory(tensor), []).append(state := _TensorState(tensor))
        if state.grad is not None:
            self._keep_tensor(state.grad)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            for tensor in written_arguments(func, args, kwargs or {}):
                self.before_write(tensor)
            return func(*args, **(kwargs or {}))

    def before_write(self, tensor: Tensor) -> None:
        for state in self._tensors.get(memory(tensor) or -1, ()):
            state.keep_values()

    def nested_change(self) -> str | None:
        """The attribute that leads to a collection or an object which has changed."""
        changed = (label for label, now, then in self._collections if label and not same_items(then, now))
        return next(changed, None)

    def wrote_parameter(self) -> bool:
        """Also by operators such as `_foreach_lerp_`, which leave no trace in a tensor's version while a mode is on."""
        states = (state for states in self._tensors.values() for state in states)
        return any(state.values is not None and isinstance(state.tensor, nn.Parameter) for state in states)

    def restore(self) -> None:
        # A module that built its layers on this first call must go on knowing that.
        grown = [module for module, size in self._sizes if _size(module) != size]
        built = {id(store) for module in grown for store in (vars(module), parameter_store(module))}
        for _, collection, contents in self._collections:
            if id(collection) not in built:
                _refill(collection, contents)
        for get, put, value in self._variables:
            if not same(get(), value):
                put(value)
        for states in self._tensors.values():
            for state in reversed(states):
                state.restore()


def _size(module: nn.Module) -> tuple[int, int]:
    return sum(value is not None for _, value in parameter_store(module).items()), len(children_by_name(module))


def _contents(collection: Any) -> Any:
    return (
        dict(collection)
        if isinstance(collection, dict)
        else set(collection)
        if isinstance(collection, set)
        else list(collection)
    )


def _refill(collection: Any, contents: Any) -> None:
    if same_items(contents, collection):
        return
    if isinstance(collection, dict):  # never empty, since it may be a module's own
        for key in collection.keys() - contents.keys():
            del collection[key]
        for key, value in contents.items():
            collection[key] = value
    else:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(contents)


@contextmanager
def sandboxed(modules: Sequence[nn.Module], through_code: bool = False) -> Iterator[Sandbox]:
    """Afterwards the modules' attributes, buffers and parameters, and the random generators, are as they were.

    With `through_code`, so are the variables of their hooks and `forward` methods.
    """
    sandbox = Sandbox(modules, through_code)
    try:
        with generators_restored(), sandbox:
            yield sandbox
        sandbox.restore()
    except BaseException:  # also when it was the first attempt to restore that was interrupted
        sandbox.restore()
        raise
