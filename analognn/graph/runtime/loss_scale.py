"""The factor by which a `GradScaler` has multiplied the gradients of the backward pass that is running.

A converter of gradients, or a constant that is added to one, means the true gradient. Torch tells a backward pass
nothing of the scaler. So once there is a network, `GradScaler.scale` is wrapped to mark the loss with it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import after_this_backward_pass, backward_pass_id, scale_of


class _ScaledPass:
    """It lives as long as the backward pass that holds it."""

    def __init__(self, scale: Tensor) -> None:
        self.scale, self.number = scale, backward_pass_id()
        _passes[self.number] = self
        after_this_backward_pass(self)

    def __call__(self) -> None:
        _passes.pop(self.number, None)


_wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
_passes: weakref.WeakValueDictionary[int, _ScaledPass] = weakref.WeakValueDictionary()


def watch_loss_scales() -> None:
    """A forward pass would be too late: `scaler.scale(net(x))` looks the method up first."""
    kinds: list[Any] = [torch.amp.GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if "scale" in vars(kind) and kind.scale not in _wrapped:
            kind.scale = _marking(kind.scale)
            _wrapped.add(kind.scale)


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def marking(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        if scaler.is_enabled():
            for loss in [scaled] if isinstance(scaled, Tensor) else scaled if isinstance(scaled, list | tuple) else ():
                if isinstance(loss, Tensor) and loss.requires_grad and (factor := scale_of(scaler)) is not None:
                    loss.register_hook(functools.partial(_begin, factor))
        return scaled

    return marking


def _begin(scale: Tensor, _: Tensor) -> None:
    _ScaledPass(scale)


def loss_scale(device: torch.device) -> Tensor | None:
    """None if the loss was not scaled. A pass inside another, as for a checkpoint, has the scale of the outer one."""
    if not _passes:
        return None
    own = backward_pass_id()
    found = max((one for one in list(_passes.values()) if one.number <= own), key=lambda one: one.number, default=None)
    return None if found is None else found.scale.to(device, non_blocking=True)


def on_true_gradient(function: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    """`function(grad)`, as it would be without a loss scale."""
    if (scale := loss_scale(grad.device)) is None:
        return function(grad)
    result = function(grad.to(torch.promote_types(grad.dtype, torch.float32)) / scale)
    return rescaled(result, scale, [grad]).to(grad.dtype)


def rescaled(result: Tensor, scale: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """With NaN if a gradient that it came from had overflowed. A converter would hide that from the scaler."""
    for grad in sources:
        scale = scale + 0 * grad.abs().amax() if grad.numel() and not grad.is_sparse else scale
    return result * scale
