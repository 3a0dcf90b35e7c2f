"""A node whose backward pass is the user's rule. Both engines run it through here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import transform_depth
from analognn._wording import quoted
from analognn.graph.errors import GraphError, name_node, warn
from analognn.graph.model.pytree import Spec, is_signal, unflatten
from analognn.graph.product import Reports, collecting_reports
from analognn.graph.runtime.loss_scale import loss_scale, rescaled
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Tap
from analognn.kernels import stream_id

# From the run (None for the digital function), a node's input tensors and its parameters by name, to its output
# tensors and the structure of its result.
Forward = Callable[[RunState | None, Sequence[Tensor], Mapping[str, Tensor]], tuple[list[Tensor], Spec]]


@dataclass(frozen=True)
class Gradients:
    """What a backward rule returns to set the gradients of parameters too.

    Args:
        inputs: The gradient of the node's input, or one for each input, with None for those that get none.
        params: Gradients by the parameter's name in the node. The others keep their local gradient.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> def rule(grad, call):
        ...     return ann.Gradients(grad @ call.params["weight"], {"bias": grad.mean(0)})
        >>> handle = net.set_backward("2", rule)
    """

    inputs: Tensor | Sequence[Tensor | None] | None
    params: Mapping[str, Tensor | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """The forward call that a backward rule is differentiating. The rule gets it as its second argument.

    Attributes:
        inputs: The call's floating-point arguments, as they were before any write in place.
        output: What it returned.
        params: The parameters by their names in the module, with the noisy values that this call used.
        module: The module that was called. It is None for a torch operation.
    """

    inputs: tuple[Tensor, ...]
    output: Any
    params: Mapping[str, Tensor]
    module: nn.Module | None  # None for a loose operation
    _digital: Callable[[Sequence[Tensor], Mapping[str, Tensor]], Any] = field(repr=False)

    def run(self, *inputs: Tensor) -> Any:
        """The node's plain forward function on other floating-point inputs, with `params` as its weights."""
        if len(inputs) != len(self.inputs):
            raise GraphError(f"call.run() got {len(inputs)} tensors. Pass {len(self.inputs)}, like call.inputs.")
        return self._digital(inputs, self.params)


@dataclass
class RuleRunner:
    """Runs one node so that its backward pass is the user's `rule`."""

    name: str
    rule: Callable[[Any, Call], Any]
    module: nn.Module | None

    def __call__(
        self, run: RunState, forward: Forward, inputs: Sequence[Tensor], params: Mapping[str, Tensor]
    ) -> tuple[list[Tensor], Spec]:
        if not torch.is_grad_enabled():
            return forward(run, inputs, params)
        if transform_depth() > 1:
            raise GraphError(f'The rule of "{self.name}" cannot run under nested torch.func transforms. Use one.')
        # The node's own graph yields the local gradients of its parameters. Its inputs are cut off, and a gate on
        # each parameter drops the local gradient if the rule, which runs first, has given another.
        state = _State(self, run, forward, list(inputs), list(params), transform_depth() > 0)
        cut = {id(x): x.detach() for x in inputs}
        gated = {name: Tap.apply(partial(state.gate, name), p) if p.requires_grad else p for name, p in params.items()}
        with collecting_reports() as reports:
            outputs, state.spec = forward(run, [cut[id(x)] for x in inputs], gated)
        state.used = _as_used(self.module, params, reports)
        state.outputs = [None if is_signal(y.dtype) else y for y in outputs]
        floating = [y for y in outputs if is_signal(y.dtype)]
        state.count = len(floating)
        signals = [x for x in inputs if is_signal(x.dtype)]
        state.inputs = [None if is_signal(x.dtype) else x for x in inputs]
        results = _Rule.apply(state, *floating, *signals, *params.values()) if floating else ()
        return _filled(state.outputs, results), state.spec


def _filled(gaps: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    supply = iter(tensors)
    return [next(supply) if tensor is None else tensor for tensor in gaps]


def _as_used(module: nn.Module | None, params: Mapping[str, Tensor], reports: Reports) -> dict[str, Tensor]:
    """The weights that a chip says it used in place of the given ones."""
    paths = {} if module is None else {id(inner): path for path, inner in module.named_modules()}
    used: dict[str, Tensor] = {}
    for product, matrix, bias in reports:
        if (path := paths.get(id(product.storage.owner))) is None:
            continue
        prefix = f"{path}." if path else ""
        if (name := prefix + product.storage.attribute) in params:
            whole = used.setdefault(name, params[name].detach().clone())
            product.storage.view(whole).copy_(product.to_weight(matrix))
            partner = prefix + product.storage.attribute.replace("weight", "bias")
            if bias is not None and partner != name and partner in params and params[partner].shape == bias.shape:
                used[partner] = bias
    return used


@dataclass
class _State:
    runner: RuleRunner
    run: RunState
    forward: Forward
    inputs: list[Any]
    names: list[str]
    transformed: bool
    outputs: list[Tensor | None] = field(default_factory=list)
    count: int = 0
    spec: Spec = ()
    used: dict[str, Tensor] = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()

    def gate(self, name: str, grad: Tensor) -> list[Tensor | None]:
        return [None if name in self.overridden else grad]

    def backward(self, saved: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        name, first_param = self.runner.name, len(saved) - len(self.names)
        if torch.is_grad_enabled() and not self.transformed:
            raise GraphError(f'The rule of "{name}" has no second derivative. Call backward without create_graph.')
        saved = [tensor.detach() for tensor in saved]
        outputs, inputs = saved[: self.count], saved[self.count : first_param]
        params = dict(zip(self.names, saved[first_param:], strict=True))
        given = tuple(torch.zeros_like(y) if g is None else g for g, y in zip(grads, outputs, strict=True))
        if (scale := self._loss_scale(given)) is not None:
            given = tuple(grad / scale for grad in given)
        output = unflatten(self.spec, _filled(self.outputs, outputs))
        call = Call(tuple(inputs), output, params | self.used, self.runner.module, self._digital)
        try:
            with self.run.noise_scope(stream_id(f"rule({name})")):
                answer = self.runner.rule(given[0] if len(given) == 1 else given, call)
        except Exception as error:
            name_node(error, name)
            raise
        answer = _checked(name, answer, inputs, params)
        self.overridden = frozenset(answer.params)
        results: list[Any] = [*answer.inputs, *map(answer.params.get, self.names)]  # type: ignore[misc]
        if scale is not None:
            results = [None if result is None else rescaled(result, scale, given) for result in results]
        return [*grads, *results]

    def _loss_scale(self, grads: Sequence[Tensor]) -> Tensor | None:
        """The factor to take off the gradients for the length of the rule."""
        if getattr(self.runner.rule, "is_linear", False) or (scale := loss_scale(grads[0].device)) is None:
            return None
        if all(grad.dtype != torch.float16 for grad in grads):
            return scale
        warn(
            f'The rule of "{self.runner.name}" gets a gradient that a GradScaler has scaled, since float16 cannot hold '
            "the true one. That is right only if its result is proportional to the gradient. If so, give the rule an "
            "attribute is_linear = True. If not, train in bfloat16."
        )
        return None

    def _digital(self, inputs: Sequence[Tensor], params: Mapping[str, Tensor]) -> Any:
        outputs, spec = self.forward(None, _filled(self.inputs, inputs), params)
        return unflatten(spec, outputs)


def _checked(name: str, answer: Any, inputs: Sequence[Tensor], params: Mapping[str, Tensor]) -> Gradients:
    if not isinstance(answer, Gradients):
        answer = Gradients(answer)
    given = answer.inputs
    if not isinstance(given, list | tuple):
        given = [None] * len(inputs) if given is None else [given]
    if len(given) != len(inputs):
        raise GraphError(
            f'The rule of "{name}" returned {len(given)} gradient(s) for {len(inputs)} floating-point input(s). '
            "Return one for each of call.inputs, with None for those that get none."
        )
    if unknown := answer.params.keys() - params.keys():
        raise GraphError(
            f'The rule of "{name}" returned a gradient for {quoted(sorted(unknown))}. '
            f"Its parameters are: {quoted(params) or 'none'}."
        )
    pairs = [(f"input {i}", grad, inputs[i]) for i, grad in enumerate(given)]
    for what, grad, value in pairs + [(f'"{key}"', grad, params[key]) for key, grad in answer.params.items()]:
        if grad is not None and (not isinstance(grad, Tensor) or grad.shape != value.shape):
            got = f"shape {tuple(grad.shape)}" if isinstance(grad, Tensor) else f"a {type(grad).__name__}"
            raise GraphError(
                f'The rule of "{name}" returned {got} for {what}. Return a tensor of shape {tuple(value.shape)}.'
            )
    return replace(answer, inputs=given)


class _Rule(torch.autograd.Function):
    """Takes a node's outputs, inputs and parameters, and returns its outputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(state: _State, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.detach() for y in tensors[: state.count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.state = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.state.backward(ctx.saved_tensors, grads)
