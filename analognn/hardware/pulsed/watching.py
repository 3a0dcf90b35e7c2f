"""The hook on a parameter that shows devices. Several layers may lie in one, as attention's three projections do."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from analognn._torch_private import backward_pass_id
from analognn.graph import GraphError

if TYPE_CHECKING:
    from analognn.hardware.pulsed.stepping import Stepping

_watchers = WeakIdKeyDictionary()


class _Watcher:
    def __init__(self) -> None:
        self.layers: list[weakref.ref[Stepping]] = []
        self._grad: Any = lambda: None

    def living(self) -> list[Stepping]:
        return [layer for one in self.layers if (layer := one()) is not None]

    def __call__(self, parameter: Tensor) -> None:
        if (grad := parameter.grad) is None:  # an earlier hook has made the step, and cleared it
            return
        is_new, self._grad = grad is not self._grad(), weakref.ref(grad)
        for layer in self.living():
            if layer.woken_in >= backward_pass_id():
                layer.gradient_arrived(grad, is_new)
            elif is_new or not layer.awaits_step:  # the digital model is being trained
                layer.leave_alone()


def watch(parameter: Tensor, layer: Stepping) -> None:
    """The layer is the parameter's from now on, in place of those of any other network."""
    if (watcher := _watchers.get(parameter)) is None:
        watcher = _watchers[parameter] = _Watcher()
        parameter.register_post_accumulate_grad_hook(watcher)
    if watcher.layers == (layers := [weakref.ref(layer)]):
        return
    names, weights = [layer.name], layer.product.rows * layer.product.outputs
    for other in (one for one in watcher.living() if one is not layer):
        if other.woken_in != layer.woken_in and other.said is not layer.said:
            other.leave_alone()
        else:
            layers.append(weakref.ref(other))
            names, weights = [*names, other.name], weights + other.product.rows * other.product.outputs
    watcher.layers = layers
    if weights > parameter.numel():
        raise GraphError(
            f'"{names[1]}" and "{names[0]}" share one weight, but are two arrays of devices, which pulses would not '
            "keep equal. Give each its own weight, or leave them digital with skip=."
        )
