"""Seeing a module's operations and finding its products, both while it is recorded and while its own code runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, redispatch_function

from analognn._torch_private import outside_mode
from analognn.graph.errors import display, name_node
from analognn.graph.model.index import ModelIndex, join, within
from analognn.graph.model.pytree import flatten
from analognn.graph.product import Product, Storage
from analognn.graph.recording import unroll_rnn
from analognn.graph.recording.find_products import Operands, find_operands, operation_name
from analognn.graph.recording.provenance import DATA, Origin, TensorMap, computed, derive_origin
from analognn.graph.recording.trace import Frame, ProductUse, is_sealed

_ATTENTION = inspect.signature(F.multi_head_attention_forward)
_RECURRENT = {*unroll_rnn.KINDS, *(f"{kind}_cell" for kind in unroll_rnn.KINDS)}


class ProductFinder(TorchFunctionMode):
    """Sees every torch operation of a running model, and knows which tensors are weights.

    It follows each tensor's origin, so that it finds a product with a weight by the operation and not by the layer's
    class. Attention and recurrent kernels are written out, to show their products. The recorder and the eager editor
    both build on it.
    """

    def __init__(self, index: ModelIndex, frame: Frame) -> None:
        super().__init__()
        self.index = index
        self.frame = frame
        self.origins: TensorMap[Origin] = TensorMap()
        self.paused = False
        self.replacing: set[str] = set()  # paths whose replacement is running, and may call the module that it wraps
        self._projection: tuple[Tensor, nn.Module] | None = None

    def origin(self, tensor: Tensor) -> Origin:
        return self.origins.get(tensor) or DATA

    @contextmanager
    def pause(self) -> Iterator[None]:
        """For code that is ours or the user's edit, and not part of the model."""
        was, self.paused = self.paused, True
        try:
            with outside_mode(self):
                yield
        finally:
            self.paused = was

    @contextmanager
    def inside(self, frame: Frame, is_replaced: bool) -> Iterator[None]:
        """For the length of one module's call. An error that leaves it is given the call's name."""
        outer, self.frame = self.frame, frame
        if is_replaced:
            self.replacing.add(frame.path)
        try:
            yield
        except Exception as error:
            name_node(error, frame.name)
            raise
        finally:
            self.replacing.discard(frame.path)
            self.frame = outer

    def proceed(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a module. Nothing inside a sealed one is seen, but an effect on a weight still gives a weight."""
        if not is_sealed(module):
            return function(*args, **kwargs)
        with self.pause():
            result = function(*args, **kwargs)
            given, made = flatten((args, kwargs))[0], flatten(result)[0]
        if len(given) == len(made) == 1 and not getattr(module, "is_hardware", False):
            self.origins[made[0]] = computed(self.origin(given[0]))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._attention(types, _ATTENTION.bind(*args, **kwargs).arguments)
        if self._projection is not None and func is F.linear and args[1] is self._projection[0]:
            module, self._projection = self._projection[1], None
            with self:
                return module.forward(args[0])
        if (name := operation_name(func)) in _RECURRENT and self.unrolls():
            with self:
                return unroll_rnn.unrolled(name, args)
        return self.operation(func, args, kwargs)

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def unrolls(self) -> bool:
        return True

    def _attention(self, types: Any, named: dict[str, Any]) -> Any:
        """Run attention with four separate projections, and the last as a call of `out_proj`, which torch skips."""
        module = self.index.modules.get(self.frame.path)
        is_own = self.frame.path not in self.index.replacements
        if isinstance(module, nn.MultiheadAttention) and is_own and type(module.out_proj).forward is nn.Linear.forward:
            self._projection = named["out_proj_weight"], module.out_proj
        try:
            with self:
                if not named.get("use_separate_proj_weight"):
                    thirds = named["in_proj_weight"].chunk(3)
                    named.update(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), thirds, strict=True))
                    named["use_separate_proj_weight"] = True
                return redispatch_function(F.multi_head_attention_forward, types, (), named)
        finally:
            self._projection = None

    def find(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Operands, ProductUse] | None:
        operands = find_operands(func, args, kwargs, self.origin)
        if operands is None or "parametrizations." in self.frame.path:
            return None
        origin = self.origin(operands.weight)
        held = origin.parameters[0]
        name, path = self._layer_name(origin)
        storage = Storage() if origin.views is None else Storage(*held.owners[0], origin.views)
        storage.sources = tuple(parameter.owners[0] for parameter in origin.parameters)
        shape = tuple(operands.weight.shape)
        product = Product(name, shape, operands.groups, operands.transposed, operands.options, storage)
        key = (name, held.name, repr(origin.views), shape, operands.groups, operands.transposed)
        return operands, ProductUse(key, path, product, origin)

    def _layer_name(self, origin: Origin) -> tuple[str, str]:
        # A tied weight is named after the module that is using it, so each use has its own converters.
        names = origin.parameters[0].names
        local = [name for name in names if within(name, self.frame.path)]
        name = min(local, key=lambda name: name.count(".")) if local else names[0]
        is_third = origin.views and origin.views[0][:2] == ("chunk", (3,))
        return layer_name(name, origin.views[0][2] or 0 if origin.views and is_third else None)

    def note_origins(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> None:
        name, origins = operation_name(func), [self.origin(tensor) for tensor in tensors]
        if name == "setitem":
            result = args[0]
        for position, tensor in enumerate(flatten(result)[0]):
            index = None if isinstance(result, Tensor) else position
            origin = derive_origin(name, origins, args, kwargs, index)
            if tensors and tensor is tensors[0] and origin.kind == origins[0].kind == "weight":
                # Unchanged, or changed in place: a parameter stays itself.
                origin = replace(origin, views=origins[0].views)
            self.origins[tensor] = origin


def layer_name(parameter: str, third: int | None = None) -> tuple[str, str]:
    """The name and the module's path of the layer that multiplies by `parameter`, or by a third of attention's."""
    head, parametrized, tail = parameter.partition("parametrizations.")
    path, _, attribute = (head + tail.split(".")[0] if parametrized else parameter).rpartition(".")
    if attribute in ("weight", "weight_orig", "weight_v"):
        return display(path), path
    if attribute == "in_proj_weight" and third is not None:
        attribute = "qkv"[third] + "_proj_weight"
    return join(path, attribute.removesuffix("_weight") if attribute.endswith("_proj_weight") else attribute), path
