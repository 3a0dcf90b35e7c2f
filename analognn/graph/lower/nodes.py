"""How one recorded operation or module call is run again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import LAYER_METHODS, has_global_hooks, has_hooks
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.errors import Outdated
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.eager import EagerEditor
from analognn.graph.lower.eager_call import relative_parameters
from analognn.graph.lower.invoke import invoke
from analognn.graph.lower.on_chip import run_on_chip
from analognn.graph.lower.opacity import Opacity
from analognn.graph.model.index import within
from analognn.graph.model.pytree import TENSOR, Spec, unflatten
from analognn.graph.model.weight_swap import HeldTensor, keeps_weights, shown_to_script, substituted
from analognn.graph.recording.op_tables import FRESH
from analognn.graph.recording.trace import Event, ModuleCall, Operation, is_builtin, is_sealed
from analognn.graph.runtime.backward_rule import RuleRunner
from analognn.graph.runtime.run_state import RunState

_ONE_PRODUCT = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FRESH = (*_ONE_PRODUCT, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm)


class Node:
    """Takes the event's input tensors followed by its parameters, and gives its outputs."""

    def __init__(self, event: Event, context: ProgramContext, opacity: Opacity) -> None:
        self.event, self.context = event, context
        self.module: nn.Module | None = event.module if isinstance(event, ModuleCall) else None
        self.reason = opacity.reasons.get(event)
        self.inner = list(event.walk()) if isinstance(event, ModuleCall) else [event]
        self.parameters: dict[str, HeldTensor] = {}
        self.layers: list[MappedLayer] = []
        self.runner: RuleRunner | None = None
        if event.outputs or isinstance(event, ModuleCall):
            self.runner = context.edit_list.rule_for(
                event, self.module, event.inputs[0].device if event.inputs else None
            )
        for inner in self.inner if context.converts else ():
            for found in inner.products:
                layer = context.edit_list.layer_for(found, inner.parent or inner, context.layer_names)
                if layer is not None and layer not in self.layers:
                    self.layers.append(layer)
        self.builtin = self.module is None or is_builtin(self.module)
        # Later operations hold sizes as constants, which go wrong if this node's shapes change.
        self.checks_shapes = opacity.last_size_read > event.order and (event.unsure or not self.builtin)
        self.edits_inside = bool(self.layers)

    def __call__(self, run: RunState, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.event.modes is None:
            return self._run(run, tensors)
        with self.event.modes.entered():
            return self._run(run, tensors)

    def _run(self, run: RunState, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        count = len(self.event.inputs)
        inputs, params = tensors[:count], dict(zip(self.parameters, tensors[count:], strict=True))
        outputs, spec = invoke(self.body, self.runner, run, inputs, params, self.event.writes, self.event.written)
        self._check(run, outputs, spec)
        return outputs

    def body(self, run: RunState | None, inputs: list[Tensor], params: Mapping[str, Tensor]) -> Any:
        raise NotImplementedError

    def shortcut(self) -> Callable[..., Tensor] | None:
        """A function of the inputs alone that does the same, if the parameters are unedited and writes are safe."""
        raise NotImplementedError

    @property
    def is_plain(self) -> bool:
        event = self.event
        simple = event.result_spec == TENSOR and len(event.outputs) == 1 and event.modes is None
        return simple and self.runner is None and not self.checks_shapes

    @property
    def is_fresh(self) -> bool:
        """Whether nothing else holds the output's memory, and so its only consumer may write to it."""
        raise NotImplementedError

    def _check(self, run: RunState, outputs: list[Tensor], spec: Spec) -> None:
        event, recorded = self.event, self.event.outputs
        same = len(outputs) == len(recorded) and (spec == event.result_spec or event.parent is None)
        if same and len(set(recorded)) < len(recorded):
            same = all(y is outputs[recorded.index(value)] for y, value in zip(outputs, recorded, strict=True))
        if same and (self.checks_shapes or self.reason):
            pairs = zip(outputs, recorded, strict=True)
            same = all(y.dtype == v.dtype and (y.shape == v.shape or not self.checks_shapes) for y, v in pairs)
        if not same:
            raise Outdated(event)
        if event.parent is None:
            run.result_spec = spec

    def _editor(
        self, run: RunState | None, inputs: Sequence[Tensor], numbers: Mapping[str, Sequence[int]]
    ) -> EagerEditor:
        """Without a run, it applies no edits."""
        event, context = self.event, self.context if run is not None else ProgramContext(self.context.index, EditList())
        editor = EagerEditor(
            context,
            run or RunState(None, TENSOR),
            event.parent if event.is_operation and event.parent else event,
            numbers,
        )
        for tensor, value in zip(inputs, event.inputs, strict=True):
            editor.origins[tensor] = value.origin
        return editor


class OperationNode(Node):
    """A loose torch operation in a container's `forward`, such as an addition."""

    event: Operation

    def body(self, run: RunState | None, inputs: list[Tensor], params: Mapping[str, Tensor]) -> Any:
        args, kwargs = unflatten(self.event.spec, inputs)
        if run is not None and self.edits_inside:
            return self._editor(run, inputs, {}).compute(self.event.func, args, kwargs)
        return self.event.func(*args, **kwargs)

    def shortcut(self) -> Callable[..., Tensor] | None:
        return _applied(self.event.func, self.event.spec) if self.is_plain and not self.edits_inside else None

    @property
    def is_fresh(self) -> bool:
        return self.is_plain and not self.edits_inside and (self.event.label in FRESH or bool(self.event.writes))


class CallNode(Node):
    """A call of a module, whose own code runs unless it is a plain layer on a chip."""

    event: ModuleCall
    module: nn.Module

    def __init__(self, event: ModuleCall, context: ProgramContext, opacity: Opacity, probed: bool) -> None:
        super().__init__(event, context, opacity)
        index, edit_list, module = context.index, context.edit_list, self.module
        calls = [call for call in self.inner if isinstance(call, ModuleCall)]
        # All of the module's parameters, as another branch may use those that the recorded one did not.
        held = dict.fromkeys([*index.held_under(module, "parameter"), *(h for call in calls for h in call.held)])
        self.parameters = relative_parameters(module, held)
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for call in sorted(calls[1:], key=lambda call: call.number):
            self._numbers[call.path].append(call.number)
        paths = dict.fromkeys([*(index.paths[id(inner)] for inner in index.modules_under(module)), *self._numbers])
        replacing = [m for key, m in index.replacements.items() if m is module or key.split("#")[0] in paths]
        sealed = [inner for replacement in replacing for inner in replacement.modules() if is_sealed(inner)]
        self._watched = list(dict.fromkeys([*(index.modules[path] for path in paths), *sealed]))
        self.inner_paths = [path for path in paths if path != event.path or path in self._numbers]
        self.has_hooks = has_hooks(module) or has_global_hooks()
        if is_sealed(module):
            self.inner_paths = []
        else:
            has_weights = bool(held) or any(value.origin.kind == "weight" for value in event.inputs)
            self.edits_inside |= context.converts and has_weights and not (self.builtin and event.leaf)
            self.edits_inside |= any(probed or edit_list.near(path) for path in self.inner_paths)
            self.edits_inside |= any(
                one.kind == "computed" and one.owners[0][0] in self._watched for one in context.spliced
            )
            self.edits_inside |= any(replacement is not module for replacement in replacing)
        self._function = module if event.hooked else module.forward
        self._direct = self._only_product()

    def _only_product(self) -> Callable[..., Tensor] | None:
        """The chip's product, if this is a plain linear or convolution layer, whose code need not run at all."""
        module, event = self.module, self.event
        plain = type(module) in _ONE_PRODUCT and getattr(module, "padding_mode", "zeros") == "zeros"
        plain = plain and not self.has_hooks and len(event.inputs) == 1
        names = list(self.parameters)
        homes = (getattr(getattr(module, name), "__module__", None) for name in LAYER_METHODS if hasattr(module, name))
        plain = plain and vars(module).keys().isdisjoint(LAYER_METHODS)
        plain = plain and all(str(home).startswith("torch.nn.") for home in homes)
        if not (plain and self.layers and names in (["weight"], ["weight", "bias"])):
            return None
        layer, met = self.layers[0], next(use.product for inner in self.inner for use in inner.products)
        product = layer.product if layer.product.options == met.options else replace(layer.product, options=met.options)
        return partial(run_on_chip, self.context, layer, product)

    def body(self, run: RunState | None, inputs: list[Tensor], params: Mapping[str, Tensor]) -> Any:
        if run is not None and self._direct is not None:
            return self._direct(run, inputs[0], params["weight"], params.get("bias"))
        # Only the whole model can be given objects, and it must get this call's.
        spec = run.spec if run is not None and self.event.parent is None else self.event.spec
        args, kwargs = unflatten(spec, inputs)
        held = [self.parameters[name] for name in params]
        swapped = any(one.get() is not value for one, value in zip(held, params.values(), strict=True))
        # A layer of torch's own reads its weights as attributes, and does not write to them.
        reads_plainly = (self.builtin and not self.has_hooks and not self.event.doubt) or is_sealed(self.module)
        with substituted(held, params.values()), shown_to_script(held):
            if not (swapped and keeps_weights(type(self.module))) and (
                run is None or not (self.edits_inside or (swapped and not reads_plainly))
            ):
                return self._function(*args, **kwargs)
            editor = self._editor(run, inputs, self._numbers)
            editor.stand_ins.note(held)
            return editor.call(self.module, self.event.hooked, self._watched, args, kwargs)

    @property
    def is_one_product(self) -> bool:
        return self._direct is not None

    def direct(self) -> Callable[..., Tensor] | None:
        """A function of the run, the input and the parameters, for a converted layer."""
        return self._direct if self.is_plain else None

    def shortcut(self) -> Callable[..., Tensor] | None:
        if self.is_plain and self.builtin and not self.edits_inside and not self.has_hooks and not self.reason:
            return _applied(self._function, self.event.spec)
        return None

    @property
    def is_fresh(self) -> bool:
        return self.shortcut() is not None and (type(self.module) in _FRESH or bool(self.event.writes))

    def contains(self, path: str) -> bool:
        return within(path, self.event.path) or path in self._numbers


def _applied(function: Callable[..., Tensor], spec: Spec) -> Callable[..., Tensor]:
    (_, _, positional), (_, _, keywords) = spec[2]
    if not keywords and all(child == TENSOR for child in positional):
        return function

    def apply(*tensors: Tensor) -> Tensor:
        args, kwargs = unflatten(spec, tensors)
        return function(*args, **kwargs)

    return apply
