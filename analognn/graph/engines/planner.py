"""Recordings are a cache. This finds or makes the one that fits a call, and runs its plan."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import innermost_function_mode
from analognn._wording import quoted
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edge_table import EdgeTable
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.follow import follow_model
from analognn.graph.edit.kinds import Detach
from analognn.graph.edit.sites import ResolvedSite, Site, checked_site, resolve
from analognn.graph.engines.own_code import OwnCode
from analognn.graph.engines.plan import Plan
from analognn.graph.engines.replay import ReplayCheck
from analognn.graph.engines.stepwise import Observer
from analognn.graph.errors import GraphError, Outdated, warn
from analognn.graph.lower.program import Program
from analognn.graph.model.child_view import remove_views
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.overlay import isolated
from analognn.graph.model.pytree import Spec, carries_code, flatten, unflatten
from analognn.graph.model.reachable import fingerprint
from analognn.graph.model.reads import Obstacle
from analognn.graph.model.rng_state import cpu_generator
from analognn.graph.model.sharding import Sharding, added_modules, is_sharded, needs_whole_model
from analognn.graph.model.torch_modes import TorchModes, outside_inference_mode
from analognn.graph.recording.example_call import ExampleCall
from analognn.graph.recording.op_mode import ProductFinder
from analognn.graph.recording.trace import Event, Trace
from analognn.graph.recording.tracer import trace
from analognn.graph.runtime.run_state import Probe, RunState, draw_key

SIGNATURES = 32  # kinds of call whose recordings are kept
BRANCHES = 8  # recordings kept for one kind of call
_ATTEMPTS = 32

# Is handed each call as a function without arguments, with the call's args and kwargs, and returns its result.
CallWrapper = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

# A recording changes the model for a moment, and chips have state, so calls that share a source take turns.
_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class Recording:
    """One trace of the model, with its edges and the plans that were made from it."""

    trace: Trace
    edge_table: EdgeTable
    plans: dict[bool, Plan] = field(default_factory=dict)  # with and without probes


class Planner:
    """Finds the plan for each call of a network, and runs it.

    A model that has earned replay has no side effects, and reads nothing that is not checked. What it does can still
    depend on the shapes of its input and on its training flags. Those facts are a call's *signature*. The planner keeps
    the recordings made under each signature, records anew when it meets another, and applies the edits to a recording
    to get a `Plan`. Any other model runs its own code, and is recorded only for pictures and analyses. All of that is a
    cache: only the source model, the edit list and the example call are saved.
    """

    def __init__(self, source: nn.Module, edit_list: EditList, example: ExampleCall | None) -> None:
        self.source, self.edit_list, self.example = source, edit_list, example
        self.learned: dict[str, str] = {}  # modules that runs have shown to be opaque, and why
        self.lock = _locks.setdefault(source, threading.RLock())
        self.warned: frozenset[str] = frozenset()
        self.call_wrapper: CallWrapper | None = None
        self.index = ModelIndex(source, edit_list.replacements())
        self.sharding: Sharding | None = None
        self._sharded: frozenset[str] = frozenset()  # the parameters that it has accounted for
        self._replicated: Any = None  # the size of the edit list when it last saw the added modules
        self.network: Callable[[], nn.Module | None] = lambda: None
        self._start()

    def reset(self) -> None:
        """Look at the model afresh, carry the edits over to what it has become, and forget all recordings."""
        remove_views(self.source)
        old, self.index = self.index, ModelIndex(self.source, self.edit_list.replacements())
        self._start()
        with outside_inference_mode():
            follow_model(self.edit_list, old, self.index)

    def _start(self) -> None:
        self.replay = ReplayCheck(self.index)
        self._own_code: OwnCode | None = None
        self.has_run: set[str] = set()  # the paths that the model's own code has called
        self._forget_recordings()

    def _forget_recordings(self) -> None:
        self._changes = self.replay.changes
        self.recordings: OrderedDict[Any, list[Recording]] = OrderedDict()
        self._example_entry: tuple[Any, Recording] | None = None
        self._analysed: tuple[Any, Recording] | None = None  # for the last call that an analysis made
        self._synced: Any = None  # the edits and training flags at which added modules last got their flags

    def replan(self) -> None:
        """Keep the recordings, and apply the edits to them afresh."""
        for recording in self.all_recordings():
            recording.plans.clear()
        self._synced = self._own_code = None

    def reconfigured(self, conversion: Conversion) -> None:
        """After new settings, a layer may have other tiles to splice into."""
        for layer in conversion.layers.values():
            self.edit_list.spliced_into(layer)

    def all_recordings(self) -> list[Recording]:
        example = [self._example_entry[1]] if self._example_entry else []
        example += [self._analysed[1]] if self._analysed else []
        return list(dict.fromkeys([*example, *(one for group in self.recordings.values() for one in group)]))

    def current_index(self) -> ModelIndex:
        if not self.index.is_current():
            self.reset()
        self.follow_sharding()
        return self.index

    def follow_sharding(self) -> None:
        """FSDP puts whole parameters back for a while, so a model that has once been sharded counts as such."""
        names = self.index.unusual_parameters()
        if names and not self._sharded.issuperset(sharded := [name for name, one in names.items() if is_sharded(one)]):
            before, self._sharded = self._sharded, self._sharded.union(sharded)  # as listing modules comes back here
            try:
                self.sharding, self._own_code = Sharding(self.index, self.network()), None
            except GraphError:
                self._sharded = before
                raise
            self._replicated = None
        if self.sharding is not None and self._replicated != self.edit_list.size():
            self._replicated = self.edit_list.size()
            self.sharding.replicate(added_modules(self.edit_list))

    def follow_model(self) -> None:
        """Catch up with changes to the model's structure, unless another thread is using it."""
        if self.edit_list.edits and self.lock.acquire(blocking=False):
            try:
                self.current_index()
            finally:
                self.lock.release()

    def own_code(self) -> OwnCode:
        index = self.current_index()
        if self._own_code is None:
            self._own_code = OwnCode(index, self.edit_list, self.has_run)
        return self._own_code

    def _code_obstacle(self, look_again: bool = False) -> Obstacle | None:
        self.current_index()
        if self.sharding is not None:
            return Obstacle("", "is sharded")
        obstacle = self.replay.obstacle(look_again)
        if self._changes != self.replay.changes:
            self._forget_recordings()
        return obstacle

    def obstacle(self) -> Obstacle | None:
        """Why a call like the example runs the model's own code."""
        with self.lock:
            plan = self.example_plan()
            return self._code_obstacle() or plan.obstacle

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
        return self.index.state(), spec, TorchModes.now(), *described

    def _record(self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool = True) -> Recording:
        if self.sharding is not None:
            raise needs_whole_model("Recording a call")
        self.follow_training_flags()
        # A fresh index, for the tensor attributes that the model may have gained.
        made = trace(ModelIndex(self.source, self.edit_list.replacements()), args, kwargs, self.edit_list.recurrent)
        recording = Recording(made, EdgeTable(made))
        if keep:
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
            self.current_index()
            if self.sharding is not None and self._example_entry is not None:
                return self._example_entry[1]
            if self.example is None:
                sketch: Callable[[ModelIndex], Trace] = self.source.sketch  # type: ignore[assignment]
                made = sketch(ModelIndex(self.source, self.edit_list.replacements()))
                return Recording(made, EdgeTable(made))
            args, kwargs = self.example.arguments(self.source)
            with self.example.modes._replace(grad=True).entered():
                earned = self._code_obstacle(look_again=True) is None
                signature = self._signature(*flatten((args, kwargs)))
                state = signature, earned or fingerprint(self.index.modules.values())
                if self._example_entry is None or self._example_entry[0] != state:
                    try:
                        recording = self._record(signature, args, kwargs, earned)
                    except Exception:
                        # One sample suits batch normalisation in evaluation, for instance, but not in training.
                        with self.example.as_recorded(self.source):
                            if (original := self._signature(*flatten((args, kwargs)))) == signature:
                                raise
                            recording = self._record(original, args, kwargs, earned)
                    self._example_entry = state, recording
            return self._example_entry[1]

    def example_plan(self) -> Plan:
        return self.plan(self.example_recording())

    def follow_training_flags(self) -> None:
        self.edit_list.follow_training_flags(self.index)

    def doubt_training_flags(self) -> None:
        """Someone may have set the flags of all modules by hand, as Lightning does after validation."""
        self._synced = None
        for _, _, added in self.edit_list.added():
            added.following = None

    def _find(self, signature: Any, tensors: list[Tensor], args: Any, kwargs: Any, probed: bool) -> Plan:
        for recording in self.recordings.get(signature, ()):
            plan = self.plan(recording, probed) if probed in recording.plans else self._planned(recording, probed)
            if plan.program.opacity.holds_for(tensors):
                self.recordings.move_to_end(signature)
                return plan
        return self._planned(self._record(signature, args, kwargs), probed)

    def _planned(self, recording: Recording, probed: bool) -> Plan:
        known = [added.module for _, _, added in self.edit_list.added()]
        plan = self.plan(recording, probed)
        self._warn_of_late_parameters(known)
        return plan

    def _plan_to_replay(self, tensors: list[Tensor], spec: Spec, args: Any, kwargs: Any, probed: bool) -> Plan | None:
        """None if the model's own code has to run. Recording a model that has earned replay leaves no trace."""
        if self._code_obstacle() is not None:
            return None
        signature = self._signature(tensors, spec)
        if signature not in self.recordings:
            if carries_code(spec) is not None:
                return None
            try:
                self._record(signature, args, kwargs)
            except Exception:  # if the fault is the model's, its own code will raise it
                return None
        plan = self._find(signature, tensors, args, kwargs, probed)
        return plan if plan.obstacle is None and not plan.program.out_of_reach else None

    def _plan_to_analyse(self, args: Any, kwargs: Any, probed: bool, afresh: bool) -> Plan:
        """An analysis needs a program for any model. Where no kept recording can be trusted, one is made for it."""
        tensors, spec = flatten((args, kwargs))
        if (plan := self._plan_to_replay(tensors, spec, args, kwargs, probed)) is not None:
            return plan
        signature = self._signature(tensors, spec)
        if afresh or self._analysed is None or self._analysed[0] != signature:
            self._analysed = signature, self._record(signature, args, kwargs, keep=False)
            self._analysed[1].trace.cautious = True
        return self._planned(self._analysed[1], probed)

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
            return self.exclusively(self._run, args, kwargs, engine, probe, observer)
        with self.lock:
            return self.call_wrapper(
                lambda: self.exclusively(self._run, args, kwargs, engine, None, observer), args, kwargs
            )

    def exclusively(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run part of this network: in turn with other threads, and unseen by a network that it is called from."""
        with self.lock:
            if not isinstance(outer := innermost_function_mode(), ProductFinder):
                return isolated(function, *args)
            with outer.pause():
                return isolated(function, *args)

    def plan_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        """The plan that an analysis of this call runs, or has just run."""
        with self.lock:
            return self._plan_to_analyse(args, kwargs, probed=False, afresh=False)

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], engine: str, probe: Probe | None, observer: Observer | None
    ) -> Any:
        tensors, spec = flatten((args, kwargs))
        if self.example is None:
            self.example = ExampleCall(self.source, args, kwargs)
        for _ in range(_ATTEMPTS):
            if probe is not None:
                plan = self._plan_to_analyse(args, kwargs, probed=True, afresh=True)
            elif (replayed := self._plan_to_replay(tensors, spec, args, kwargs, probed=False)) is None:
                return self._run_own_code(args, kwargs, spec, engine)
            else:
                plan = replayed
            self._prepare(plan)
            undo = _undoing(self.source) if plan.may_be_outdated else None
            run = RunState(draw_key(plan.is_noisy()), spec, probe, observer)
            run.result_spec = plan.program.trace.root.result_spec
            try:
                outputs = plan.engine(engine)(run, tensors)
                return unflatten(run.result_spec, outputs)
            except Outdated as outdated:
                self._learn(outdated.args[0], plan)
                if undo is not None:
                    undo()
            finally:
                run.kept.clear()
        raise GraphError(
            f"The model's result had another structure in each of {_ATTEMPTS} runs on the same input. "
            "Make it return the same number of tensors each time."
        )

    def _run_own_code(self, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Spec, engine: str) -> Any:
        own_code, size = self._own_code or self.own_code(), self.edit_list.size()
        self._prepare(self.plan(self._example_entry[1]) if self._example_entry and self.edit_list.of(Detach) else None)
        known = [added.module for _, _, added in self.edit_list.added()]
        call = partial(own_code.run, RunState(draw_key(own_code.is_noisy()), spec), engine, args, kwargs)
        if self.sharding is not None and engine != "static":
            raise GraphError('The stepwise engine cannot run a sharded model. Set net.engine = "static".')
        result = call() if self.sharding is None else self.sharding.run(call, self.edit_list)
        if self.edit_list.size() != size:
            self._warn_of_late_parameters(known)
        return result

    def _prepare(self, plan: Plan | None) -> None:
        if self._synced != (state := (self.edit_list.size(), self.index.training_flags())):
            self.follow_training_flags()
            self._synced = state
        if plan is not None and not plan.starved <= self.warned and torch.is_grad_enabled():
            names, self.warned = sorted(plan.starved - self.warned), self.warned | plan.starved
            warn(
                f"detach() leaves these trainable parameters without any gradient: {quoted(names)}. "
                "Add a route() to them, or freeze them with requires_grad_(False)."
            )

    def _learn(self, event: Event | None, plan: Plan) -> None:
        if event is None:  # new modules were made for a branch that had never run
            self._warn_of_late_parameters(plan.added)
        elif event.parent is None:
            self.recordings.clear()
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
