"""The modules and tensors of a model by name, and a cheap way to tell that they have changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import buffer_store, children_by_name, has_global_hooks, has_hooks, parameter_store
from analognn.graph.model.weight_swap import HeldTensor


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


class ModelIndex:
    """A module that is registered twice goes by its first path; `aliases` has them all."""

    def __init__(self, model: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
        self.model = model
        self.replacements = dict(replacements)
        self.modules: dict[str, nn.Module] = {}
        self.aliases: dict[str, str] = {}
        self.paths: dict[int, str] = {}
        self.held: list[HeldTensor] = []
        self._by_tensor: dict[int, HeldTensor] = {}
        self._by_module: dict[int, list[HeldTensor]] = {}
        for alias, module in model.named_modules(remove_duplicate=False):
            self.aliases[alias] = path = self.paths.setdefault(id(module), alias)
            self.modules[path] = module
            self._add_tensors(module, [alias])
        for path, replacement in replacements.items():
            for name, module in replacement.named_modules():
                if id(module) not in self.paths:
                    self._add_tensors(module, [join(join(path, "replacement"), name), join(path, name)])
        self._by_tensor.clear()  # its keys are only good while the tensors live
        self._children = [children_by_name(module) for module in self.modules.values()]
        self._parameters = [store for module in self.modules.values() if (store := parameter_store(module))]
        self._structure = self._current_structure()

    def _add_tensors(self, module: nn.Module, paths: list[str]) -> None:
        first_visit = id(module) not in self._by_module
        own = self._by_module.setdefault(id(module), [])
        stores = ("parameter", parameter_store(module)), ("buffer", buffer_store(module)), ("buffer", vars(module))
        for kind, store in stores:
            for attribute, tensor in store.items():
                if not isinstance(tensor, Tensor):
                    continue
                if (held := self._by_tensor.get(id(tensor))) is None:
                    held = self._by_tensor[id(tensor)] = HeldTensor(kind)
                    self.held.append(held)
                held.names += [join(path, attribute) for path in paths]
                if first_visit:
                    held.owners.append((module, attribute))
                    held.stores.append(store)
                    own.append(held)

    def running(self, path: str, number: int) -> nn.Module:
        """What runs in that call of the module at `path`: the module, or its replacement."""
        return self.replacements.get(f"{path}#{number}", self.replacements.get(path, self.modules[path]))

    def held_under(self, module: nn.Module, kind: str) -> list[HeldTensor]:
        found = (held for inner in module.modules() for held in self._by_module.get(id(inner), ()))
        return list(dict.fromkeys(held for held in found if held.kind == kind))

    def modules_under(self, module: nn.Module) -> Iterator[nn.Module]:
        """`module` and its descendants, as far as they belong to the model."""
        return (inner for inner in module.modules() if id(inner) in self.paths)

    def _current_structure(self) -> tuple[Any, ...]:
        slots = [id(tensor) for store in self._parameters for tensor in store.values() if tensor is not None]
        # The count of distinct parameters notices tying. Their identities are free to change.
        return [list(children.values()) for children in self._children], len(slots), len(set(slots))

    def is_current(self) -> bool:
        return self._current_structure() == self._structure

    def training_flags(self) -> tuple[bool, ...]:
        return tuple([module.training for module in self.modules.values()])

    def state(self) -> tuple[Any, ...]:
        """Everything about the model that a recording depends on, short of its structure and Python attributes."""
        parameters = [
            (tensor.requires_grad, tensor.dtype, tensor.device, tensor.shape)
            for store in self._parameters
            for tensor in store.values()
            if tensor is not None
        ]
        return self.training_flags(), tuple(map(has_hooks, self.modules.values())), has_global_hooks(), *parameters
