"""Running one step on the stepwise engine, and writing down all that it does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn.analysis.explanation.formulas import rule_and_formula
from analognn.analysis.explanation.record import BackwardStep, Contribution, Effect, Explanation, Stop, Sum, Value
from analognn.analysis.grouping import EffectTallies, Layers
from analognn.analysis.isolation import untouched
from analognn.analysis.probing import Keeper, LossFunction, ProbedPass, checked_loss
from analognn.graph import Network
from analognn.graph.introspect import (
    BackwardNode,
    Gradient,
    Plan,
    Step,
    backward_graph,
    describe,
    forward_graph,
    is_signal,
    planner_of,
)
from analognn.kernels import formula_text, observe


def explain(net: Network, loss_fn: LossFunction | None, args: Any, kwargs: dict[str, Any] | None = None) -> Explanation:
    """Run one step, and keep every value, gradient and formula of it. The network is left as it was.

    The noise is what the next call would draw.

    Args:
        net: A network from `record`, `convert` or `from_graph`.
        loss_fn: A function from the network's output to one number. With None, only the forward pass runs.
        args: The input: one tensor, or a tuple of positional arguments.
        kwargs: The keyword arguments of the call.

    Returns:
        An `Explanation`.

    Raises:
        TypeError: `net` is a plain model, or `loss_fn` cannot be called.
        ValueError: `loss_fn` does not return one number.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> step = ann.explain(net, torch.sum, x)
        >>> step.grad(ann.after("0")).shape
        torch.Size([16, 8])
    """
    loss_fn = checked_loss(loss_fn)
    with untouched(net), torch.enable_grad():
        step = ProbedPass(net)
        notes = _Notes(step.keep)
        with observe(notes.running):
            step.forward(args, kwargs, input_gradients=loss_fn is not None, observer=notes)
            loss = None if loss_fn is None else step.descend(loss_fn)
        plan = planner_of(net).plan_for(*step.arguments)
        effects = tuple(notes.described(Layers(plan)))
    backward = tuple(notes.steps(plan))
    return Explanation(
        loss,
        {value.name: value for value in notes.values()},
        backward,
        tuple(notes.sums(backward)),
        (*notes.stops(), *(stop for _, stop in effects if stop is not None)),
        tuple(effect for effect, _ in effects),
        plan.view(forward_graph),
        plan.view(backward_graph),
        step.readings,
    )


class _Notes:
    """The engine's observer. The run has a probe step at every site, which the record leaves out."""

    def __init__(self, keep: Keeper) -> None:
        self._keep = keep
        self.running = EffectTallies()  # the effects of the node that is running
        self._begin()

    def _begin(self) -> None:
        self._results: dict[Step, list[Tensor]] = {}
        self._names: dict[int, str] = {}  # of the value in each slot
        self._ended: set[int] = set()  # slots that a gradient cannot get past
        self._passed: dict[BackwardNode, tuple[list[Gradient], list[Gradient]]] = {}
        self._effects: list[tuple[str, EffectTallies]] = []

    def forward(self, step: Step, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if step.kind == "input":  # again, if the plan turned out not to hold
            self._begin()
        self._close(step.name)
        if step.kind == "probe":
            self._names[step.outputs[0]] = self._names[step.inputs[0]]
            return
        self._results[step] = [self._keep(y) for y in outputs]
        tracked = step.kind == "parameter" or any(x.requires_grad for x in inputs)
        for position, (slot, y) in enumerate(zip(step.outputs, outputs, strict=True)):
            self._names[slot] = step.name + (f":{position}" if position else "")
            if step.kind == "stop" or (tracked and not y.requires_grad):
                self._ended.add(slot)

    def backward(self, back: BackwardNode, incoming: Sequence[Gradient], outgoing: Sequence[Gradient]) -> None:
        self._close(back.name)
        if back.kind != "sum" and back.step.kind != "probe":
            self._passed[back] = self._kept(incoming), self._kept(outgoing)

    def _kept(self, grads: Sequence[Gradient]) -> list[Gradient]:
        return [None if grad is None else self._keep(grad) for grad in grads]

    def _close(self, node: str) -> None:
        if self.running:
            self._effects.append((node, EffectTallies(self.running)))
            self.running.clear()

    def values(self) -> Iterator[Value]:
        arrived = {back.step: incoming for back, (incoming, _) in self._passed.items() if back.link is None}
        for step, results in self._results.items():
            for slot, y, grad in zip(step.outputs, results, arrived.get(step) or [None] * len(results), strict=True):
                yield Value(self._names[slot], step.name, None if y.is_nested else tuple(y.shape), y.dtype, y, grad)

    def steps(self, plan: Plan) -> Iterator[BackwardStep]:
        real = {back.name for back in plan.backward}  # probes make more of the graph look differentiable
        for back, (incoming, outgoing) in self._passed.items():
            if back.kind in ("parameter", "input") or back.name not in real:
                continue
            targets = back.step.inputs if back.link is None else [back.link.target]
            contributions = tuple(
                Contribution(back.name, position, self._names[slot], grad)
                for position, (slot, grad) in enumerate(zip(targets, outgoing, strict=True))
                if grad is not None
            )
            yield BackwardStep(back.name, back.kind, *rule_and_formula(back), tuple(incoming), contributions)

    def sums(self, steps: Sequence[BackwardStep]) -> Iterator[Sum]:
        terms = defaultdict(list)
        for step in steps:
            for contribution in step.contributions:
                terms[contribution.operand].append(contribution)
        for value in self.values():
            if len(terms[value.name]) > 1:
                yield Sum(f"sum({value.name})", value.name, tuple(terms[value.name]), value.grad)

    def stops(self) -> Iterator[Stop]:
        for step, results in self._results.items():
            yield from (Stop(step.name, site, "detached") for site in step.stops)
            for slot, y in zip(step.outputs, results, strict=True):
                if not is_signal(y.dtype) and step.kind != "buffer":
                    yield Stop(step.name, self._names[slot], "integer")
                elif slot in self._ended:
                    yield Stop(step.name, self._names[slot], "frozen" if step.kind == "parameter" else "detached")

    def described(self, layers: Layers) -> Iterator[tuple[Effect, Stop | None]]:
        for node, tallies in self._effects:
            for module, tally in tallies.items():
                info = layers.info(module)
                formula, derivative = formula_text(module, tally.operands) or (None, None)
                derivative = None if not info.forward else "1" if info.straight_through else derivative
                effect = Effect(node, info.name, describe(module), formula, derivative, tally.share)
                if tally.share and info.forward and derivative != "1":
                    yield effect, Stop(node, info.name, "clipped", tally.share)
                else:
                    yield effect, None
