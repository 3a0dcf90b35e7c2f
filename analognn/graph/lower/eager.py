"""Running a module's own code with the edits that fall inside it."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import (
    checkpoint_of,
    in_custom_forward,
    memory,
    saved_tensor_hook,
)
from analognn.graph.edit.sites import Edge
from analognn.graph.errors import GraphError, Outdated
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.eager_call import EagerCall
from analognn.graph.lower.eager_edges import EagerEdges
from analognn.graph.lower.eager_routes import EagerRoutes
from analognn.graph.lower.on_chip import run_on_chip
from analognn.graph.lower.stand_ins import StandIns
from analognn.graph.model.index import other_tensors
from analognn.graph.model.intercept import intercepted
from analognn.graph.model.overlay import Readers, isolated, readers_in_force, with_readers
from analognn.graph.model.pytree import flatten, is_signal
from analognn.graph.model.weight_swap import HeldTensor, shown_to_script
from analognn.graph.recording import op_tables
from analognn.graph.recording.find_products import Operands, operation_name
from analognn.graph.recording.op_mode import Found, ProductFinder
from analognn.graph.recording.provenance import BUFFER
from analognn.graph.recording.trace import Frame, ProductUse, is_builtin, runs_as_leaf
from analognn.graph.runtime.run_state import RunState


class EagerEditor(ProductFinder):
    """Applies the edits while a module's own code runs: that of one node of a program, or of the whole model.

    There are no steps for what happens inside. So this intercepts each call of a child, to pass its tensors through
    their sites, and watches each torch operation, to send products with a weight to their chips. `numbers` are those
    that the calls inside a node had in the recording. Only for the whole model, which has `routes`, does it also reach
    routes, `between` and the sites of loose operations.
    """

    def __init__(
        self,
        context: ProgramContext,
        run: RunState,
        frame: Frame,
        numbers: Mapping[str, Sequence[int]],
        routes: EagerRoutes | None = None,
    ) -> None:
        super().__init__(context.index, frame, context.edit_list.recurrent)
        self.context, self.run = context, run
        self.stand_ins, self.edges = StandIns(self), EagerEdges(context, self, routes)
        self.watched: Sequence[nn.Module] = ()
        self._numbers = {path: list(recorded[::-1]) for path, recorded in numbers.items()}
        self._entered: nn.Module | None = None
        self._size = context.edit_list.size()
        self._edits_operations = routes is not None and context.edits_operations
        self._leaves = 0  # how many of the enclosing calls are leaves, whose operations have no sites
        self.writes: list[int] = []  # the memory that was written to, as inference tensors do not count their writes
        self._outer_hook = id(saved_tensor_hook())
        self.unreached: dict[Tensor, None] = {}  # chips' parameters that a user's `Function` gives no gradient

    def call(self, module: nn.Module, hooked: bool, watched: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
        """Call a node's own module, whose sites the engine has seen to."""
        if module is self.index.modules[self.frame.path]:
            self._entered = module
        else:
            self.replacing.add(self.frame.path)
        computed = [held for held in self.context.spliced if held.kind == "computed" and held.owners[0][0] in watched]
        with self.watching(watched), self.splicing(computed):
            return (module if hooked else module.forward)(*args, **kwargs)

    @contextmanager
    def watching(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        self.watched = modules
        for tensor in other_tensors(modules):
            if self.origins.get(tensor) is None:
                self.origins[tensor] = self.context.cached_weights.get(tensor) or BUFFER
        has_work = self.context.edit_list.edits or self.stand_ins.any or self.run.probe is not None
        with intercepted(modules, self.on_call), self if has_work else nullcontext():
            yield

    def splicing(self, held: Sequence[HeldTensor]) -> Any:
        """A context in which these weights pass through their sites on the way to their uses."""

        def make(one: HeldTensor, value: Tensor) -> Tensor:
            if one not in numbers:  # a method of the model may make several calls, each of which has its own noise
                numbers[one] = self.run.uses[one] = self.run.uses.get(one, 0) + 1
            edge = Edge("param", Frame(one.name, numbers[one], None))
            return self.edges.at(self.run, edge, value) if is_signal(value.dtype) else value

        numbers: dict[HeldTensor, int] = {}
        return self.stand_ins.made_by(held, make)

    def unrolls(self) -> bool:
        return self.context.converts

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operation_name(func)
        if op_tables.reads_metadata(func, name, args, kwargs):
            return func(*args, **kwargs)
        self._follow_checkpoint()
        if name in op_tables.EXPORTS and self.run.verified is not None:
            self.run.verified.note_export(args[0])
        if not self._edits_operations or self._leaves or op_tables.gives_no_tensor(name):
            return self.compute(func, args, kwargs)

        def proceed(*args: Any, **kwargs: Any) -> Any:
            result = self.compute(func, args, kwargs)
            return args[0] if name == "setitem" else result

        frame = self._next_frame(self.operation_path(name), is_operation=True)
        result = self._edited_call(frame, func, proceed, (args, kwargs), op_tables.writes_first(func, kwargs), True)
        return None if name == "setitem" else result

    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One operation, with the stand-ins for its weights, and on a chip if it is a product."""
        writes = op_tables.writes_first(func, kwargs) or "out" in kwargs
        if not (writes or self.stand_ins.any) and self.is_on_data_alone(func, args, kwargs):
            return func(*args, **kwargs)
        tensors, spec = flatten((args, kwargs))
        if tensors and torch.is_inference_mode_enabled() and op_tables.writes_first(func, kwargs):
            self.writes.append(memory(tensors[0]))
        if writes and (self.context.readings in self.run.kept or self.run.verified is not None):
            # The functions of `nn.init` pass their tensor by name.
            first = (args[:1] or kwargs) if op_tables.writes_first(func, kwargs) else ()
            for target in flatten((first, kwargs.get("out")))[0]:
                self.context.readings.note_write(self.run.kept, target)
                if self.run.verified is not None:
                    self.run.verified.note_write(target)
        if self.stand_ins.any:
            return self.stand_ins.operation(func, operation_name(func), tensors, spec, self._compute)
        return self._compute(func, args, kwargs, tensors)

    def _compute(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if self.context.converts and (found := self.find(func, args, kwargs, tensors)) is not None:
            result = self._on_chips(found)
            return func(*args, **kwargs) if result is None else result
        result = func(*args, **kwargs)
        self.note_origins(func, args, kwargs, tensors, result)
        return result

    def _on_chips(self, found: Found) -> Tensor | None:
        with self.pause():
            results = [self._on_chip(*part) for part in found.parts]
            return None if results[0] is None else found.join(results)  # type: ignore[arg-type]

    def _on_chip(self, operands: Operands, use: ProductUse) -> Tensor | None:
        layer = self.context.edit_list.layer_for(use, self.frame, self.context.layer_names)
        if layer is None:
            return None
        self.before_an_edit()
        if self._is_in_a_function():
            self.unreached.update(dict.fromkeys(p for p in layer.module.parameters() if p.requires_grad))
        product = layer.product
        if product.options != operands.options:
            product = replace(product, options=operands.options)
        result = run_on_chip(self.context, layer, product, self.run, operands.x, operands.weight, operands.bias)
        return result if operands.finish is None else operands.finish(result)

    def before_an_edit(self) -> None:
        if self.context.edit_list.size() != self._size:
            self._size = self.context.edit_list.size()
            self.grown()
        if self._is_in_a_function() and _in_reentrant_checkpoint():
            raise GraphError(
                f'"{self.frame.name}" runs inside reentrant activation checkpointing, whose recomputation would miss '
                "its edits. Pass use_reentrant=False, or checkpoint round the whole network."
            )

    def _is_in_a_function(self) -> bool:
        return self.run.wants_gradients and not torch.is_grad_enabled() and in_custom_forward()

    def grown(self) -> None:
        """A branch that was never recorded has met an edit. The program must learn of the modules that this made."""
        raise Outdated(None)

    def _follow_checkpoint(self) -> None:
        """A checkpointed region runs again in the backward pass, and must then meet the same edits and noise."""
        if (hook := saved_tensor_hook()) is not None and id(hook) != self._outer_hook:
            region = checkpoint_of(hook)
            if region is not None and not isinstance(region.recompute_fn, partial):
                region.recompute_fn = partial(_recompute, self._copy(), readers_in_force(), region.recompute_fn)

    def _copy(self) -> EagerEditor:
        other = copy.copy(self)
        other.run, other.replacing, other.digital = self.run.copy(), set(self.replacing), {}
        other._numbers = {path: list(numbers) for path, numbers in self._numbers.items()}
        other.edges = copy.copy(self.edges)
        other.edges.finder, other.edges.routes = weakref.proxy(other), self.edges.routes and self.edges.routes.copy()
        return other

    def _next_frame(self, path: str, is_operation: bool = False) -> Frame:
        if recorded := self._numbers.get(path):
            return Frame(path, recorded.pop(), self.frame)
        # More calls than were recorded get numbers that no other node has.
        number = self.run.uses[path] = self.run.uses.get(path, self.context.calls.get(path, 0)) + 1
        return Frame(path, number, self.frame, is_operation)

    def on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.index.paths.get(id(module))
        if self.paused or path in self.replacing:
            return proceed(*args, **kwargs)
        self._follow_checkpoint()
        if path is None or module is self._entered:
            self._entered = None
            return self.proceed(module, proceed, args, kwargs)
        frame = self._next_frame(path)
        running = self.index.running(path, frame.number)
        is_leaf = self._edits_operations and runs_as_leaf(running, module, is_root=not path)
        function = partial(self._call_module, running, proceed if running is module else running)
        may_write = not is_builtin(running) or getattr(running, "inplace", False)
        self._leaves += is_leaf
        try:
            with self.inside(frame, running is not module):
                return self._edited_call(frame, running, function, (args, kwargs), may_write, is_leaf)
        finally:
            self._leaves -= is_leaf

    def _call_module(self, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(module, torch.jit.ScriptModule):
            return self.proceed(module, function, args, kwargs)
        with shown_to_script(self.index.held_under(module, "parameter")):
            return self.proceed(module, function, args, kwargs)

    def _edited_call(
        self, frame: Frame, digital: Any, function: Callable[..., Any], arguments: Any, may_write: bool, is_leaf: bool
    ) -> Any:
        is_edited = self.run.probe is not None or bool(self.context.edit_list.near(frame.path))
        if not is_edited and not self.edges.follows_producers:
            return function(*arguments[0], **arguments[1])
        return EagerCall(self, frame, digital, function)(arguments[0], arguments[1], is_edited and may_write, is_leaf)


def _recompute(editor: EagerEditor, readers: Readers, function: Callable[..., Any], *args: Any) -> Any:
    def again() -> Any:
        other = editor._copy()
        other._outer_hook = id(saved_tensor_hook())
        with with_readers(readers), editor.stand_ins.serving(other), intercepted(other.watched, other.on_call), other:
            try:
                return function(*args)
            finally:
                other.run.kept.clear()

    return isolated(again)


def _in_reentrant_checkpoint() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name == "forward" and "Checkpoint" in frame.f_code.co_qualname):
        frame = frame.f_back
    return frame is not None


def inside_opaque(edit: str, what: str, node: str) -> GraphError:
    return GraphError(
        f"{edit} needs {what}, which is inside {node}. Routes, between() and loose operations are out of reach "
        "there. Use before(), after() or param() on its modules, or see net.summary() for why it runs whole."
    )
