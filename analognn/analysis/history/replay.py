"""One kept call of a network, and running it again on a copy."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from analognn.analysis.history.io_names import inputs_by_name, outputs_by_name, pick
from analognn.analysis.history.snapshot import Snapshot, bytes_of
from analognn.analysis.probing import ProbedPass, matcher
from analognn.graph import GraphError, Network, Site
from analognn.graph.introspect import (
    Edge,
    GeneratorStates,
    Measure,
    Tap,
    TorchModes,
    copy_tree,
    fixed_key,
    flatten,
    generators_restored,
    is_signal,
    key_in_force,
    measuring_through,
    outside_checkpoint,
    outside_inference_mode,
    planner_of,
    private_generator,
    python_random_state,
    unflatten,
    warn,
)
from analognn.hardware import after_step

LOSS = "loss"


class _Loss:
    """What the training loop's loss sent back to each output. The autograd graph holds this, and not the whole step."""

    def __init__(self) -> None:
        self.seeds: dict[str, Tensor] = {}
        self.generators: GeneratorStates | None = None

    def note(self, name: str, grad: Tensor) -> list[Tensor]:
        self.generators = self.generators or GeneratorStates()
        self.seeds = self.seeds | {name: grad.detach().clone()}
        return [grad]


class KeptStep:
    """All that one call depended on. Made just before the call, which must then go through `run`."""

    def __init__(self, number: int, net: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.number = number
        copies: dict[int, Any] = {}
        with outside_inference_mode():
            self._snapshot, self._arguments = Snapshot(net), copy_tree((args, kwargs), copies)
        self.bytes = self._snapshot.bytes + sum(bytes_of(x) for x in copies.values() if isinstance(x, Tensor))
        self.inputs = inputs_by_name(net.source, *self._arguments)
        self.outputs: dict[str, Tensor] = {}
        self._modes, self._key, self._thread = TorchModes.now(), fixed_key(), threading.current_thread()
        self._generators = GeneratorStates()
        self._loss = _Loss()
        self._measurements: list[list[Tensor]] = []
        self._draws_in_python = False

    def run(self, call: Callable[[], Any]) -> Any:
        before = python_random_state()
        with measuring_through(self._measure):
            result = call()
        self._draws_in_python = before != python_random_state()
        # Taps, because a hook on an output that also feeds another would get that one's gradient as well.
        tapped: dict[int, Tensor] = {}
        for name, y in outputs_by_name(result).items():
            with outside_inference_mode():
                self.outputs[name] = y.detach().clone()
            self.bytes += bytes_of(y) * (1 + y.requires_grad)
            if y.requires_grad and torch.is_grad_enabled() and id(y) not in tapped:
                tapped[id(y)] = Tap.apply(partial(self._loss.note, name), y)
        tensors, spec = flatten(result)
        return unflatten(spec, [tapped.get(id(y), y) for y in tensors]) if tapped else result

    def _measure(self, measure: Measure) -> Sequence[Tensor]:
        results = measure()
        self._measurements.append([x.clone() for x in results])
        self.bytes += sum(map(bytes_of, results))
        return results

    def sites(self) -> list[str]:
        with self._again() as net:
            self._forward(step := ProbedPass(net, lambda edge: False), False)
        return list(step.readings.names)

    def value(self, site: Site | str) -> Any:
        if isinstance(site, Site) and site.backward:
            return self.grad(LOSS, site, None)
        with self._again() as net:
            step = self._watching(net, site)
            outputs = self._forward(step, False)
        if isinstance(site, str) and (site in outputs or site in self.inputs):
            return (self.inputs | outputs)[site].detach().clone()
        return step.readings.value(site)

    def grad(self, output: str | int, wrt: Site | str | int, weights: Tensor | None) -> Any:
        seeds, is_input = (
            self._seeds_for(output, weights),
            isinstance(wrt, int) or (isinstance(wrt, str) and wrt in self.inputs),
        )
        with self._again() as net, torch.enable_grad():
            step = self._watching(net, "" if isinstance(wrt, int) else wrt)
            of_parameters = self._thaw(net, step)
            outputs = self._forward(step, not of_parameters)
            if output == LOSS and self._loss.generators is not None:
                self._loss.generators.restore()
            step.backward([outputs[name] for name in seeds], list(seeds.values()))
        if is_input:
            return step.gradient(pick(inputs_by_name(net.source, *step.arguments), wrt, "input"))  # type: ignore[arg-type]
        return step.readings.grad(wrt)  # type: ignore[arg-type]

    def _seeds_for(self, output: str | int, weights: Tensor | None) -> dict[str, Tensor]:
        if output == LOSS and LOSS not in self.outputs:
            if not self._loss.seeds:
                raise GraphError(f"Step {self.number} has had no backward pass. Name an output instead of the loss.")
            if weights is not None:
                raise ValueError("weights= belongs with an output. Leave it out for the loss.")
            return self._loss.seeds
        y = pick(self.outputs, output, "output")
        name = next(name for name, other in self.outputs.items() if other is y)
        if not is_signal(y.dtype):
            raise GraphError(f'The output "{name}" is {y.dtype}, which has no gradient. Name a floating-point one.')
        try:
            return {name: torch.ones_like(y) if weights is None else torch.as_tensor(weights).to(y).expand_as(y)}
        except RuntimeError:
            raise ValueError(f'weights must broadcast to the shape of "{name}", {tuple(y.shape)}.') from None

    @staticmethod
    def _watching(net: Network, site: Site | str) -> ProbedPass:
        return ProbedPass(net, matcher(site, planner_of(net).index, planner_of(net).edit_list))

    @staticmethod
    def _thaw(net: Network, step: ProbedPass) -> bool:
        """Let the frozen parameters that are asked about have a gradient. True if any parameter is asked about."""
        held = [h for h in planner_of(net).index.held if h.kind == "parameter" and step.wanted(Edge.of(h.name))]
        for one in held:
            one.get().requires_grad_(is_signal(one.get().dtype))
        return bool(held)

    def _forward(self, step: ProbedPass, input_gradients: bool) -> dict[str, Tensor]:
        outputs = outputs_by_name(step.forward(*self._arguments, input_gradients=input_gradients))
        for name, kept in self.outputs.items():
            y = outputs.get(name)
            if y is None or y.shape != kept.shape or not torch.allclose(y, kept, 1e-3, 1e-5, equal_nan=True):
                warn(
                    f'The replay of step {self.number} gives another "{name}" than the step did. The model depends on '
                    "something that is not kept, such as a global variable. Keep that in a buffer or an attribute."
                )
        return outputs

    @contextmanager
    def _again(self) -> Iterator[Network]:
        """A copy of the network as it was, in the surroundings that the call had."""
        elsewhere = threading.current_thread() is not self._thread
        if elsewhere and self._draws_in_python:
            raise GraphError(
                f"Step {self.number} drew from Python's or NumPy's global generator, so only the thread that calls "
                "the network can replay it. Draw with torch instead."
            )
        measurements = iter(self._measurements)
        with ExitStack() as stack:
            for context in (
                private_generator if elsewhere else generators_restored,
                outside_inference_mode,
                outside_checkpoint,
                after_step.suspended,
                self._modes.entered,
                partial(key_in_force, self._key),
                partial(measuring_through, lambda measure: [x.clone() for x in next(measurements)]),
            ):
                stack.enter_context(context())
            net = self._snapshot.rebuilt()
            self._generators.restore()
            yield net
