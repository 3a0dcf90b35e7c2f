"""Whether a model's code may be replaced by a recording, and the guards under which that stays so.

Python has too many ways to keep state for a list of them to be complete. So replay has to be earned: everything that
the code can read must be known and checked at each call, and it must have no way to change anything but tensors.
"""

from __future__ import annotations

import builtins
import functools
import operator
import re
import types
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from analognn._torch_private import HARMLESS, LAYER_METHODS, attribute_stores, is_native
from analognn.graph.errors import display
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.overlay import class_attributes
from analognn.kernels.guards import Guard, all_hold, compiled, has_length
from analognn.kernels.trace.dependencies import DYNAMIC_NAMES, MUTATORS, Reads, Untraceable

_EFFECTFUL_BUILTINS = {"print", "open", "input", "setattr", "delattr", "exec", "eval", "globals", "breakpoint", "vars"}
_EFFECTFUL_METHODS = re.compile(r"register_.*|__setattr__|__dict__|add_module|zero_grad|load_state_dict|set_submodule")
_EFFECTFUL_NUMPY = re.compile(r"numpy\.(random|load|save|fromfile|genfromtxt|memmap)")
# Besides its operators, these parts of torch are safe: a recording notes what they change, or its signature has it.
_KNOWN = (
    *(torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.is_grad_enabled, torch.autocast),
    *(torch.is_autocast_enabled, torch.is_tensor, torch.Tensor, torch.Size, torch.finfo, torch.iinfo, torch.device),
    *(torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling, checkpoint, *HARMLESS),
)


class Obstacle(NamedTuple):
    """Why a model runs its own code. `reason` completes a sentence that begins with the module at `path`."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f'"{display(self.path)}" {self.reason}'


class ModelReads(Reads):
    """The search that serves formulas, made from the `forward` of each of a model's modules.

    Parameters, buffers, children, hooks and training flags get no guards here, as the model's index has them.
    """

    trusted = ("analognn.kernels", "analognn.graph")
    class_attributes = staticmethod(class_attributes)

    def __init__(self, index: ModelIndex) -> None:
        super().__init__({"__getattr__"})
        replacing = {id(inner): path for path, new in index.replacements.items() for inner in new.modules()}
        self._paths = replacing | index.paths
        self._modules = [*index.modules.values(), *(m for new in index.replacements.values() for m in new.modules())]
        self.max_values = 1000 + 50 * len(self._modules)
        self.obstacle: Obstacle | None = None
        try:
            for module in self._modules:
                self._value(module, "")
            self._search()
            if self._mutable and (self._names & MUTATORS or self._writes_items):
                self.within = self._mutable_within
                raise Untraceable(f"may change {self._mutable}")
        except (Untraceable, ValueError) as error:  # the second is for a closure's variable that has no value yet
            self.obstacle, self.guards = Obstacle(self._paths.get(id(self.within), ""), str(error)), []
        self._checks = 0

    def hold(self) -> bool:
        self._checks += 1
        if self._checks == 3:  # compiling pays only for guards that last
            self.hold = compiled(self.guards)  # type: ignore[method-assign]
        return all_hold(self.guards)

    def first_change(self) -> Obstacle:
        _, owner, key, _ = next((guard for guard in self.guards if not all_hold([guard])), (None,) * 4)
        path = next((self._paths[id(module)] for module in self._modules if vars(module) is owner), "")
        return Obstacle(path, f'reads "{key}", which keeps changing' if isinstance(key, str) else "keeps changing")

    def _tensor(self, guard: Guard, label: str) -> None:
        self.guards += [guard, (_is_like, guard[3], _looks(guard[3]), True)]

    def _instance(self, value: Any, label: str) -> None:
        if not isinstance(value, nn.Module):
            return super()._instance(value, label)
        if id(value) not in self._paths:
            raise Untraceable(f"uses {label}, a module that is not registered with the model")
        self.within = value
        if isinstance(value, torch.jit.ScriptModule):
            raise Untraceable("is TorchScript")
        attributes, parameters, buffers, _ = attribute_stores(value)
        self.guards += [(getattr, value, "__class__", type(value)), (has_length, attributes, len(attributes), True)]
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None:
                self.guards.append(
                    (_has_attributes, parameters if name in parameters else buffers, name, bool(vars(tensor)))
                )
        self.guards.append((operator.contains, attributes, "forward", "forward" in attributes))
        for name in *LAYER_METHODS, "__call__":  # also of torch's classes, which may have been patched
            if hasattr(type(value), name):
                self._follow(getattr, type(value), name, name)
            if name in attributes:
                self._attribute(value, name)
        self._add_owner(value)

    def _names_in(self, owner: Any, names: set[str]) -> set[str]:
        if not isinstance(owner, nn.Module):
            return names
        attributes, parameters, buffers, children = attribute_stores(owner)
        for name, tensor in (*parameters.items(), *buffers.items()):
            own = set() if tensor is None else vars(tensor).keys()
            if read := own if self._names & DYNAMIC_NAMES else own & self._names:
                raise Untraceable(f"may read {name}.{min(read)}, a Python attribute of a tensor")
        # Such as an RNN's list of its weights.
        is_trusted = self._is_pure(type(owner).__module__) or isinstance(owner, nn.RNNBase)
        private = {name for name in attributes if is_trusted and name[0] == "_"} - self._names
        return names - {"training", *parameters, *buffers, *children} - private

    def _attribute(self, owner: Any, name: str) -> None:
        if isinstance(owner, nn.Module) and name in vars(owner):
            self._follow(operator.getitem, vars(owner), name, f'"{name}"')
        else:
            super()._attribute(owner, name)

    def _value(self, value: Any, label: str) -> None:
        if isinstance(value, torch.layout | torch.memory_format) or _is_visible(value):
            return
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_code and _is_torch(value.__module__) and not _is_part_of_a_layer(value):
            raise Untraceable(f"uses {label}, which a recording would miss")
        super()._value(value, label)

    def _check_code(self, function: types.FunctionType, code: Any) -> None:
        self._writes_items |= code.writes_items
        self._add_owner(function)  # for its own attributes
        if code.writes:
            raise Untraceable(f'sets "{min(code.writes)}"')
        called = (code.globals & _EFFECTFUL_BUILTINS) - function.__globals__.keys()
        if (
            effects := called
            | {f"import {name}" for name in code.imports}
            | set(filter(_EFFECTFUL_METHODS.fullmatch, code.names))
        ):
            raise Untraceable(f"uses {min(effects)}")
        missing = code.globals - function.__globals__.keys() - vars(builtins).keys()  # such as an optional import
        self.guards += [(operator.contains, function.__globals__, name, False) for name in missing]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = ChainMap({name: cell.cell_contents for name, cell in cells}, function.__globals__)
        for first, *attributes in code.dotted:
            self._follow_library(variables.get(first), attributes)

    def _follow_library(self, value: Any, attributes: list[str]) -> None:
        """Not all of torch and NumPy is without effects, so what the code takes from them is looked at one by one."""
        for name in attributes:
            if not isinstance(value, types.ModuleType) or name not in vars(value):
                return
            label = f"{value.__name__}.{name}"
            if _EFFECTFUL_NUMPY.match(label):
                raise Untraceable(f"uses {label}")
            if _is_torch(value.__name__):
                self._follow(operator.getitem, vars(value), name, label)
            value = vars(value)[name]


def _is_torch(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "torch"


@functools.cache
def _visible() -> set[int]:
    functions: Iterable[Callable[..., Any]] = (
        f for group in torch.overrides.get_overridable_functions().values() for f in group
    )
    return set(map(id, (*functions, *_KNOWN)))


def _is_visible(value: Any) -> bool:
    """Whether the recorder sees all that a call of it does."""
    return callable(value) and (is_native(value) or id(value) in _visible())


def _is_part_of_a_layer(value: Any) -> bool:
    """Or else one of torch's decorators, round a function that is searched in its turn."""
    is_decorated = hasattr(value, "__wrapped__") and not _is_torch(value.__wrapped__.__module__)
    return is_decorated or value.__module__.startswith(
        ("torch.nn.modules", "torch.nn.utils.parametriz", "torch.nn.parameter")
    )


def _looks(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _is_like(tensor: Tensor, looks: tuple[Any, ...]) -> bool:
    return _looks(tensor) == looks


def _has_attributes(store: dict[str, Tensor], name: str) -> bool:
    return bool(store[name].__dict__)
