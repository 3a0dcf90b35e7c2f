"""Running a module's own code with the edits that fall inside it. Opaque nodes and attention run this way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import attribute_stores, version
from analognn.graph.edit.edit_list import EditList, Named
from analognn.graph.edit.sites import Edge
from analognn.graph.errors import GraphError, Outdated, name_node
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.intercept import intercepted
from analognn.graph.model.pytree import Spec, flatten, is_signal, unflatten
from analognn.graph.model.weight_swap import HeldTensor, real_parameter, substituted
from analognn.graph.recording.find_products import Operands
from analognn.graph.recording.op_mode import ProductFinder
from analognn.graph.recording.provenance import BUFFER, DATA, computed, origin_of
from analognn.graph.recording.trace import Frame, ProductUse, is_sealed
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import SplicedChain, with_gradient_effects


@dataclass
class EagerContext:
    """What all eager runs of one program share."""

    index: ModelIndex
    edit_list: EditList
    converts: bool
    layer_names: set[str]
    calls: Mapping[str, int] = field(default_factory=dict)  # how often each module ran in the recording
    writers: frozenset[str] = frozenset()  # the modules that wrote to their input
    effects: dict[tuple[Any, ...], SplicedChain] = field(default_factory=dict)

    def chain(self, modules: Named, keeps_shape: bool) -> SplicedChain:
        if (key := tuple(modules)) not in self.effects:
            self.effects[key] = SplicedChain.of(modules, keeps_shape)
        return self.effects[key]


def relative_parameters(module: nn.Module, held: Iterable[HeldTensor]) -> dict[str, HeldTensor]:
    """`held` by the names that `module` knows them by. Those outside it keep their full names."""
    paths = {id(inner): path for path, inner in module.named_modules()}
    named = {}
    for one in held:
        own = [f"{paths[id(owner)]}.{name}".lstrip(".") for owner, name in one.owners if id(owner) in paths]
        named[own[0] if own else f"/{one.name}"] = one
    return named


class EagerEditor(ProductFinder):
    def __init__(
        self, context: EagerContext, run: RunState, frame: Frame, numbers: Mapping[str, Sequence[int]]
    ) -> None:
        super().__init__(context.index, frame)
        self.context, self.run = context, run
        self._numbers = {path: iter(recorded) for path, recorded in numbers.items()}
        self._stand_ins: dict[int, Tensor] = {}
        self._replacing: set[str] = set()
        self._entered: nn.Module | None = None
        self._size = context.edit_list.size()

    def call(self, module: nn.Module, hooked: bool, watched: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
        """Call the node's own module, whose sites the engine has seen to."""
        self.note_buffers(watched)
        if module is self.index.modules[self.frame.path]:
            self._entered = module
        else:
            self._replacing.add(self.frame.path)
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
            result = layer.run(self.run, operands.x, operands.weight, operands.bias, product)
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
        if self.paused or path in self._replacing:
            return proceed(*args, **kwargs)
        if path is None or module is self._entered:
            self._entered = None
            return self._proceed(module, proceed, args, kwargs)
        outer, frame = self.frame, self._next_frame(path)
        running = self.index.running(path, frame.number)
        try:
            self.frame = frame
            if running is not module:
                self._replacing.add(path)
            return self._edited_call(frame, running, proceed if running is module else running, args, kwargs)
        except Exception as error:
            name_node(error, frame.name)
            raise
        finally:
            self._replacing.discard(path)
            self.frame = outer

    def _proceed(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not is_sealed(module):
            return proceed(*args, **kwargs)
        with self.pause():
            result = proceed(*args, **kwargs)
        if isinstance(result, Tensor) and len(args) == 1 and not getattr(module, "is_hardware", False):
            self.origins[result] = computed(self.origin(args[0])) if isinstance(args[0], Tensor) else DATA
        return result

    def _edited_call(self, frame: Frame, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.run.probe is None and not self.context.edit_list.near(frame.path):
            return self._proceed(module, proceed, args, kwargs)
        given, spec = flatten((args, kwargs))
        copies: dict[int, Tensor] = {}
        result: Any = None
        used: list[Tensor] = []
        held: dict[str, HeldTensor] = {}

        def forward(inputs: Sequence[Tensor], params: Mapping[str, Tensor]) -> tuple[list[Tensor], Spec]:
            nonlocal result
            if frame.path in self.context.writers:
                copies.update({id(x): x.clone() for x in inputs})
                inputs = [copies[id(x)] for x in inputs]
            for x, original in zip(inputs, given, strict=True):
                self.origins[x] = self.origin(original)
            swapped = [held[name] for name in params]
            try:
                with substituted(swapped, params.values()):
                    self.note_parameters(swapped)
                    arguments = unflatten(spec, inputs) if any(map(_differ, inputs, given)) else (args, kwargs)
                    result = self._proceed(module, proceed, *arguments)
            finally:
                self.note_parameters(swapped)
            used[:] = inputs
            return flatten(result)

        def digital(inputs: Sequence[Tensor], params: Mapping[str, Tensor]) -> tuple[list[Tensor], Spec]:
            with substituted([held[name] for name in params], params.values()):
                call_args, call_kwargs = unflatten(spec, [x.clone() for x in inputs])
                return flatten(module(*call_args, **call_kwargs))

        inputs = self.through("before", frame, given)
        with self.pause():
            runner = self.context.edit_list.rule_for(frame, module, given[0].device if given else None)
            self.check_growth()
        if runner is None:
            outputs, result_spec = forward(inputs, {})
        else:
            held = relative_parameters(module, self.index.held_under(module, "parameter"))
            outputs, result_spec = runner(self.run, forward, digital, inputs, {n: one.get() for n, one in held.items()})
        final = self.through("after", frame, outputs)
        plain = flatten(result)[0]
        # The model may go on with the tensor that it passed in, and must find the write there.
        for x, original in zip(used, given, strict=True) if copies else ():
            if version(x) > 0:
                original.copy_(next((new for new, y in zip(final, plain, strict=True) if y is x), x))
        return unflatten(result_spec, final) if any(map(_differ, final, plain)) else result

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
        if attached.forward:
            x = self.context.chain(attached.forward, False)(self.run, x)
        if self.run.probe is not None:
            x = self.run.probe(edge, x)
        if attached.backward:
            x = with_gradient_effects(self.context.chain(attached.backward, True), self.run, x)
        return x.detach() if attached.detached else x


def _differ(first: Tensor, second: Tensor) -> bool:
    return first is not second


def inside_opaque(edit: str, what: str, node: str) -> GraphError:
    return GraphError(
        f"{edit} needs {what}, which is inside {node}. Routes, between() and loose operations are out of reach "
        "there. Use before(), after() or param() on its modules, or see net.summary() for why it runs whole."
    )
