"""Recordings are a cache. This finds or makes the one that fits a call, and runs its plan."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edge_table import EdgeTable
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.sites import ResolvedSite, Site, checked_site, resolve
from analognn.graph.engines.plan import Plan
from analognn.graph.engines.stepwise import Observer
from analognn.graph.errors import GraphError, Outdated, warn
from analognn.graph.lower.program import Program
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import Spec, flatten, unflatten
from analognn.graph.model.rng_state import cpu_generator
from analognn.graph.model.torch_modes import TorchModes, outside_inference_mode
from analognn.graph.recording.example_call import ExampleCall
from analognn.graph.recording.trace import Event, Trace
from analognn.graph.recording.tracer import trace
from analognn.graph.runtime.run_state import Probe, RunState, draw_key

SIGNATURES = 32  # kinds of call whose recordings are kept
BRANCHES = 8  # recordings kept for one kind of call
_ATTEMPTS = 32

# Is handed each call as a function without arguments, with the call's args and kwargs, and returns its result.
CallWrapper = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

# Weights are swapped in place for the length of a call, so calls that share a source take turns.
_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class Recording:
    """One trace of the model, with its edges and the plans that were made from it."""

    trace: Trace
    edge_table: EdgeTable
    plans: dict[bool, Plan] = field(default_factory=dict)  # with and without probes


class Planner:
    """Finds the plan for each call of a network, and runs it.

    What a model does can depend on the shapes of its input, on its training flags and on much else. Those facts are a
    call's *signature*. The planner keeps the recordings made under each signature, records anew when it meets another,
    and applies the edits to a recording to get a `Plan`. All of that is a cache: only the source model, the edit list
    and the example call are saved.
    """

    def __init__(self, source: nn.Module, edit_list: EditList, example: ExampleCall | None) -> None:
        self.source, self.edit_list, self.example = source, edit_list, example
        self.learned: dict[str, str] = {}  # modules that runs have shown to be opaque, and why
        self.lock = _locks.setdefault(source, threading.RLock())
        self.warned: frozenset[str] = frozenset()
        self.call_wrapper: CallWrapper | None = None
        self.reset()

    def reset(self) -> None:
        """Forget all recordings."""
        self.index = ModelIndex(self.source, self.edit_list.replacements())
        self.recordings: OrderedDict[Any, list[Recording]] = OrderedDict()
        self._example_entry: tuple[Any, Recording] | None = None
        self._synced: Any = None  # the edits and training flags at which added modules last got their flags

    def replan(self) -> None:
        """Keep the recordings, and apply the edits to them afresh."""
        for recording in self.all_recordings():
            recording.plans.clear()
        self._synced = None

    def reconfigured(self, conversion: Conversion) -> None:
        """After new settings, a chip may be new again, and a layer may have other tiles to splice into."""
        conversion.follow_layers()
        for layer in conversion.layers.values():
            self.edit_list.spliced_into(layer)

    def all_recordings(self) -> list[Recording]:
        example = [self._example_entry[1]] if self._example_entry else []
        return list(dict.fromkeys([*example, *(one for group in self.recordings.values() for one in group)]))

    def current_index(self) -> ModelIndex:
        if not self.index.is_current():
            self.reset()
        return self.index

    def known_layers(self) -> dict[str, str]:
        """The module's path of each converted layer by its name, also of those that may first run later."""
        index, conversions = self.current_index(), self.edit_list.of(Conversion)
        possible = {name: path for one in conversions for name, (path, _) in one.possible_layers(index).items()}
        return possible | {layer.name: layer.path for layer in self.edit_list.layers()}

    def resolve(self, site: Site) -> ResolvedSite:
        return resolve(site, self.current_index(), self.known_layers() if checked_site(site).point else ())

    def _signature(self, tensors: Sequence[Tensor], spec: Spec) -> tuple[Any, ...]:
        first: dict[int, int] = {}
        described = [
            (first.setdefault(id(x), i), x.shape, x.dtype, x.device, x.requires_grad, _strides(x))
            for i, x in enumerate(tensors)
        ]
        return self.current_index().state(), spec, TorchModes.now(), *described

    def _record(self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
        self.follow_training_flags()
        # A fresh index, for the tensor attributes that the model may have gained.
        made = trace(ModelIndex(self.source, self.edit_list.replacements()), args, kwargs)
        recording = Recording(made, EdgeTable(made))
        self.recordings[signature] = [recording, *self.recordings.get(signature, ())][:BRANCHES]
        if len(self.recordings) > SIGNATURES:
            self.recordings.popitem(last=False)
        return recording

    def plan(self, recording: Recording, probed: bool = False) -> Plan:
        plan = recording.plans.get(probed)
        if plan is None or plan.size != self.edit_list.size():
            with outside_inference_mode():
                program = Program(recording.trace, recording.edge_table, self.edit_list, self.learned, probed)
            plan = recording.plans[probed] = Plan(program)
        return plan

    def example_recording(self) -> Recording:
        """The recording that the graphs, the summary and the checks on edits go by."""
        with self.lock, outside_inference_mode():
            if self.example is None:
                sketch: Callable[[ModelIndex], Trace] = self.source.sketch  # type: ignore[assignment]
                made = sketch(ModelIndex(self.source, self.edit_list.replacements()))
                return Recording(made, EdgeTable(made))
            args, kwargs = self.example.arguments(self.source)
            with self.example.modes._replace(grad=True).entered():
                signature = self._signature(*flatten((args, kwargs)))
                if self._example_entry is None or self._example_entry[0] != signature:
                    try:
                        recording = self._record(signature, args, kwargs)
                    except Exception:
                        # One sample suits batch normalisation in evaluation, for instance, but not in training.
                        with self.example.as_recorded(self.source):
                            if (original := self._signature(*flatten((args, kwargs)))) == signature:
                                raise
                            recording = self._record(original, args, kwargs)
                    self._example_entry = signature, recording
            return self._example_entry[1]

    def example_plan(self) -> Plan:
        return self.plan(self.example_recording())

    def follow_training_flags(self) -> None:
        """What edits added is in training mode whenever the module that it is attached to is."""
        for _, _, added in self.edit_list.added():
            flag = self.index.modules.get(added.path, self.source).training
            if added.following != flag:
                added.module.train(flag)
                added.following = flag

    def doubt_training_flags(self) -> None:
        """Someone may have set the flags of all modules by hand, as Lightning does after validation."""
        self._synced = None
        for _, _, added in self.edit_list.added():
            added.following = None

    def _find(self, signature: Any, tensors: list[Tensor], args: Any, kwargs: Any, probed: bool) -> Plan:
        for recording in self.recordings.get(signature, ()):
            if (plan := self.plan(recording, probed)).program.opacity.holds_for(tensors):
                self.recordings.move_to_end(signature)
                return plan
        recording = self._record(signature, args, kwargs)
        known = [added.module for _, _, added in self.edit_list.added()]
        plan = self.plan(recording, probed)
        self._warn_of_late_parameters(known)
        return plan

    def run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        engine: str,
        probe: Probe | None = None,
        observer: Observer | None = None,
    ) -> Any:
        """Call the network. `probe` is given the tensor at every site; `observer` needs the stepwise engine."""
        if self.call_wrapper is None or probe is not None:
            return self._run(args, kwargs, engine, probe, observer)
        with self.lock:
            return self.call_wrapper(lambda: self._run(args, kwargs, engine, None, observer), args, kwargs)

    def plan_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        """The plan that this call would run."""
        tensors, spec = flatten((args, kwargs))
        with self.lock:
            return self._find(self._signature(tensors, spec), tensors, args, kwargs, probed=False)

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], engine: str, probe: Probe | None, observer: Observer | None
    ) -> Any:
        tensors, spec = flatten((args, kwargs))
        with self.lock:
            if self.example is None:
                self.example = ExampleCall(self.source, args, kwargs)
            for _ in range(_ATTEMPTS):
                signature = self._signature(tensors, spec)
                plan = self._find(signature, tensors, args, kwargs, probe is not None)
                self._prepare(plan, signature)
                undo = _undoing(self.source) if plan.may_be_outdated else None
                run = RunState(draw_key(plan.is_noisy()), spec, probe, observer)
                run.result_spec = plan.program.trace.root.result_spec
                try:
                    outputs = plan.engine(engine)(run, tensors)
                    return unflatten(run.result_spec, outputs)
                except Outdated as outdated:
                    self._learn(signature, outdated.args[0], plan)
                    if undo is not None:
                        undo()
        raise GraphError(
            f"The model's result had another structure in each of {_ATTEMPTS} runs on the same input. "
            "Make it return the same number of tensors each time."
        )

    def _prepare(self, plan: Plan, signature: Any) -> None:
        if self._synced != (state := (plan.size, signature[0][0])):
            self.follow_training_flags()
            self._synced = state
        if not plan.starved <= self.warned and torch.is_grad_enabled():
            names, self.warned = sorted(plan.starved - self.warned), self.warned | plan.starved
            warn(
                f"detach() leaves these trainable parameters without any gradient: {quoted(names)}. "
                "Add a route() to them, or freeze them with requires_grad_(False)."
            )

    def _learn(self, signature: Any, event: Event | None, plan: Plan) -> None:
        if event is None:  # new modules were made for a branch that had never run
            self._warn_of_late_parameters(plan.added)
        elif event.parent is None:
            self.recordings.pop(signature, None)
        else:
            self.learned[event.parent.path] = f'gets results from "{event.name}" whose form depends on the data'
        self.replan()

    def _warn_of_late_parameters(self, known: list[nn.Module]) -> None:
        old = {parameter for module in known for parameter in module.parameters()}
        if keys := [key for _, key, added in self.edit_list.added() if not old.issuperset(added.module.parameters())]:
            warn(
                f"{quoted(keys)} ran for the first time, and the edits there added trainable parameters. An optimiser "
                "made before now does not have them: make it after a call that takes this path."
            )


def _strides(x: Tensor) -> tuple[int, ...] | None:
    return x.stride() if x.layout is torch.strided else None


def _undoing(model: nn.Module) -> Callable[[], None]:
    """Lets a run that has to start over leave the buffers and torch's generator as one run would."""
    state, buffers = cpu_generator().get_state(), [(buffer, buffer.clone()) for buffer in model.buffers()]

    def undo() -> None:
        cpu_generator().set_state(state)
        for buffer, old in buffers:
            if not torch.equal(buffer, old):
                buffer.data.copy_(old)  # not counted as a write, which would fail an earlier call's backward pass

    return undo
