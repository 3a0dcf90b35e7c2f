"""Seeing a module's operations and finding its products, both while it is recorded and while its own code runs."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from analognn._torch_private import children_by_name, is_wrapped, memory, outside_mode, unwrapped_once, view_base
from analognn.graph.errors import display, name_node
from analognn.graph.model.index import ModelIndex, join, within
from analognn.graph.model.pytree import flatten
from analognn.graph.product import Product, Storage
from analognn.graph.recording import unroll_rnn
from analognn.graph.recording.digital_uses import digital_uses, may_use_a_weight
from analognn.graph.recording.experts import split_by_expert
from analognn.graph.recording.find_products import Operands, find_operands, operation_name
from analognn.graph.recording.op_tables import PRODUCTS
from analognn.graph.recording.provenance import (
    BUFFER,
    CONSTANT,
    DATA,
    Origin,
    TensorMap,
    computed,
    derive_origin,
    ignores_values,
    origin_of,
)
from analognn.graph.recording.trace import DigitalUse, Frame, ProductUse, is_sealed

_TORCHS_ATTENTION = F.multi_head_attention_forward
_ATTENTION = inspect.signature(_TORCHS_ATTENTION)
_RECURRENT = {*unroll_rnn.KINDS, *(f"{kind}_cell" for kind in unroll_rnn.KINDS)}
_PLAIN_VALUES = {int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device}


class Found(NamedTuple):
    """An operation, restated as `join` of the results of its products. Only a stack of experts gives several."""

    parts: list[tuple[Operands, ProductUse]]
    join: Callable[[Sequence[Tensor]], Tensor]


class ProductFinder(TorchFunctionMode):
    """Sees every torch operation of a running model, and knows which tensors are weights.

    It follows each tensor's origin, so that it finds a product with a weight by the operation and not by the layer's
    class. Attention and recurrent kernels are written out, to show their products. The recorder and the eager editor
    both build on it.
    """

    def __init__(self, index: ModelIndex, frame: Frame, recurrent: set[str]) -> None:
        super().__init__()
        # A weight times a buffer may be a state on its way through a layer, or may only compute another weight, as a
        # power iteration does. It is the first for these layers, which are added to when such a result meets the data.
        self.recurrent = recurrent
        self.digital: dict[tuple[str, str], DigitalUse] = {}
        self.index = index
        self.frame = frame
        self.origins: TensorMap[Origin] = TensorMap()
        self.paused = False
        self.replacing: set[str] = set()  # paths whose replacement is running, and may call the module that it wraps
        self._projection: tuple[Tensor, nn.Module] | None = None

    def origin(self, tensor: Tensor) -> Origin:
        if (known := self.origins.get(tensor)) is not None:
            return known
        if type(tensor) is nn.Parameter:
            return self._new_parameter(tensor)
        return self._in_vmap(tensor) if is_wrapped(tensor) else DATA

    def _in_vmap(self, tensor: Tensor) -> Origin:
        """A model that maps over a stack of its weights multiplies by tensors that it has never been seen to make."""
        known = self.origins.get(unwrapped_once(tensor))
        return DATA if known is None or known.kind != "weight" else Origin("data", known.parameters, is_looked_up=True)

    def _new_parameter(self, tensor: Tensor) -> Origin:
        """One that the model has put in another's place while it ran."""
        held = (held for held in self.index.held if held.stores[0].get(held.owners[0][1]) is tensor)
        if (origin := next(map(origin_of, held), DATA)) is not DATA:
            self.origins[tensor] = origin
        return origin

    @contextmanager
    def pause(self) -> Iterator[None]:
        """For code that is ours or the user's edit, and not part of the model."""
        was, self.paused = self.paused, True
        try:
            with outside_mode(self):
                yield
        finally:
            self.paused = was

    def before_an_edit(self) -> None:
        """Called when a splice, a rule or a chip is about to act."""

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
            return self._attention(_ATTENTION.bind(*args, **kwargs).arguments)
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

    def operation_path(self, name: str) -> str:
        """A loose `F.relu` must not be taken for a call of a child named "relu"."""
        module = self.index.modules.get(self.frame.path)
        return join(self.frame.path, f"{name}_op" if module is not None and name in children_by_name(module) else name)

    def unrolls(self) -> bool:
        return True

    def _attention(self, named: dict[str, Any]) -> Any:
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
                return _opened(_TORCHS_ATTENTION)(**named)
        finally:
            self._projection = None

    def is_on_data_alone(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """A quick yes for most operations, in which neither `find` nor `note_origins` would see anything."""
        if not (args and _passes_data_on(func) and type(args[0]) is Tensor):
            return False
        values = [*args, *kwargs.values()]
        for value in values:
            if (kind := type(value)) is Tensor:
                if self.origin(value) is not DATA:
                    return False
            elif kind is tuple or kind is list:
                values += value
            elif kind not in _PLAIN_VALUES:
                return False
        return True

    def find(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Found | None:
        """The products with a weight that an operation consists of. If there are none, notes what stays digital."""
        origins = [self.origin(tensor) for tensor in tensors]
        if all(origin is DATA for origin in origins) and not may_use_a_weight(func, tensors):
            return None
        name, found = operation_name(func), None
        if "parametrizations." not in self.frame.path:
            origin = self._as_signal if BUFFER in origins and self._is_recurrent(name, origins) else self.origin
            if (operands := find_operands(func, args, kwargs, origin)) is not None:
                found = Found([self._use(operands, self.origin(operands.weight))], operator.itemgetter(0))
                if (
                    name in PRODUCTS
                    and self.origin(operands.x) is CONSTANT
                    and self.origin(operands.weight).views is not None
                ):
                    self.recurrent.add(found.parts[0][1].product.name)  # a state that begins as zeros
            elif (split := split_by_expert(func, args, kwargs, origin)) is not None:
                found = Found([self._use(*part) for part in split.parts], split.join)
        if found is not None:
            self.note_signals(operands.x for operands, _ in found.parts)
            return found
        uses = digital_uses(self.index, func, name, args, kwargs, list(zip(tensors, origins, strict=True)))
        for kind, parameter in uses:
            self.note_digital(kind, parameter, name)
        if any(origin.kind == "data" for origin in origins):
            self.note_signals(tensors)
        return None

    def _is_recurrent(self, name: str, origins: list[Origin]) -> bool:
        if name in ("addmm", "baddbmm") and origins[0].kind == "data":
            return True
        return any(self._layer_name(origin)[0] in self.recurrent for origin in origins if origin.kind == "weight")

    def _as_signal(self, tensor: Tensor) -> Origin:
        return DATA if (origin := self.origin(tensor)) is BUFFER else origin

    def note_signals(self, tensors: Iterable[Tensor]) -> None:
        """These have met the data, or are results of the model. So they are no weights, wherever they came from."""
        for name in {name for tensor in tensors for name in self.origin(tensor).unplaced} - self.recurrent:
            self.recurrent.add(name)
            self.note_digital("late", name, "matmul")

    def note_digital(self, kind: str, parameter: str | None, name: str) -> None:
        operation = Frame(self.operation_path(name), 1, self.frame, is_operation=True)
        self.digital.setdefault((parameter or kind, operation.path), DigitalUse(kind, parameter, operation))

    def _use(self, operands: Operands, origin: Origin) -> tuple[Operands, ProductUse]:
        if origin.expert is None or origin.views is None or origin.parameters[0].real().dim() != 3:
            return operands, self._product_use(operands, origin)
        # However the model reaches an expert, by an index or in a grouped product, it must be the same layer.
        stack = torch.empty(origin.parameters[0].real().shape, device="meta")
        reached, plain = Storage(views=origin.views).view(stack), stack[origin.expert % len(stack)]
        if _placement(reached) == _placement(plain.mT) != _placement(plain):
            operands = replace(operands, weight=operands.weight.mT, transposed=not operands.transposed)
        elif _placement(reached) != _placement(plain):
            return operands, self._product_use(operands, origin)

        geometry = Operands(plain, plain, None, operands.transposed, operands.groups, operands.options)

        def use_of(expert: int) -> ProductUse:
            views = (("__getitem__", (expert,), None),)
            return self._product_use(geometry, replace(origin, views=views, expert=expert))

        return operands, replace(use_of(origin.expert), stack=lambda: [use_of(expert) for expert in range(len(stack))])

    def _product_use(self, operands: Operands, origin: Origin) -> ProductUse:
        held = origin.parameters[0]
        name, path, parameter = self._layer_name(origin)
        name = name if origin.expert is None else f"{name}.{origin.expert}"
        storage = Storage() if origin.views is None else Storage(*held.owners[0], origin.views)
        storage.sources = tuple(source.owners[0] for source in origin.parameters)
        shape = tuple(operands.weight.shape)
        product = Product(name, shape, operands.groups, operands.transposed, operands.options, storage)
        key = (name, held.name, repr(origin.views), shape, operands.groups, operands.transposed)
        return ProductUse(key, path, parameter, product)

    def _layer_name(self, origin: Origin) -> tuple[str, str, str]:
        # A tied weight is named after the module that is using it, so each use has its own converters.
        names = origin.parameters[0].names
        local = [name for name in names if within(name, self.frame.path)]
        name = min(local, key=lambda name: name.count(".")) if local else names[0]
        is_third = origin.views and origin.views[0][:2] == ("chunk", (3,))
        return *layer_name(name, origin.views[0][2] or 0 if origin.views and is_third else None), name

    def note_origins(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> None:
        name, origins = operation_name(func), [self.origin(tensor) for tensor in tensors]
        if origins and all(origin is DATA for origin in origins) and not ignores_values(name):
            return  # as what is not known counts as data
        if name == "setitem":
            result = args[0]
        for position, tensor in enumerate(flatten(result)[0]):
            index = None if isinstance(result, Tensor) else position
            origin = derive_origin(name, origins, args, kwargs, index)
            if tensors and tensor is tensors[0] and origins[0].kind == "weight":
                if origins[0].views is not None and memory(tensor) == memory(origins[0].parameters[0].real()):
                    continue  # a parameter stays itself, whatever is written to it
                if origin.kind == "weight":
                    origin = replace(origin, views=origins[0].views)
            if (
                origin.kind == "weight"
                and name in PRODUCTS
                and BUFFER in origins
                and "parametrizations." not in self.frame.path
            ):
                factors = (x for x, one in zip(tensors, origins, strict=True) if one.kind == "weight" and x.dim() > 1)
                origin = replace(
                    origin, unplaced=origin.unplaced | {self._layer_name(self.origin(x))[0] for x in factors}
                )
            self.origins[tensor] = origin
            base = view_base(tensor) if name == "copy" and origin.kind == "weight" else None
            if base is not None and self.origin(base).kind != "data" and self.origin(base).views is None:
                self.origins[base] = origin  # a weight that is put together piece by piece


@functools.lru_cache(maxsize=4096)
def _passes_data_on(func: Any) -> bool:
    return not (may_use_a_weight(func, ()) or ignores_values(operation_name(func)))


def _opened(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not report itself to a mode, which so sees its operations."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


def _placement(view: Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset()


def layer_name(parameter: str, third: int | None = None) -> tuple[str, str]:
    """The name and the module's path of the layer that multiplies by `parameter`, or by a third of attention's."""
    head, parametrized, tail = parameter.partition("parametrizations.")
    path, _, attribute = (head + tail.split(".")[0] if parametrized else parameter).rpartition(".")
    if attribute in ("weight", "weight_orig", "weight_v"):
        return display(path), path
    if attribute == "in_proj_weight" and third is not None:
        attribute = "qkv"[third] + "_proj_weight"
    return join(path, attribute.removesuffix("_weight") if attribute.endswith("_proj_weight") else attribute), path
