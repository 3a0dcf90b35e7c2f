"""Running a module's own code with the edits that fall inside it. Opaque nodes and attention run this way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import is_not
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import attribute_stores, version
from analognn.graph.edit.sites import Edge
from analognn.graph.errors import GraphError, Outdated
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.invoke import invoke
from analognn.graph.lower.on_chip import run_on_chip
from analognn.graph.model.intercept import intercepted
from analognn.graph.model.pytree import flatten, is_signal, unflatten
from analognn.graph.model.weight_swap import HeldTensor, real_parameter, substituted
from analognn.graph.recording.find_products import Operands
from analognn.graph.recording.op_mode import ProductFinder
from analognn.graph.recording.provenance import BUFFER, origin_of
from analognn.graph.recording.trace import Frame, ProductUse
from analognn.graph.runtime.run_state import RunState


def relative_parameters(module: nn.Module, held: Iterable[HeldTensor]) -> dict[str, HeldTensor]:
    """`held` by the names that `module` knows them by. Those outside it keep their full names."""
    paths = {id(inner): path for path, inner in module.named_modules()}
    named = {}
    for one in held:
        own = [f"{paths[id(owner)]}.{name}".lstrip(".") for owner, name in one.owners if id(owner) in paths]
        named[own[0] if own else f"/{one.name}"] = one
    return named


class EagerEditor(ProductFinder):
    """Applies the edits inside a node while the module's own code runs.

    An opaque node has no steps for what is inside it. So this intercepts each call of a child, to pass its tensors
    through their sites, and watches each torch operation, to send products with a weight to their chips.
    """

    def __init__(
        self, context: ProgramContext, run: RunState, frame: Frame, numbers: Mapping[str, Sequence[int]]
    ) -> None:
        super().__init__(context.index, frame)
        self.context, self.run = context, run
        self._numbers = {path: iter(recorded) for path, recorded in numbers.items()}
        self._stand_ins: dict[int, Tensor] = {}
        self._entered: nn.Module | None = None
        self._size = context.edit_list.size()

    def call(self, module: nn.Module, hooked: bool, watched: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
        """Call the node's own module, whose sites the engine has seen to."""
        self.note_buffers(watched)
        if module is self.index.modules[self.frame.path]:
            self._entered = module
        else:
            self.replacing.add(self.frame.path)
        with intercepted(watched, self.on_call), self:
            return (module if hooked else module.forward)(*args, **kwargs)

    def note_buffers(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            attributes, _, buffers, _ = attribute_stores(module)
            for tensor in (*attributes.values(), *buffers.values()):
                if isinstance(tensor, Tensor) and self.origins.get(tensor) is None:
                    self.origins[tensor] = BUFFER

    def note_parameters(self, held: Sequence[HeldTensor]) -> None:
        """Take the tensors that are in the parameters' places now for those parameters."""
        for one in held:
            value, (owner, attribute) = one.get(), one.owners[0]
            self.origins[value] = origin_of(one)
            if (real := real_parameter(owner, attribute)) is not value:
                self._stand_ins[id(real)] = value  # for a parameter that a closure or a list holds
            else:
                self._stand_ins.pop(id(real), None)

    @contextmanager
    def swapping(self, held: Sequence[HeldTensor], values: Iterable[Tensor]) -> Iterator[None]:
        """Within it, `values` stand in for those parameters, and are known as them."""
        try:
            with substituted(held, values):
                self.note_parameters(held)
                yield
        finally:
            self.note_parameters(held)

    def unrolls(self) -> bool:
        return self.context.converts

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, spec = flatten((args, kwargs))
        if any(id(tensor) in self._stand_ins for tensor in tensors):
            tensors = [self._stand_ins.get(id(tensor), tensor) for tensor in tensors]
            args, kwargs = unflatten(spec, tensors)
        if self.context.converts and (found := self.find(func, args, kwargs)) is not None:
            result = self._on_chip(*found)
            return func(*args, **kwargs) if result is None else result
        result = func(*args, **kwargs)
        self.note_origins(func, args, kwargs, tensors, result)
        return result

    def _on_chip(self, operands: Operands, found: ProductUse) -> Tensor | None:
        with self.pause():
            layer = self.context.edit_list.layer_for(found, self.frame, self.context.layer_names)
            if layer is None:
                return None
            self.check_growth()
            product = layer.product
            if product.options != operands.options:
                product = replace(product, options=operands.options)
            result = run_on_chip(self.context, layer, product, self.run, operands.x, operands.weight, operands.bias)
            return result if operands.finish is None else operands.finish(result)

    def check_growth(self) -> None:
        """A branch that was never recorded has met an edit. The program must learn of the modules that this made."""
        if self.context.edit_list.size() != self._size:
            raise Outdated(None)

    def _next_frame(self, path: str) -> Frame:
        number = next(self._numbers.get(path, iter(())), None)
        if number is None:  # more calls than were recorded: numbers that no other node has
            number = self.run.uses[path] = self.run.uses.get(path, self.context.calls.get(path, 0)) + 1
        return Frame(path, number, self.frame)

    def on_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.index.paths.get(id(module))
        if self.paused or path in self.replacing:
            return proceed(*args, **kwargs)
        if path is None or module is self._entered:
            self._entered = None
            return self.proceed(module, proceed, args, kwargs)
        frame = self._next_frame(path)
        running = self.index.running(path, frame.number)
        with self.inside(frame, running is not module):
            return self._edited_call(frame, running, proceed if running is module else running, args, kwargs)

    def _edited_call(self, frame: Frame, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.run.probe is None and not self.context.edit_list.near(frame.path):
            return self.proceed(module, proceed, args, kwargs)
        given, spec = flatten((args, kwargs))
        result: Any = None
        used: list[Tensor] = []

        def body(run: RunState | None, inputs: list[Tensor], params: Mapping[str, Tensor]) -> Any:
            nonlocal result, used
            swapped = [held[name] for name in params]
            if run is None:
                with substituted(swapped, params.values()):
                    call_args, call_kwargs = unflatten(spec, [x.clone() for x in inputs])
                    return module(*call_args, **call_kwargs)
            for x, original in zip(inputs, given, strict=True):
                self.origins[x] = self.origin(original)
            with self.swapping(swapped, params.values()):
                arguments = unflatten(spec, inputs) if any(map(is_not, inputs, given)) else (args, kwargs)
                result, used = self.proceed(module, proceed, *arguments), inputs
            return result

        inputs = self.through("before", frame, given)
        with self.pause():
            runner = self.context.edit_list.rule_for(frame, module, given[0].device if given else None)
            self.check_growth()
        held = {} if runner is None else relative_parameters(module, self.index.held_under(module, "parameter"))
        writes = range(len(given) if frame.path in self.context.writers else 0)
        outputs, result_spec = invoke(body, runner, self.run, inputs, {n: one.get() for n, one in held.items()}, writes)
        final = self.through("after", frame, outputs)
        plain = flatten(result)[0]
        # The model may go on with the tensor that it passed in, and must find the write there.
        for x, original in zip(used, given, strict=True) if writes else ():
            if version(x) > 0:
                original.copy_(next((new for new, y in zip(final, plain, strict=True) if y is x), x))
        return unflatten(result_spec, final) if any(map(is_not, final, plain)) else result

    def through(self, kind: str, frame: Frame, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Pass each distinct floating-point tensor through its site."""
        results: dict[int, Tensor] = {}
        with self.pause():
            for x in tensors:
                if is_signal(x.dtype) and id(x) not in results:
                    results[id(x)] = self.at(Edge(kind, frame, len(results)), x)
                    self.origins[results[id(x)]] = self.origin(x)
        return [results.get(id(x), x) for x in tensors]

    def at(self, edge: Edge, x: Tensor) -> Tensor:
        attached = self.context.edit_list.at(edge, x.device)
        self.check_growth()
        if attached.reading or attached.adding:
            raise inside_opaque((attached.reading + attached.adding)[0].text, edge.name, "a node that runs whole")
        return self.context.apply(attached.actions(self.run.probe is not None), edge, self.run, x)


def inside_opaque(edit: str, what: str, node: str) -> GraphError:
    return GraphError(
        f"{edit} needs {what}, which is inside {node}. Routes, between() and loose operations are out of reach "
        "there. Use before(), after() or param() on its modules, or see net.summary() for why it runs whole."
    )
