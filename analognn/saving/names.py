"""The classes and functions that a saved network can name. Nothing is ever imported because a file says so."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

import analognn.hardware
import analognn.kernels
import analognn.nn
import analognn.precision
from analognn.graph import GraphError
from analognn.graph.introspect import LayerSelection, ResolvedSite, Selection
from analognn.nn.feedback import _Projection

_OWN = "own."
_TORCH_FUNCTIONS = "abs", "clamp", "cos", "exp", "relu", "round", "sigmoid", "sign", "sin", "tanh"


@cache
def _built_in() -> dict[str, Any]:
    packages = analognn.nn, analognn.precision, analognn.kernels, analognn.hardware
    ours = [getattr(package, name) for package in packages for name in package.__all__]
    kinds = nn.Module, analognn.hardware.Description
    classes = [one for one in ours if inspect.isclass(one) and issubclass(one, kinds)]
    table: dict[str, Any] = {one.__name__: one for one in (*classes, Selection, LayerSelection, ResolvedSite)}
    table |= {"Projection": _Projection, "torch.nn.NonDynamicallyQuantizableLinear": NonDynamicallyQuantizableLinear}
    table |= {f"torch.nn.{name}": getattr(nn, name) for name in nn.modules.__all__}
    table |= {f"torch.{name}": getattr(torch, name) for name in _TORCH_FUNCTIONS}
    routines = ((name, one) for name, one in vars(functional).items() if inspect.isroutine(one) and name[0] != "_")
    modules = functional.__name__, "torch._C._nn"
    return table | {f"torch.nn.functional.{name}": one for name, one in routines if one.__module__ in modules}


class Names:
    """Those of the package and of `torch.nn`, and a user's own."""

    def __init__(self, own: Iterable[Any] = ()) -> None:
        self._known = dict(_built_in())
        self._names = {id(one): name for name, one in self._known.items()}
        for one in own:
            if not (callable(one) and hasattr(one, "__name__")):
                raise TypeError(f"classes holds a {type(one).__name__}. Give the class or the function itself.")
            self.name_of(one)

    def name_of(self, thing: Any) -> str:
        if id(thing) not in self._names:
            if inspect.ismethod(thing) or not thing.__name__.isidentifier():
                raise GraphError(
                    f"{thing.__qualname__} has no name by which load could be given it. Define it with def"
                )
            if (name := _OWN + thing.__name__) in self._known:
                raise GraphError(
                    f"Two classes or functions are called {thing.__name__}. Rename one, or if one function makes both, "
                    "use instances of a class"
                )
            self._known[name], self._names[id(thing)] = thing, name
        return self._names[id(thing)]

    def own(self) -> dict[str, str]:
        """The full name of each, by its short one."""
        own = {name.removeprefix(_OWN): one for name, one in sorted(self._known.items()) if name.startswith(_OWN)}
        return {name: f"{getattr(one, '__module__', None) or '?'}.{name}" for name, one in own.items()}

    def is_built_in(self, thing: Any) -> bool:
        return not self.name_of(thing).startswith(_OWN)

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            raise ValueError(f"it names {name!r:.80}, which this version of analognn or torch does not have")
        return self._known[name]
