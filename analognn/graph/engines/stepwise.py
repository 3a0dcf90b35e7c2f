"""The stepwise engine: every node runs on detached tensors, and the backward DAG is walked node by node."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from analognn._torch_private import backward_retains_graph, transform_depth, version
from analognn.graph.errors import GraphError, display, name_node
from analognn.graph.lower.backward import BackwardNode
from analognn.graph.lower.eager_edges import overwrite
from analognn.graph.lower.nodes import CallNode
from analognn.graph.lower.program import Program, Step
from analognn.graph.model.pytree import flatten, pass_changes_back, unflatten
from analognn.graph.model.torch_modes import outside_checkpoint
from analognn.graph.model.weight_swap import HeldTensor, substituted
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Tap

Gradient = Tensor | None
_SECOND_TIME = "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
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
        _refuse_transforms()
        tensors = [*inputs, *(step.run(run, ())[0] for step in self.parameters)]
        tape = _Tape(self, run, torch.is_grad_enabled())
        if not tape.recording:
            return tape.forward(tensors)
        if (name := self.program.trace.foreign) is not None:
            raise _foreign(name)
        # One Function over the data and the parameters, so that DDP and hooks see their gradients arrive.
        return _StepwiseFunction.apply(tape, *tensors)


def _refuse_transforms() -> None:
    if transform_depth():
        raise GraphError(f"The stepwise engine cannot run under torch.func transforms. {_STATIC}")


def _foreign(name: str) -> GraphError:
    return GraphError(
        f'"{name}" uses a tensor that needs a gradient but is no argument and no parameter, such as state from an '
        "earlier call, so the stepwise engine cannot reach it. Detach it between calls, or register it as a parameter; "
        f"for a key-value cache pass use_cache=False. Or: {_STATIC}"
    )


def _runs_foreign_code(step: Step) -> bool:
    if isinstance(step.node, CallNode):
        return step.node.has_hooks or step.node.reason is not None or not step.node.builtin
    return step.kind == "effect" and step.effects is not None and not step.effects.fusible


def _escaped(name: str, _: Tensor) -> NoReturn:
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
            raise RuntimeError(_SECOND_TIME)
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
            return [back.step.effects.on_gradient(self.run, present[0])]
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
    def forward(ctx: Any, tape: _Tape | _OneNode, *tensors: Tensor) -> tuple[Tensor, ...]:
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


def as_one_node(
    call: Callable[[Any, Any], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: Sequence[HeldTensor],
    own_leaves: Callable[[], list[Tensor]],
) -> Any:
    """What the stepwise engine makes of a model that runs its own code: a single node on detached tensors.

    `own_leaves` gives the other tensors that the call may send a gradient to.
    """
    _refuse_transforms()
    if not torch.is_grad_enabled():
        return call(args, kwargs)
    given, spec = flatten((args, kwargs))
    outer = {id(x): x for x in (*given, *(held.get() for held in parameters)) if x.requires_grad}
    cut = {key: Tap.apply(functools.partial(_escaped, display("")), x) for key, x in outer.items()}
    inputs = [cut[id(x)].clone() if x.requires_grad else x for x in given]
    inputs = list(map({id(x): new for x, new in zip(given, inputs, strict=True)}.__getitem__, map(id, given)))
    arguments = unflatten(spec, inputs) if any(x.requires_grad for x in given) else (args, kwargs)
    with substituted(parameters, [cut.get(id(held.get()), held.get()) for held in parameters]), outside_checkpoint():
        results, result_spec = flatten(call(*arguments))
    if arguments[0] is not args:
        pass_changes_back((args, kwargs), arguments, spec, dict(zip(map(id, inputs), given, strict=True)))
    written = {
        id(x): (x, new) for x, new in zip(given, inputs, strict=True) if new is not x and version(new) and not x.is_leaf
    }
    ends = list({id(y): y for y in (*results, *(new for _, new in written.values())) if y.requires_grad}.values())
    reached = _leaves_reached(ends, list(cut.values()))
    if not set(map(id, own_leaves())).issuperset(map(id, reached)):
        raise _foreign(display(""))
    tape = _OneNode([*cut.values(), *reached], ends)
    new = dict(
        zip(map(id, ends), _StepwiseFunction.apply(tape, *outer.values(), *reached) if ends else (), strict=True)
    )
    for x, changed in written.values():
        overwrite(x, new[id(changed)])
    return unflatten(result_spec, [new.get(id(y), y) for y in results])


def _leaves_reached(outputs: Sequence[Tensor], cut: Sequence[Tensor]) -> list[Tensor]:
    """The leaves that a backward pass from `outputs` would reach without passing the tensors `cut`."""
    seen, leaves = {None, *(x.grad_fn for x in cut)}, [y for y in outputs if y.is_leaf]
    pending = [y.grad_fn for y in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            assert node is not None
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            pending += [earlier for earlier, _ in node.next_functions]
    return leaves


class _OneNode:
    """The tape of a call that has run already."""

    def __init__(self, leaves: list[Tensor], outputs: list[Tensor]) -> None:
        self.leaves, self.outputs = leaves, outputs

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.outputs

    def backward(self, seeds: Sequence[Gradient]) -> list[Gradient]:
        if not self.outputs:
            raise RuntimeError(_SECOND_TIME)
        # The graph is kept for now, so that a gradient which enters it some other way reaches the error that says so.
        grads = _local_gradients(display(""), self.leaves, self.outputs, list(seeds), keep=True)
        self.outputs = self.outputs if backward_retains_graph() else []
        return grads
