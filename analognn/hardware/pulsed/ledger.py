"""The inputs and gradients behind a parameter's `.grad`, which its pulses need.

A layer's ledger mirrors `.grad`: a backward pass enters it only when autograd adds that pass to `.grad`, and it is
emptied when `.grad` is. So `torch.autograd.grad` sends no pulses, and gradient accumulation sends all of them.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from analognn._torch_private import backward_pass_id, in_backward
from analognn.graph import GraphError, Product
from analognn.graph.introspect import display, loss_scale
from analognn.hardware.pulsed.updates import MixedPrecision, PulsedUpdate
from analognn.hardware.statistics import wide
from analognn.kernels import normal

if TYPE_CHECKING:
    from analognn.hardware.pulsed.passes import Passes

_ROUNDING = 32 * torch.finfo(torch.float32).eps


class Entry(NamedTuple):
    """One use of a layer."""

    call: int
    key: int
    backward_pass: int
    x: Tensor | None  # as vectors, if the update needs them
    grad: Tensor | None
    sketch: Tensor | None  # the gradient of the weights times a fixed random vector


class Ledger:
    """A subclass acts on what it is told by `gradient_arrived` and `leave_alone`."""

    def __init__(self) -> None:
        self.update_name, self.needs_samples = "", True
        self.awaits_step = False
        self.was_shown = False  # whether the last forward pass found the devices' own weights in the parameter
        self.product: Any = None
        self.entries: list[Entry] = []
        self._arriving: list[Entry] = []  # of backward passes that have not reached the parameter, and may never
        self._calls = 0
        self._probe: Tensor | None = None

    def use(self, update: PulsedUpdate) -> None:
        self.update_name, self.needs_samples = type(update).__name__, not isinstance(update, MixedPrecision)

    def gradient_arrived(self, parameter: Tensor) -> None:
        """A backward pass of this layer has reached `.grad`."""

    def leave_alone(self) -> None:
        """The parameter's gradient now comes from the digital model."""

    def next_call(self) -> int:
        if self._arriving and not in_backward():
            self._arriving = []
        self._calls += 1
        return self._calls

    def note(self, passes: Passes, x: Tensor, grad: Tensor, grad_matrix: Tensor) -> None:
        """Called in the backward pass, before `grad_matrix` reaches the parameter."""
        self.product = product = passes.product
        if (parameter := _trainable(product, passes.parameter)) is None:
            return
        if self.entries and not self._arriving and (parameter.grad is None or not parameter.grad.any()):
            self.entries = []
        kept: list[Any] = [None] * 3
        if self.needs_samples:
            kept = [_copy(x), _copy(grad), self.sketch(grad_matrix)]
            if (scale := loss_scale(grad.device)) is not None:
                kept[1:] = kept[1] / scale, kept[2] / scale
        self._arriving.append(Entry(passes.number, passes.key, backward_pass_id(), *kept))
        _watch(parameter).ledgers.add(self)

    def sketch(self, matrix: Tensor) -> Tensor:
        matrix = wide(matrix)
        if (probe := self._probe) is None or (probe.dtype, probe.device) != (matrix.dtype, matrix.device):
            probe = self._probe = normal(matrix.shape[1:], 0, dtype=matrix.dtype, device=matrix.device)
        return matrix.mv(probe)

    def take_arrived(self) -> bool:
        """Enter those of the pass that is running, and of any pass inside it. False if there are none."""
        own = backward_pass_id()
        arrived = [one for one in self._arriving if one.backward_pass >= own]
        self._arriving = [one for one in self._arriving if one.backward_pass < own]
        self.entries += sorted(arrived, key=lambda one: one.call)
        return bool(arrived)

    def expected_sketch(self) -> Tensor:
        first, *rest = (one.sketch for one in self.entries if one.sketch is not None)
        return sum(rest, first)

    def explains(self, gradient: Tensor) -> bool:
        """Whether a matrix is the sum of the entries' outer products, but for rounding."""
        if any(one.sketch is None for one in self.entries) or not self.entries:
            return False
        if not (difference := self.sketch(gradient) - self.expected_sketch()).any():
            return True
        size = wide(gradient).norm() + sum(one.sketch.norm() for one in self.entries if one.sketch is not None)
        rounding = (_ROUNDING + 2 * torch.finfo(gradient.dtype).eps) * len(self.entries) ** 0.5
        return bool(size.isfinite() and difference.norm() <= rounding * size)

    def samples(self) -> tuple[Tensor, Tensor]:
        """The inputs and the gradients, in the order of the forward pass."""
        x, grad = ([getattr(one, name) for one in self.entries] for name in ("x", "grad"))
        return (x[0], grad[0]) if len(x) == 1 else (torch.cat(x, -2), torch.cat(grad, -2))


def _copy(vectors: Tensor) -> Tensor:
    """A loader may fill the same tensor again before the step."""
    return vectors.float().clone(memory_format=torch.contiguous_format)


def _trainable(product: Product, used: Tensor | None) -> Tensor | None:
    """The parameter that shows the devices, or None if it is frozen. `used` had its place in the forward pass."""
    if (parameter := product.parameter) is None:
        if any(one.requires_grad for one in product.sources):
            raise GraphError(
                f'The weight of "{display(product.name)}" is computed from other parameters, as by pruning or '
                "weight_norm, so pulses cannot train it. Remove that, freeze them, or leave it digital with skip=."
            )
        return None
    if used is not parameter and isinstance(used, nn.Parameter):
        raise GraphError(
            f'"{display(product.name)}" ran with another parameter than its own, as under functional_call, and pulses '
            "reach only its own. Load those weights into the model, and call the network itself."
        )
    return parameter if parameter.requires_grad else None


class _Watcher:
    """The hook on one parameter. Several layers may lie in it, as the three projections of attention do."""

    def __init__(self) -> None:
        self.ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
        self._grad: Any = lambda: None

    def __call__(self, parameter: Tensor) -> None:
        is_new, self._grad = parameter.grad is not self._grad(), weakref.ref(parameter.grad)
        arrived = [ledger for ledger in list(self.ledgers) if ledger.take_arrived()]
        if sum(one.product.rows * one.product.outputs for one in arrived) > parameter.numel():
            first, second, *_ = sorted(display(one.product.name) for one in arrived)
            raise GraphError(
                f'"{first}" and "{second}" share one weight, but are two arrays of devices, which pulses would not '
                "keep equal. Give each its own weight, or leave them digital with skip=."
            )
        for ledger in list(self.ledgers):
            if ledger in arrived:
                ledger.gradient_arrived(parameter)
            elif arrived and is_new:  # an expert that had no input this time
                ledger.entries = []
            elif not arrived and (is_new or not ledger.awaits_step):  # the digital model is being trained
                ledger.entries = []
                ledger.leave_alone()


_watchers = WeakIdKeyDictionary()


def _watch(parameter: Tensor) -> _Watcher:
    if (watcher := _watchers.get(parameter)) is None:
        watcher = _watchers[parameter] = _Watcher()
        parameter.register_post_accumulate_grad_hook(watcher)
    return watcher
