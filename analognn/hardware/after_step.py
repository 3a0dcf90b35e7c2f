"""The step event: work that follows an update of the weights, with no wrapper round the optimiser.

A chip's parts subscribe during a training forward. So nothing is hooked into torch until a chip trains, and training
the digital source of a converted network is left alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from analognn.graph.introspect import current_host


class _Subscription(NamedTuple):
    action: Callable[[Any, Any], None]
    argument: Any
    parameters: tuple[Tensor, ...] | Callable[[], Iterable[Tensor]]  # a layer's, or the way to the whole network's


_waiting: WeakKeyDictionary[nn.Module, _Subscription] = WeakKeyDictionary()
_shards: WeakSet[Optimizer] = WeakSet()
_suspended = ContextVar("suspended", default=False)


def subscribe(
    module: nn.Module, action: Callable[[Any, Any], None], argument: Any, parameters: tuple[Tensor, ...] | None = None
) -> None:
    """Call `action(module, argument)` once, at `hardware.step` or after an optimiser's step.

    That step must update one of `parameters`. With None, the optimiser need only hold a parameter of the network that
    is running. A module has one subscription at a time, which does not keep it alive.
    """
    if not _suspended.get() and (parameters != () or module not in _waiting):
        _install()
        if parameters is None and (host := current_host.get()) is not None:
            _waiting[module] = _Subscription(action, argument, host.parameters)
        else:
            _waiting[module] = _Subscription(action, argument, parameters or ())


def fire(is_due: Callable[[nn.Module, _Subscription], bool]) -> None:
    with torch.no_grad():
        for module, subscription in list(_waiting.items()):
            # An earlier action may have cancelled it.
            if is_due(module, subscription) and _waiting.pop(module, None) is not None:
                subscription.action(module, subscription.argument)


@contextmanager
def suspended() -> Iterator[None]:
    """For a forward pass that only looks, and which no step will follow."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def cancel(module: nn.Module) -> None:
    _waiting.pop(module, None)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _before(optimizer: Optimizer, *_: Any) -> None:
    # ZeroRedundancyOptimizer steps a shard inside its own step. The ranks agree only once the outer one is over.
    if isinstance(shard := vars(optimizer).get("optim"), Optimizer):
        _shards.add(shard)


def _after(optimizer: Optimizer, *_: Any) -> None:
    if not _waiting or optimizer in _shards:
        return
    held = {id(p): p.grad is not None for group in optimizer.param_groups for p in group["params"]}
    networks: dict[object, bool] = {}

    def is_due(_: nn.Module, subscription: _Subscription) -> bool:
        if not callable(parameters := subscription.parameters):
            return any(map(held.get, map(id, parameters)))
        if parameters not in networks:
            networks[parameters] = any(id(parameter) in held for parameter in parameters())
        return networks[parameters]

    fire(is_due)
