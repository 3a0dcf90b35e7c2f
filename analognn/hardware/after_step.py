"""Work that follows an optimiser's step, with no wrapper round the optimiser.

It is asked for during a training forward, so nothing is hooked into torch until a crossbar trains, and training the
digital source of a converted network is left alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

Action = Callable[[Any, Any], None]

_waiting: WeakKeyDictionary[nn.Module, tuple[tuple[Tensor, ...], Action, Any]] = WeakKeyDictionary()
_shards: WeakSet[Optimizer] = WeakSet()
_suspended = ContextVar("suspended", default=False)


def after_step(module: nn.Module, parameters: tuple[Tensor, ...], action: Action, argument: Any) -> None:
    """Call `action(module, argument)` once, after the next step that updates one of `parameters`.

    With no parameters, any step counts. A module has one request at a time, which does not keep it alive.
    """
    if not _suspended.get():
        _install()
        _waiting[module] = parameters, action, argument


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
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    with torch.no_grad():
        for module, (parameters, action, argument) in list(_waiting.items()):
            due = not parameters or not stepped.isdisjoint(map(id, parameters))
            if due and module in _waiting:  # an earlier action may have cancelled it
                del _waiting[module]
                action(module, argument)
