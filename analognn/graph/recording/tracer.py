"""Running a model once to learn what it does, and which parts of that can be replayed."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analognn._torch_private import (
    children_by_name,
    custom_function,
    has_global_hooks,
    has_hooks,
    is_wrapped,
    memory,
    outside_transforms,
    saved_tensor_hook,
    unwrapped,
    version,
)
from analognn.graph.errors import display
from analognn.graph.model.attributes import Attributes
from analognn.graph.model.index import ModelIndex, join
from analognn.graph.model.intercept import intercepted
from analognn.graph.model.overlay import isolated, overlaid
from analognn.graph.model.pytree import Spec, copy_tree, flatten, foreign_objects, unflatten
from analognn.graph.model.rng_state import GENERATORS, python_random_state
from analognn.graph.model.sandbox import sandboxed
from analognn.graph.model.torch_modes import TorchModes, outside_checkpoint, outside_inference_mode
from analognn.graph.recording import op_tables
from analognn.graph.recording.find_products import is_matrix, operation_name
from analognn.graph.recording.op_mode import ProductFinder
from analognn.graph.recording.provenance import ARGUMENT, DATA, TensorMap, origin_of
from analognn.graph.recording.trace import (
    Event,
    ModuleCall,
    Operation,
    Trace,
    TracedValue,
    common_call,
    is_builtin,
    is_sealed,
    runs_as_leaf,
)
from analognn.graph.recording.work import WorkCounter

_recording = ContextVar("recording", default=False)


def is_recording() -> bool:
    """True while a model runs only to be recorded. Its results are thrown away, so skip costly side effects."""
    return _recording.get()


@contextmanager
def recording_only() -> Iterator[None]:
    token = _recording.set(True)
    try:
        yield
    finally:
        _recording.reset(token)


def trace(index: ModelIndex, args: tuple[Any, ...], kwargs: dict[str, Any], recurrent: set[str]) -> Trace:
    """Run `index.model` on copies of the arguments, and leave everything as it was.

    `recurrent` names the layers whose product with a buffer is a signal, and is added to.
    """
    known = len(recurrent)
    made = isolated(_trace, index, args, kwargs, recurrent)
    is_late = len(recurrent) > known and any(use.kind == "late" for use in made.digital)
    return trace(index, args, kwargs, recurrent) if is_late else made


def _trace(index: ModelIndex, args: tuple[Any, ...], kwargs: dict[str, Any], recurrent: set[str]) -> Trace:
    replacing = [inner for replacement in index.replacements.values() for inner in replacement.modules()]
    modules = list(dict.fromkeys([*index.modules.values(), *replacing]))
    with (
        _untransformed(index, (args, kwargs)) as arguments,
        recording_only(),
        outside_inference_mode(),
        outside_checkpoint(),
        sandboxed(modules, through_code=True) as sandbox,
    ):
        tensors, spec = flatten(copy_tree(arguments))
        # Not leaves, so that a model which writes to its input can be recorded with gradients on.
        writable = {id(tensor): tensor.clone() if tensor.requires_grad else tensor for tensor in tensors}
        args, kwargs = unflatten(spec, [writable[id(tensor)] for tensor in tensors])
        made = _Tracer(index, recurrent).run(modules, args, kwargs)
        if (label := sandbox.nested_change()) not in (None, "forward", "a hook"):
            made.root.doubt = made.root.doubt or f'changes what "{label}" holds'
        if sandbox.wrote_parameter() and not any(getattr(event, "doubt", None) for event in made.root.walk()):
            made.root.doubt = "writes to a parameter"
        return made


@contextmanager
def _untransformed(index: ModelIndex, arguments: Any) -> Iterator[Any]:
    """Step out of `torch.func`, with plain tensors for the arguments and for what `functional_call` has put in."""
    tensors, spec = flatten(arguments)
    with outside_transforms():
        inner = {held: unwrapped(held.get()) for held in index.held if is_wrapped(held.get())}
        with overlaid(
            (*owner, partial(next, itertools.repeat(x))) for held, x in inner.items() for owner in held.owners
        ):
            plain = {id(tensor): unwrapped(tensor) for tensor in tensors}
            yield unflatten(spec, [plain[id(tensor)] for tensor in tensors])


class _Binding(NamedTuple):
    value: TracedValue
    version: int
    function: Any  # the custom autograd node that is already accounted for


class _Tracer(ProductFinder):
    """Follows one run, builds its `Trace`, and notes for each call why it could not be replayed."""

    frame: ModuleCall

    def __init__(self, index: ModelIndex, recurrent: set[str]) -> None:
        super().__init__(index, ModuleCall("", 0, None), recurrent)  # stands for the caller
        self.trace = Trace(index, self.frame)
        self.bindings: TensorMap[_Binding] = TensorMap()
        self.counts: Counter[str] = Counter()
        self.clock = itertools.count()
        self.modes = TorchModes.now()
        self.random_state = python_random_state()
        self.attributes = {id(module): Attributes(module) for module in index.modules.values()}
        self.meddled: str | None = None
        self.held_memory = {memory(held.get()): held for held in index.held if memory(held.get())}
        self.counter, self.saving_hook = WorkCounter(), saved_tensor_hook()
        self.depth_in_leaf = 0

    def run(self, modules: list[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        for held in self.index.held:
            self.origins[held.get()] = origin_of(held)
            self._bind(held.get(), None).held = held
        given, spec = flatten((args, kwargs))
        for tensor in given:
            self.origins[tensor] = ARGUMENT
            self._bind(tensor, None)
        watched = [module for module in modules if id(module) in self.index.paths or is_sealed(module)]
        with intercepted(watched, self._on_call), self.counter, self:
            result = self.index.model(*args, **kwargs)
        self.note_signals(flatten(result)[0])
        root = self.frame.events[0]
        assert isinstance(root, ModuleCall)
        root.parent, self.trace.root, self.trace.digital = None, root, list(self.digital.values())
        if _has_changed((args, kwargs), given, spec):
            root.doubt = "changes a list or dict among its arguments"
        for module in self.index.modules.values():
            self._check_attributes(module, None)
        if self.meddled:
            root.note_side_effect(self.meddled)
        return self.trace

    def _bind(self, tensor: Tensor, call: ModuleCall | None) -> TracedValue:
        shape = None if tensor.is_nested else tensor.shape
        value = TracedValue(call, shape, tensor.dtype, tensor.device, tensor.requires_grad, self.origin(tensor))
        self.bindings[tensor] = _Binding(value, version(tensor), custom_function(tensor))
        return value

    def _read(self, tensor: Tensor) -> TracedValue:
        """The value that `tensor` has now, as the current module uses it."""
        call, binding = self.frame, self.bindings.get(tensor)
        if binding is None:
            call.refuse("uses a tensor that torch did not make from its arguments, parameters or buffers")
            if tensor.requires_grad and custom_function(tensor) is None:
                self.trace.foreign = display(call.path)
            self._bind(tensor, call)
            binding = self.bindings.get(tensor)
            assert binding is not None
            binding = binding._replace(function=None)
        value = binding.value
        if value.held is not None:
            if value.held.kind == "parameter":
                call.held[value.held] = None
            elif tensor.requires_grad:
                self.trace.foreign = display(call.path)
            return value
        maker = value.call or call
        if maker is not call:
            self.trace.crossings.append((maker, call))
        if version(tensor) != binding.version:
            common_call(maker, call).refuse("writes to a tensor through a view of it")
        if (function := custom_function(tensor)) is not None and function is not binding.function:
            name = type(function).__name__.removesuffix("Backward")
            maker.refuse(f"uses the autograd.Function {name}")
        return value

    def _alias(self, tensor: Tensor) -> Tensor:
        """A tensor that came back untouched must be told apart from itself, or edges would merge."""
        if tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        alias = tensor.view_as(tensor)
        self.origins[alias] = self.origin(tensor)
        return alias

    def _note_unseen_work(self) -> None:
        """Products that ran between two operations, in a scripted function or an extension."""
        for count, operands in self.counter.take():
            self.trace.work.append((self.frame, None, count))
            for held in filter(None, map(self.held_memory.get, operands)):
                if held.kind == "parameter" and is_matrix(held.get()):
                    self.note_digital("parameter", held.name, "TorchScript")

    def _begin(self, event: Event, tensors: list[Tensor]) -> None:
        self._note_unseen_work()
        event.inputs = [self._read(tensor) for tensor in tensors]
        if (modes := TorchModes.now()) != self.modes:
            event.modes = modes
        if saved_tensor_hook() is not self.saving_hook:
            self.frame.doubt = self.frame.doubt or "uses activation checkpointing"

    def _note_writes(self, event: Event, tensors: list[Tensor], versions: list[int]) -> None:
        event.writes = [i for i, tensor in enumerate(tensors) if version(tensor) != versions[i]]
        for held in filter(None, (self.held_memory.get(memory(tensors[i])) for i in event.writes)):
            self.frame.note_side_effect("writes to a buffer or a parameter")
            if held.kind == "parameter":
                self.frame.doubt = "writes to a parameter"
        if len({id(tensors[i]) for i in event.writes}) > 1:
            self.frame.refuse("writes to several tensors at once, which may share memory")

    def _end(self, event: Event, tensors: list[Tensor], result: Any, results: list[Tensor]) -> Any:
        """Give the event its outputs. Returns its result, for the model to go on with."""
        written = {id(tensors[i]) for i in event.writes}
        aliases: dict[int, Tensor] = {}
        for tensor in results if not self.depth_in_leaf else ():
            known = self.bindings.get(tensor)
            if known is not None and known.value.call is not event and id(tensor) not in written:
                aliases[id(tensor)] = self._alias(tensor)
        results = [aliases.get(id(tensor), tensor) for tensor in results]
        values: dict[int, TracedValue] = {}
        for tensor in (*results, *(tensors[i] for i in event.written)):
            known = self.bindings.get(tensor)
            if known is not None and known.value.held is not None:
                values[id(tensor)] = known.value
            elif id(tensor) not in values:
                values[id(tensor)] = self._bind(tensor, self.frame)
            event.outputs.append(values[id(tensor)])
        event.results, event.order = len(results), next(self.clock)
        self.frame.events.append(event)
        return unflatten(event.result_spec, results) if aliases else result

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, name = self.frame, operation_name(func)
        if name in op_tables.SIZES:
            call.last_size_read = next(self.clock)
        if op_tables.reads_metadata(func, name, args, kwargs):
            return func(*args, **kwargs)
        tensors, spec = flatten((args, kwargs))
        versions = [version(tensor) for tensor in tensors]
        operation = Operation("", 0, call, True, spec, func=func, label=name)
        self._begin(operation, tensors)
        digital = len(self.digital)
        found = self.find(func, args, kwargs, tensors)
        result = func(*args, **kwargs)
        results, operation.result_spec = flatten(result)
        self._note_writes(operation, tensors, versions)
        self.note_origins(func, args, kwargs, tensors, result)
        if found is not None:
            operation.products += [use for _, use in found.parts]
            self.origins[result] = DATA
        work = sum(count for count, _ in self.counter.take())
        if not work and len(self.digital) > digital and name in ("mul", "einsum"):
            work = result.numel()  # a product that is written as a multiplication and a sum
        if work:
            self.trace.work.append((call, found and found.parts[0][1], work))
        if any(self.origin(y).picks is not None for y in results) or "grouped_mm" in name:
            call.doubt = "picks weights by the data"
        if not tensors and not results:
            return result
        if len(results) > 1:
            call.last_size_read = next(self.clock)  # how many there are may follow from a size
        operation.unsure = op_tables.shape_depends_on_values(name, tensors, args)
        if (reason := op_tables.why_not_replayable(func, name, result, bool(results or operation.writes))) is not None:
            call.refuse(reason)
            operation.unsure = True
        elif not results and not operation.writes:
            operation.answer, operation.unsure = result, True
        if any(isinstance(thing, GENERATORS) for thing in foreign_objects(spec)):
            call.refuse("draws from a generator of its own")
        operation.written = [i for i in operation.writes if id(tensors[i]) not in map(id, results)][:1]
        operation.path = self.operation_path(name)
        operation.number = self._count(operation.path)
        return self._end(operation, tensors, result, results)

    def _count(self, path: str) -> int:
        self.counts[path] += 1
        return self.counts[path]

    def _on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.index.paths.get(id(module))
        if self.paused or path in self.replacing:
            return proceed(*args, **kwargs)
        if path is None:  # sealed, inside a replacement
            return self.proceed(module, proceed, args, kwargs)
        running = self.index.running(path, number := self._count(path))
        with self.pause():
            tensors, spec = flatten((args, kwargs))
            call = ModuleCall(path, number, self.frame, False, spec, module=running)
            call.hooked = running is not module or proceed.__name__ == "with_hooks"
            versions = [version(tensor) for tensor in tensors]
            outside = self._enter(call, module, tensors)
        self.depth_in_leaf += call.leaf
        try:
            with self.inside(call, running is not module):
                result = self.proceed(running, proceed if running is module else running, args, kwargs)
                with self.pause():
                    results, call.result_spec = flatten(result)
                    if is_sealed(running):
                        self._adopt(call, results)
                    self._leave(call, module, tensors, versions, results)
        finally:
            self.depth_in_leaf -= call.leaf
        with self.pause():
            self._note_writes(call, tensors, versions)
            if flatten((args, kwargs))[1] != spec:
                self.frame.refuse(f'passes a list or dict that "{call.name}" changes')
            elif _has_changed((args, kwargs), tensors, spec):
                self.frame.doubt = f'passes a list or dict that "{call.name}" changes'
            # An input that was written through a view goes back to its outdated binding, which tells if it is read.
            for tensor, binding in zip(tensors, outside, strict=True):
                self.bindings[tensor] = binding
            return self._end(call, tensors, result, results)

    def _enter(self, call: ModuleCall, module: nn.Module, tensors: list[Tensor]) -> list[_Binding]:
        self._begin(call, tensors)
        self._check_randomness()
        self._check_attributes(module, None)
        outside = [self.bindings.get(tensor) for tensor in tensors]
        running = call.module
        call.leaf = runs_as_leaf(running, module, is_root=self.frame.number == 0)
        if call.hooked and not call.leaf and (has_hooks(running) or has_global_hooks()):
            call.note_side_effect("has hooks")
        if any(isinstance(value, GENERATORS) for value in vars(running).values()):
            call.refuse("draws from a generator of its own")
            call.unsure = True
        ports: dict[int, TracedValue] = {}
        for tensor in tensors:
            if id(tensor) not in ports:
                ports[id(tensor)] = self._bind(tensor, call)
            call.ports.append(ports[id(tensor)])
        return [binding for binding in outside if binding is not None]

    def _adopt(self, call: ModuleCall, tensors: list[Tensor]) -> None:
        """Account for a module that ran unwatched."""
        for tensor in tensors:
            if self.bindings.get(tensor) is None:
                self._bind(tensor, call)
        if not isinstance(call.module, torch.jit.ScriptModule):
            self.counter.take()  # an effect's work is not the model's
            return
        call.refuse("is TorchScript")
        for held in self.index.held_under(call.module, "parameter"):
            if is_matrix(held.get()):
                self.note_digital("parameter", held.name, "TorchScript")

    def _leave(
        self, call: ModuleCall, module: nn.Module, tensors: list[Tensor], versions: list[int], results: list[Tensor]
    ) -> None:
        self._note_unseen_work()
        self._check_randomness()
        self._check_attributes(module, call)
        call.returned = [self._read(tensor) for tensor in results]
        seen = set(map(id, results))
        for i, tensor in enumerate(tensors):
            binding = self.bindings.get(tensor)
            if binding is not None and versions[i] != binding.version == version(tensor) and id(tensor) not in seen:
                call.written.append(i)
                call.returned.append(self._read(tensor))
                seen.add(id(tensor))
        call.unsure |= any(event.unsure for event in call.events)
        if call.leaf and is_builtin(call.module) and not has_hooks(call.module) and not children_by_name(call.module):
            call.reason, call.unsure = None, False  # batch normalisation counts its calls, but holds no surprise

    def _check_randomness(self) -> None:
        if (state := python_random_state()) != self.random_state:
            self.random_state = state
            self.frame.refuse("draws from Python's or NumPy's generator")
            self.frame.unsure = True

    def _check_attributes(self, module: nn.Module, call: ModuleCall | None) -> None:
        """Whether `module` changed since it was last looked at: during its own `call`, or else outside it."""
        now = Attributes(module)
        name = self.attributes[id(module)].first_change(now)
        self.attributes[id(module)] = now
        if name is not None and call is not None:
            call.note_side_effect(f'sets its attribute "{name}"')
            call.unsure = True
        elif name is not None:
            self.meddled = self.meddled or f'sets "{join(self.index.paths[id(module)], name)}" while it runs'


def _has_changed(arguments: Any, tensors: list[Tensor], spec: Spec) -> bool:
    now, form = flatten(arguments)
    return form != spec or any(map(operator.is_not, now, tensors))
