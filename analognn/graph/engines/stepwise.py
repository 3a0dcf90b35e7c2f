"""The stepwise engine: every node runs on detached tensors, and the backward DAG is walked node by node."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from analognn._torch_private import backward_retains_graph, transform_depth
from analognn.graph.errors import GraphError, name_node
from analognn.graph.lower.backward import BackwardNode
from analognn.graph.lower.nodes import CallNode
from analognn.graph.lower.program import Program, Step
from analognn.graph.model.torch_modes import outside_checkpoint
from analognn.graph.model.weight_swap import substituted
from analognn.graph.runtime.run_state import RunState

Gradient = Tensor | None
_STATIC = 'Set net.engine = "static".'


class Observer(Protocol):
    """Is shown every step of a run. It must not change the tensors."""

    def forward(self, step: Step, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None: ...

    def backward(self, back: BackwardNode, incoming: Sequence[Gradient], outgoing: Sequence[Gradient]) -> None: ...


class StepwiseEngine:
    """Runs a program step by step on detached tensors, and walks the backward graph itself.

    Every edge is then a tensor of its own that an observer can see, which is what `explain` needs. To autograd, the
    whole call is one node.
    """

    def __init__(self, program: Program, backward: list[BackwardNode]) -> None:
        self.program, self.backward = program, backward
        self.parameters = [step for step in program.steps if step.kind == "parameter"]
        self.readers = Counter(source[0] for back in backward for source in back.sources if source is not None)
        self.differentiated = {back.step for back in backward if back.kind in ("derivative", "rule")}
        self.targets = {link.target for link in program.links}
        last = {slot: step for step in program.steps for slot in (*step.outputs, *step.inputs)}
        self.frees = {step: [s for s in {*step.inputs, *step.outputs} if last[s] is step] for step in program.steps}
        self.exposed = {step for step in program.steps if _runs_foreign_code(step)}

    def __call__(self, run: RunState, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if transform_depth():
            raise GraphError(f"The stepwise engine cannot run under torch.func transforms. {_STATIC}")
        tensors = [*inputs, *(step.run(run, ())[0] for step in self.parameters)]
        tape = _Tape(self, run, torch.is_grad_enabled())
        if not tape.recording:
            return tape.forward(tensors)
        if (name := self.program.trace.foreign) is not None:
            raise GraphError(
                f'"{name}" uses a tensor that needs a gradient but is no argument and no parameter, so the stepwise '
                f"engine cannot reach it. Register it as a parameter; for a key-value cache pass use_cache=False. "
                f"Or: {_STATIC}"
            )
        # One Function over the data and the parameters, so that DDP and hooks see their gradients arrive.
        return _StepwiseFunction.apply(tape, *tensors)


def _runs_foreign_code(step: Step) -> bool:
    if isinstance(step.node, CallNode):
        return step.node.has_hooks or step.node.reason is not None or not step.node.builtin
    return step.kind == "effect" and step.effects is not None and not step.effects.fusible


def _escaped(name: str, leaf: Tensor) -> None:
    raise GraphError(
        f'A gradient was sent into "{name}" through a tensor that left it some other way than as a result: by a '
        f"hook, an attribute, reentrant checkpointing or a key-value cache (use_cache=False). The stepwise engine "
        f"cannot follow it. {_STATIC}"
    )


class _Tape:
    """What one forward pass leaves for its backward pass."""

    def __init__(self, engine: StepwiseEngine, run: RunState, recording: bool) -> None:
        self.engine, self.run, self.recording = engine, run, recording
        self.entries: dict[Step, tuple[list[Tensor], Sequence[Tensor]]] | None = {}
        self.shapes: dict[int, torch.Size] = {}  # of the targets of routes that want a gradient

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        engine, observer = self.engine, self.run.observer
        count = len(engine.program.steps[0].outputs)
        given = {engine.program.steps[0]: tensors[:count], engine.program.steps[-1]: []}
        given.update((step, [tensor]) for step, tensor in zip(engine.parameters, tensors[count:], strict=True))
        values: dict[int, Tensor] = {}
        for step in engine.program.steps:
            inputs = [values[slot] for slot in step.inputs]
            outputs = given[step] if step in given else self._run(step, inputs)
            if observer is not None:
                observer.forward(step, inputs, outputs)
            values.update(zip(step.outputs, outputs, strict=True))
            for slot in engine.targets.intersection(step.outputs):
                if values[slot].requires_grad:
                    self.shapes[slot] = values[slot].shape
            for slot in engine.frees[step]:
                del values[slot]
        return inputs

    def _run(self, step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
        if step.kind == "module":
            by_slot = {slot: self._detached(x) for slot, x in zip(step.inputs, inputs, strict=True)}
            leaves = [by_slot[slot] for slot in step.inputs]
        else:
            leaves = [self._detached(x) for x in inputs]
        if step.kind == "tap":  # its gradient is read even if nothing upstream wants one
            return [leaves[0].requires_grad_()] if self.recording else leaves
        for leaf in leaves if step in self.engine.exposed else ():
            if self.recording and leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(functools.partial(_escaped, step.name))
        count = len(leaves) - len(step.owned)
        try:
            with substituted(step.owned, leaves[count:]):
                outputs = step.run(self.run, leaves[:count])
        except Exception as error:
            name_node(error, step.name)
            raise
        if self.recording and step in self.engine.differentiated and self.entries is not None:
            self.entries[step] = leaves, outputs
        return outputs

    def _detached(self, x: Tensor) -> Tensor:
        if not self.recording:
            return x  # there is no history to cut
        return x.detach().requires_grad_() if x.requires_grad else x.detach()

    def backward(self, seeds: Sequence[Gradient]) -> list[Gradient]:
        if self.entries is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
            )
        engine, observer, keep = self.engine, self.run.observer, backward_retains_graph()
        entries, self.entries = self.entries, self.entries if keep else None
        readers = engine.readers.copy()
        results: dict[BackwardNode, Sequence[Gradient]] = {}
        ends: dict[Step, Sequence[Gradient]] = {}
        for back in engine.backward:
            incoming = [None if source is None else results[source[0]][source[1]] for source in back.sources]
            for source in filter(None, back.sources):
                readers[source[0]] -= 1
                if not readers[source[0]]:
                    del results[source[0]]
            if back.kind in ("derivative", "rule"):
                entry = entries[back.step] if keep else entries.pop(back.step)
                results[back] = _local_gradients(back.name, *entry, incoming, keep)
            elif back.kind in ("parameter", "input"):
                results[back], ends[back.step] = (), incoming
            else:
                results[back] = seeds if back.kind == "output" else self._pass_on(back, incoming)
            if observer is not None:
                observer.backward(back, incoming, results[back])
        starts = engine.program.steps[0], *engine.parameters
        return [grad for step in starts for grad in ends.get(step, [None] * len(step.outputs))]

    def _pass_on(self, back: BackwardNode, incoming: list[Gradient]) -> Sequence[Gradient]:
        present = [grad for grad in incoming if grad is not None]
        if back.kind == "stop" or not present:
            return [None]
        if back.link is not None:
            shape = self.shapes.get(back.link.target)
            return [None if shape is None else back.link.carry(self.run, present[0], shape)]
        if back.kind == "effect" and back.step.effects is not None:
            return [back.step.effects(self.run, present[0].to_dense())]
        return [functools.reduce(operator.add, sorted(present, key=lambda grad: grad.is_sparse))]


def _local_gradients(
    name: str, leaves: list[Tensor], outputs: Sequence[Tensor], incoming: list[Gradient], keep: bool
) -> list[Gradient]:
    pairs = [(y, grad) for y, grad in zip(outputs, incoming, strict=True) if grad is not None and y.requires_grad]
    wanted = {id(leaf): leaf for leaf in leaves if leaf.requires_grad}
    if not pairs or not wanted:
        return [None] * len(leaves)
    try:
        ys, grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(ys, list(wanted.values()), grads, retain_graph=keep, allow_unused=True)
    except Exception as error:
        name_node(error, name)
        raise
    by_leaf = dict(zip(wanted, found, strict=True))
    return [by_leaf.pop(id(leaf), None) for leaf in leaves]


class _StepwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # so that a parameter which nothing reaches keeps `grad=None`
        ctx.tape = tape
        with torch.enable_grad(), outside_checkpoint():
            inner = tape.forward(tensors)
        outputs = tuple(y.detach() for y in inner)
        ctx.mark_non_differentiable(*(out for out, y in zip(outputs, inner, strict=True) if not y.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        if torch.is_grad_enabled():
            raise GraphError(f"The stepwise engine has no second derivatives (create_graph=True). {_STATIC}")
        return None, *ctx.tape.backward(grads)
