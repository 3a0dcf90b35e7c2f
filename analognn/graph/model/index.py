"""The modules and tensors of a model by name, and a cheap way to tell that they have changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analognn._torch_private import buffer_store, children_by_name, has_global_hooks, has_hooks, parameter_store
from analognn.graph.model.weight_swap import HeldTensor


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


_USUAL = nn.Parameter, Tensor, type(None)
_COMPUTED_FROM = ("_orig",), ("_g", "_v")  # what torch's pruning, spectral norm and weight norm add to a weight's name


def other_tensors(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """The buffers and the plain tensor attributes that the modules have now."""
    stores = (store.values() for module in modules for store in (vars(module), buffer_store(module)))
    return filter(Tensor.__instancecheck__, itertools.chain.from_iterable(stores))


class Outline(NamedTuple):
    """What edits and chips are attached to: the modules, and each parameter's first name and shape by its place."""

    modules: dict[str, int]
    parameters: dict[tuple[int, str], tuple[str, torch.Size]]


class ModelIndex:
    """A model's modules and tensors by name. One that is registered twice goes by its first path.

    Args:
        model: The source of a network.
        replacements: The modules that run in the place of some of its own, by path.
    """

    def __init__(self, model: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
        self.model = model
        self.replacements = dict(replacements)
        self.modules: dict[str, nn.Module] = {}
        self.aliases: dict[str, str] = {}  # the first path of the module at each path
        self.paths: dict[int, str] = {}
        self.held: list[HeldTensor] = []
        self.computed: dict[HeldTensor, list[str]] = {}  # weights that a hook computes, with their parameters' names
        self._by_tensor: dict[int, HeldTensor] = {}
        self._by_module: dict[int, list[HeldTensor]] = {}
        for alias, module in model.named_modules(remove_duplicate=False):
            self.aliases[alias] = path = self.paths.setdefault(id(module), alias)
            self.modules[path] = module
            self._add_tensors(module, [alias])
        for path, module in self.modules.items():
            self._add_computed(path, module)
        for path, replacement in replacements.items():
            for name, module in replacement.named_modules():
                if id(module) not in self.paths:
                    self._add_tensors(module, [join(join(path, "replacement"), name), join(path, name)])
        self._by_tensor.clear()  # its keys are only good while the tensors live
        self._children = [children_by_name(module) for module in self.modules.values()]
        self._parameters = [parameter_store(module) for module in self.modules.values()]
        self._buffers = [buffer_store(module) for module in self.modules.values()]
        self._tied = [held for held in self.held if len(held.owners) > 1]
        self._structure = self._current_structure()
        parameters = (held for held in self.held if held.kind == "parameter")
        self.outline = Outline(
            {path: id(module) for path, module in self.modules.items()},
            {(id(owner), name): (held.name, held.real().shape) for held in parameters for owner, name in held.owners},
        )

    def _add_computed(self, path: str, module: nn.Module) -> None:
        parameters = dict(parameter_store(module).items())
        for name, value in vars(module).items() if parameters else ():
            for endings in _COMPUTED_FROM if isinstance(value, Tensor) else ():
                if all(name + ending in parameters for ending in endings):
                    held = HeldTensor("computed", [join(path, name)], [(module, name)], [vars(module)])
                    self.computed[held] = [held.name + ending for ending in endings]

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
        """Tensors are free to give way to others of their shape, as under `functional_call`."""
        parameters = [pair for store in self._parameters if store for pair in store.items()]
        buffers = [pair for store in self._buffers if store for pair in store.items()]
        return (
            [(name, id(child)) for children in self._children if children for name, child in children.items()],
            [len(children) for children in self._children],
            [(name, None if tensor is None else tensor.shape) for name, tensor in parameters],
            [(name, tensor is None) for name, tensor in buffers],
            len({id(tensor) for _, tensor in (*parameters, *buffers)}),
        )

    def unusual_parameters(self) -> dict[str, Tensor]:
        """Those of a subclass of `Tensor`, by name."""
        if all(type(one) in _USUAL for store in self._parameters if store for one in store.values()):
            return {}
        return {held.name: held.real() for held in self.held if type(held.real()) not in _USUAL}

    def is_current(self) -> bool:
        return self._current_structure() == self._structure and all(map(_is_still_tied, self._tied))

    def training_flags(self) -> tuple[bool, ...]:
        return tuple([module.training for module in self.modules.values()])

    def state(self) -> tuple[Any, ...]:
        """Everything about the model that a recording depends on, short of its structure and Python attributes."""
        tensors = [
            (tensor.requires_grad, tensor.dtype, tensor.device, tensor.shape)
            for store in (*self._parameters, *self._buffers)
            if store
            for tensor in store.values()
            if tensor is not None
        ]
        return self.training_flags(), tuple(map(has_hooks, self.modules.values())), has_global_hooks(), *tensors


def _is_still_tied(held: HeldTensor) -> bool:
    places = zip(held.stores, held.owners, strict=True)
    return len({id(store[name]) if name in store else None for store, (_, name) in places}) == 1
