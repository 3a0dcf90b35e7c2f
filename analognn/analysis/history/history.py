"""The last calls of a network, kept so that any value or gradient of them can be asked for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from analognn._torch_private import in_backward, transform_depth
from analognn.analysis.history.replay import KeptStep
from analognn.analysis.history.snapshot import bytes_of, tensors_of
from analognn.analysis.isolation import modules_of
from analognn.graph import GraphError, Network, Site
from analognn.graph.introspect import planner_of, warn

Listener = Callable[[int, dict[str, Tensor]], object]


class StepNotKept(LookupError):
    """A `History` was asked about a step that it does not have. The message lists those that it has.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> try:
        ...     ann.analysis.History(net).value("output")
        ... except ann.analysis.StepNotKept as error:
        ...     print(error)
        No step has been kept yet. Call the network first.
    """


class History:
    """Keeps the last calls of a network from now on, so that any of their values and gradients can be asked for.

    Calls are numbered from 0. A question is answered by replaying the step on a copy, so it changes nothing and may
    come from any thread. `close()`, or the end of a `with` block, stops the keeping.

    Args:
        net: A network from `record`, `convert` or `from_graph`.
        steps: How many calls are kept.
        max_bytes: The most that their tensors may take. Older calls make room.
        training_only: Whether calls in evaluation mode are left out, and not counted.

    Raises:
        ValueError: A limit is below 1, or too small for one step.
        GraphError: The network has a history already, or holds TorchScript.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> with ann.analysis.History(net) as history:
        ...     net(x).sum().backward()
        >>> history.grad("loss", ann.on_chip("0", "sums")).shape
        torch.Size([16, 8])
    """

    def __init__(self, net: Network, steps: int = 10, max_bytes: int = 2**30, *, training_only: bool = False) -> None:
        self._net, self._planner = net, planner_of(net)
        for name, value in ("steps", steps), ("max_bytes", max_bytes):
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise ValueError(f"History({name}={value!r}): {name} must be a whole number of at least 1.")
        modules = modules_of(net)
        if (size := sum(map(bytes_of, tensors_of(modules).values()))) > max_bytes:
            raise ValueError(f"One step takes over {size:,} bytes, but max_bytes is {max_bytes:,}. Raise max_bytes.")
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            raise GraphError("A history cannot copy TorchScript modules. Use the modules that they were made from.")
        if self._planner.call_wrapper is not None:
            raise GraphError("This network has a history already. Use that one, or close() it first.")
        self._capacity, self._max_bytes, self._training_only = steps, max_bytes, training_only
        self._kept: dict[int, KeptStep] = {}
        self._count, self._warned = 0, False
        self._lock = threading.Lock()
        self._listeners: list[Listener] = []
        self._planner.call_wrapper = self._keep_call

    @property
    def steps(self) -> list[int]:
        """The numbers of the steps that are kept."""
        with self._lock:
            return list(self._kept)

    @property
    def bytes(self) -> int:
        """The memory that the tensors of those steps take, in bytes."""
        with self._lock:
            return sum(step.bytes for step in self._kept.values())

    def inputs(self, step: int | None = None) -> list[str]:
        """List the names of the network's inputs in one step, by default the latest."""
        return list(self._step(step).inputs)

    def outputs(self, step: int | None = None) -> list[str]:
        """List the names of the network's outputs in one step, by default the latest."""
        return list(self._step(step).outputs)

    def sites(self, step: int | None = None) -> list[str]:
        """List the names of the sites, such as "after(fc1)", in one step, by default the latest."""
        return self._step(step).sites()

    def value(self, site: Site | str, step: int | None = None) -> Any:
        """The tensor at a site, or of a named input, output or parameter; for several, a dict by node name.

        `step` is by default the latest. A negative one counts back from there.
        """
        return self._step(step).value(site)

    def grad(
        self, output: str | int, wrt: Site | str | int, step: int | None = None, *, weights: Tensor | None = None
    ) -> Any:
        """The gradient of `(weights * output).sum()` with respect to an input, a parameter or a site.

        The output "loss" stands for what the step's own backward pass sent back. The gradient is the network's own,
        with its rules and gradient effects, and None if none arrives.
        """
        return self._step(step).grad(output, wrt, weights)

    def _listen(self, listener: Listener) -> Callable[[], None]:
        """Call `listener(step, outputs)` after each step's forward pass. Returns a function that ends this."""
        self._listeners = [*self._listeners, listener]

        def stop() -> None:
            self._listeners = [other for other in self._listeners if other is not listener]

        return stop

    def close(self) -> None:
        """Keep no more steps. Those that are kept can still be asked about."""
        if self._planner.call_wrapper == self._keep_call:
            self._planner.call_wrapper = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, number: int | None) -> KeptStep:
        if number is not None and (isinstance(number, bool) or not isinstance(number, int)):
            raise TypeError(f"step={number!r} must be a whole number, or None for the latest.")
        with self._lock:
            wanted = self._count - 1 if number is None else number if number >= 0 else self._count + number
            if wanted in self._kept:
                return self._kept[wanted]
            kept = ", ".join(map(str, self._kept))
        if not self._count:
            raise StepNotKept("No step has been kept yet. Call the network first.")
        state = "has not run yet" if wanted >= self._count else "is no longer kept"
        raise StepNotKept(f"Step {wanted} {state}. The kept steps are: {kept or 'none'}.")

    def _keep_call(self, call: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Checkpointing repeats a step in the backward pass, and tensors cannot be taken out of torch.func.
        if in_backward() or transform_depth() or (self._training_only and not self._net.training):
            return call()
        self._planner.follow_training_flags()
        step = KeptStep(self._count, self._net, args, kwargs)
        result = step.run(call)
        if step.bytes > self._max_bytes and not self._warned:
            self._warned = True
            warn(f"Step {step.number} is not kept: it takes {step.bytes:,} bytes. Raise max_bytes of the History.")
        with self._lock:
            self._count += 1
            if step.bytes <= self._max_bytes:
                self._kept[step.number] = step
            total = sum(one.bytes for one in self._kept.values())
            while len(self._kept) > self._capacity or total > self._max_bytes:
                total -= self._kept.pop(next(iter(self._kept))).bytes
        for listener in self._listeners:
            listener(step.number, step.outputs)
        return result
