"""What the devices of one layer make of an optimiser's step.

The optimiser changes the parameter as it always does. After the step, the devices are pulsed, and the parameter is
overwritten with what they then hold. A forward pass writes nothing, so it can be repeated, recorded or analysed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from analognn._torch_private import backward_pass_id
from analognn.graph import Product
from analognn.graph.introspect import display, warn
from analognn.hardware import after_step
from analognn.hardware.pulsed import optimisers
from analognn.hardware.pulsed.ledger import Ledger
from analognn.hardware.pulsed.updates import MixedPrecision, PulsedUpdate
from analognn.hardware.pulsed.watching import watch
from analognn.hardware.statistics import wide
from analognn.kernels import derive, stream_id
from analognn.kernels.runtime.sparse import dense

if TYPE_CHECKING:
    from analognn.hardware.pulsed.layer import PulsedLayer
    from analognn.hardware.pulsed.passes import Passes

_REWRITES = 10  # steps in a row, each after a write from outside
_PATIENCE = 8  # steps of other optimisers, after which a weight's own would have shown itself


class Stepping:
    """It holds only what belongs to a step under way, so no copy of the layer takes it along."""

    def __init__(self, layer: PulsedLayer) -> None:
        self._layer, self.name, self.ledger = weakref.ref(layer), display(layer.name), Ledger()
        self.product: Any = None
        self.update_name, self.needs_samples = "", True
        self.said: set[str] = set()  # the warnings that the network has given
        self.was_shown = False  # whether a forward pass of this step found the devices' own weights in the parameter
        self.woken_in = -1  # the last backward pass through any pulsed layer of the network
        self.awaits_step = False
        self._rate: float | None = None  # of the optimiser that is about to step
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._key, self._stream = 0, stream_id(layer.name)
        self._rewrites = 0  # a bit for each of the last steps
        self._passed_by = 0  # steps of optimisers that do not hold the parameter
        after_step.look_after_closures()

    def use(self, update: PulsedUpdate) -> None:
        self.update_name, self.needs_samples = type(update).__name__, not isinstance(update, MixedPrecision)

    @property
    def layer(self) -> PulsedLayer:
        layer = self._layer()
        assert layer is not None
        return layer

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            warn(f'"{self.name}" {message}')

    def note(self, passes: Passes, x: Tensor, grad: Tensor, grad_matrix: Tensor) -> None:
        """Called in the backward pass, before `grad_matrix` reaches the parameter."""
        if (parameter := optimisers.trainable(passes.product, passes.parameter)) is None or after_step.is_suspended():
            return
        if self.woken_in != (number := backward_pass_id()):
            # Also a layer that had no input, since a penalty or an optimiser's momentum may still move its weights.
            for module, product in passes.network_layers() or [(self.layer, passes.product)]:
                if isinstance(other := getattr(module, "stepping", None), Stepping):
                    other._wake(product, number, passes.key, self.said)
        if self.needs_samples:
            self.ledger.note(passes.number, x, grad, grad_matrix, parameter.grad)

    def _wake(self, product: Product, backward_pass: int, key: int, said: set[str]) -> None:
        self.product, self.woken_in, self.said = product, backward_pass, said
        if (parameter := _parameter_of(product)) is None or not parameter.requires_grad:
            return
        watch(parameter, self)
        may_differ = not self.was_shown and not after_step.is_searching()
        if may_differ and self._follow(parameter) and self.awaits_step:
            self.say_once(
                "no step",
                "has had its weights changed after a backward pass, but not by an optimiser's step. Its devices were "
                "set to them exactly, with no pulses. After a hand-written update, call ann.hardware.step(net).",
            )
        if not self.awaits_step or parameter.grad is None:
            self._key = derive(key, self._stream)
        self.awaits_step, self._rate = True, None
        after_step.subscribe(self.layer, _after_step, self, self._parameters)

    def gradient_arrived(self, grad: Tensor, is_new: bool) -> None:
        if is_new:
            self.ledger.clear()
            self._passed_by = 0
        self.ledger.take_arrived(self._matrix(grad) if grad.element_size() < 4 else None)

    def leave_alone(self) -> None:
        self.awaits_step = False
        self.ledger.clear()
        if (layer := self._layer()) is not None:
            after_step.cancel(layer)

    def _parameters(self) -> tuple[Tensor, ...]:
        return self.product.sources

    def _matrix(self, tensor: Tensor) -> Tensor:
        """The layer's part of its parameter, or of that one's gradient."""
        return self.product.to_matrix(self.product.storage.view(dense(tensor)))

    def _follow(self, parameter: Tensor) -> bool:
        """Set the devices to weights that were written from outside. Returns whether they had others before."""
        matrix, memory, chip = self._matrix(parameter.data), self.layer.memory, self.layer.chip_key
        if memory.shows(matrix, chip):
            return False
        was_written = memory.counters.chip == chip
        memory.write(matrix, chip)
        self._show(parameter.data)  # a backward pass that is still running may have saved the parameter itself
        self._rewrites |= 1
        return was_written

    def _show(self, parameter: Tensor) -> None:
        self.product.storage.view(parameter).copy_(self.product.to_weight(self.layer.memory.shown(parameter.device)))

    def before(self, optimizer: Optimizer) -> None:
        """All that is refused is refused here, before the optimiser has changed anything."""
        if (parameter := _parameter_of(self.product)) is None or parameter.grad is None:
            return
        if (group := optimisers.group_of(optimizer, parameter)) is None:
            self._pass_by(parameter)
            return
        rate = 0.0
        if self.needs_samples:
            rate = optimisers.rate_of(self, optimizer, group)
            optimisers.check_gradient(self, self._matrix(parameter.grad))
        else:
            optimisers.check_precision(self, parameter)
        if not after_step.is_searching():
            self._follow(parameter)
        self._rate, self._optimizer = rate, weakref.ref(optimizer)

    def _pass_by(self, parameter: Tensor) -> None:
        """Nobody clears the `.grad` of a weight that no optimiser holds, so its samples would pile up."""
        self._passed_by += 1
        if self._passed_by > _PATIENCE and self._optimizer() is None and not after_step.is_held(parameter):
            self.ledger.clear()

    def after(self) -> None:
        """Without an optimiser, and so without a rate, the parameter has had a hand-written update."""
        rate, awaited, self._rate, self.awaits_step = self._rate, self.awaits_step, None, False
        parameter, layer, self.was_shown, self._passed_by = self.product.parameter, self.layer, False, 0
        if (optimizer := self._optimizer()) is not None:  # a further step with the same `.grad` is one more step
            after_step.subscribe_to(optimizer, layer, _after_step, self, self._parameters)
        if rate is None and (not awaited or layer.memory.shows(self._matrix(parameter), layer.chip_key)):
            return
        try:
            if rate is None:
                optimisers.check_precision(self, parameter)
            if not self.needs_samples:
                optimisers.check_finite(self, (change := self._change(parameter)).sum())
                layer.memory.send_change(change, self._key)
            elif self.ledger.entries or rate is None:
                if rate is None:
                    rate = optimisers.rate_by_hand(self, self._change(parameter), self._matrix(parameter))
                x, grad = self.ledger.samples()
                layer.memory.send_gradient(x, grad if rate >= 0 else -grad, abs(rate), self._key)
        finally:
            self._show(parameter)
        self._count_rewrites()

    def _change(self, parameter: Tensor) -> Tensor:
        return wide(self._matrix(parameter)) - self.layer.memory.shown(parameter.device).to(parameter.dtype)

    def _count_rewrites(self) -> None:
        always = 2**_REWRITES - 1
        if self._rewrites == always and self.layer.hardware.update.hidden:
            self.say_once(
                "rewritten",
                "has its weights written from outside between all its steps, as by a hand-written weight decay. That "
                "takes no pulses, and clears what its update has gathered for each weight that changes. Remove it.",
            )
        self._rewrites = self._rewrites << 1 & always


def _parameter_of(product: Product) -> Tensor | None:
    try:
        return product.parameter
    except KeyError:  # the layer has been pruned or reparametrised since it ran
        return None


def _after_step(layer: PulsedLayer, stepping: Stepping) -> None:
    stepping.after()
