"""A network at one moment. Taking it copies only tensors; the costly rebuilding waits until it is needed."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import attribute_stores
from analognn.analysis.isolation import modules_of
from analognn.graph import Network
from analognn.graph.introspect import GENERATORS, Conversion, CopyingTensors, EditList, planner_of


def bytes_of(x: Tensor) -> int:
    return x.numel() * x.element_size()


def tensors_of(modules: list[nn.Module]) -> dict[int, Tensor]:
    stores = (store for module in modules for store in attribute_stores(module)[:3])
    return {id(value): value for store in stores for value in store.values() if isinstance(value, Tensor)}


class Snapshot:
    def __init__(self, net: Network) -> None:
        self._planner, self._engine = planner_of(net), net.engine
        self._planner.follow_model()
        self._edits = list(self._planner.edit_list.edits)
        self._conversions = {
            edit: (copy.copy(edit.state), dict(edit.layers), dict(edit.added))
            for edit in self._planner.edit_list.of(Conversion)
        }
        modules = modules_of(net)
        self._states = {module: _state(module) for module in modules}
        self._tensors = [(x, x.detach().clone(), x.requires_grad) for x in tensors_of(modules).values()]
        self.bytes = sum(bytes_of(x) for x, _, _ in self._tensors)

    def rebuilt(self) -> Network:
        """A network of its own, as this one was."""
        memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in self._states}
        for original, values, trained in self._tensors:
            made = nn.Parameter(values.clone(), False) if isinstance(original, nn.Parameter) else values.clone()
            memo[id(original)] = made.requires_grad_(trained)
        edit_list = EditList()
        with self._planner.lock, CopyingTensors():  # the lock, as a live call may add to the edits
            for module, state in self._states.items():
                memo[id(module)].__setstate__({name: _copied(value, memo) for name, value in state.items()})
            edit_list.edits = copy.deepcopy(list(map(self._as_it_was, self._edits)), memo)
            edit_list.recurrent = set(self._planner.edit_list.recurrent)
            learned, warned = dict(self._planner.learned), self._planner.warned
        net = Network(memo[id(self._planner.source)], edit_list, None, self._engine)
        planner = planner_of(net)
        planner.learned, planner.warned = learned, warned
        for _, _, added in edit_list.added():  # their training flags are those of the snapshot, not of today
            added.following = planner.index.modules.get(added.path, net.source).training
        return net

    def _as_it_was(self, edit: Any) -> Any:
        """A layer that first ran in this step is built again, from the chip's state at that time."""
        if edit not in self._conversions:
            return edit
        earlier = copy.copy(edit)
        earlier.state, earlier.layers, earlier.added = self._conversions[edit]
        return earlier


def _state(module: nn.Module) -> dict[str, Any]:
    state = None if torch.nn.utils.parametrize.is_parametrized(module) else module.__getstate__()
    return {name: _held_still(value) for name, value in (state if isinstance(state, dict) else vars(module)).items()}


def _held_still(value: Any) -> Any:
    """One level deep. What lies deeper is copied when the network is rebuilt, as it is by then."""
    if isinstance(value, dict | list | set | deque):
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, GENERATORS) else value


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # a lock or an open file
        return value
