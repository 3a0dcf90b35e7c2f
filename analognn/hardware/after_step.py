"""The step event: work that follows an update of the weights, with no wrapper round the optimiser.

A chip's parts subscribe during a training forward. So nothing is hooked into torch until a chip trains, and training
the digital source of a converted network is left alone.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from analognn._torch_private import copy_all
from analognn.graph.introspect import change_whole, current_host


class _Subscription(NamedTuple):
    action: Callable[[Any, Any], None]
    argument: Any
    parameters: Callable[[], Iterable[Tensor]]
    need_gradient: bool  # whether an optimiser must update one of them, or need only hold one


class _JointWork(NamedTuple):
    copies: list[tuple[Tensor, Tensor]]
    changes: dict[Tensor, list[Callable[[Tensor], None]]]


_waiting: WeakKeyDictionary[nn.Module, _Subscription] = WeakKeyDictionary()
_resting: WeakKeyDictionary[Optimizer, WeakKeyDictionary[nn.Module, _Subscription]] = WeakKeyDictionary()
_shards: WeakSet[Optimizer] = WeakSet()
_optimizers: WeakSet[Optimizer] = WeakSet()  # that have made a step
_joint = ContextVar[_JointWork]("joint")
_suspended = ContextVar("suspended", default=False)
_searching = ContextVar("searching", default=False)


def subscribe(
    module: nn.Module,
    action: Callable[[Any, Any], None],
    argument: Any,
    updates: Callable[[], Iterable[Tensor]] | None = None,
) -> bool:
    """Call `action(module, argument)` once, at `hardware.step` or after an optimiser's step. False if none will come.

    That step must update a parameter that `updates` gives. They are looked up only then, as `functional_call` may have
    put others in their places for now. Without `updates`, the optimiser need only hold a parameter of the network that
    is running. A module has one subscription at a time, which does not keep it alive. Until then, each optimiser that
    begins a step calls the module's `before_optimiser_step(argument, optimizer)`, if it has one.
    """
    if _suspended.get():
        return False
    if updates is not tuple or module not in _waiting:
        _install()
        host = current_host.get()
        parameters = updates or (tuple if host is None else host.parameters)
        _waiting[module] = _Subscription(action, argument, parameters, updates is not None)
    return True


def subscribe_to(
    optimizer: Optimizer, module: nn.Module, action: Callable[[Any, Any], None], argument: Any, updates: Any
) -> None:
    """`subscribe` when this optimiser next begins a step. Until then, it costs the steps of others nothing."""
    if optimizer not in _resting:
        _resting[optimizer] = WeakKeyDictionary()
    _resting[optimizer][module] = _Subscription(action, argument, updates, True)


def is_held(parameter: Tensor) -> bool:
    """Whether an optimiser that has made a step has it."""
    return id(parameter) in _held()


def is_left_out(parameter: Tensor, others: Iterable[Tensor]) -> bool:
    """Whether optimisers have stepped some of the `others`, and none has `parameter`."""
    return id(parameter) not in (held := _held()) and not held.isdisjoint(map(id, others))


def _held() -> set[int]:
    return {id(p) for optimizer in _optimizers for group in optimizer.param_groups for p in group["params"]}


def fire(is_due: Callable[[nn.Module, _Subscription], bool]) -> None:
    token = _joint.set(joint := _JointWork([], defaultdict(list)))
    with torch.no_grad():
        try:
            for module, subscription in list(_waiting.items()):
                # An earlier action may have cancelled it.
                if is_due(module, subscription) and _waiting.pop(module, None) is not None:
                    subscription.action(module, subscription.argument)
        finally:
            _joint.reset(token)
        if joint.copies:
            copy_all(*zip(*joint.copies, strict=True))
        for parameter, changes in joint.changes.items():
            change_whole(parameter, changes)


def copy_with_the_others(target: Tensor, source: Tensor) -> None:
    """For an action. All such copies are made at the end of the event, in one launch."""
    _joint.get().copies.append((target, source))


def change_sharded(parameter: Tensor, change: Callable[[Tensor], None]) -> None:
    """For an action. Each parameter is gathered once, since the ranks may have run different experts in it."""
    _joint.get().changes[parameter].append(change)


@contextmanager
def suspended() -> Iterator[None]:
    """For a forward pass that only looks, and which no step will follow."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def is_suspended() -> bool:
    return _suspended.get()


def cancel(module: nn.Module) -> None:
    for subscriptions in _waiting, *_resting.values():
        subscriptions.pop(module, None)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


@cache
def look_after_closures() -> None:
    """From now on, `before_optimiser_step` is also called after a step's closure, which makes the gradients."""
    _install()
    register_optimizer_step_pre_hook(_wrap_closure)


def is_searching() -> bool:
    """Whether a step's closure is being run again, as L-BFGS does with weights that it only tries."""
    return _searching.get()


def _wrap_closure(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure, runs = args[1] if len(args) > 1 else kwargs.get("closure"), itertools.count()
    if not callable(closure):
        return None

    @wraps(closure)
    def looking(*given: Any, **named: Any) -> Any:
        token = _searching.set(next(runs) > 0)
        try:
            loss = closure(*given, **named)
            _look(optimizer)
        finally:
            _searching.reset(token)
        return loss

    return ((args[0], looking, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": looking})


def _before(optimizer: Optimizer, *_: Any) -> None:
    # ZeroRedundancyOptimizer steps a shard inside its own step. The ranks agree only once the outer one is over.
    if isinstance(shard := vars(optimizer).get("optim"), Optimizer):
        _shards.add(shard)
    if _resting:
        _waiting.update(_resting.pop(optimizer, ()))
    _look(optimizer)


def _look(optimizer: Optimizer) -> None:
    for module in list(_waiting):
        if (look := getattr(type(module), "before_optimiser_step", None)) is not None:
            look(module, _waiting[module].argument, optimizer)


def _after(optimizer: Optimizer, *_: Any) -> None:
    _optimizers.add(optimizer)
    if not _waiting or optimizer in _shards:
        return
    held = {id(p): p.grad is not None for group in optimizer.param_groups for p in group["params"]}
    networks: dict[object, bool] = {}

    def is_due(_: nn.Module, subscription: _Subscription) -> bool:
        parameters = subscription.parameters
        if subscription.need_gradient:
            try:
                return any(map(held.get, map(id, parameters())))
            except KeyError:  # the layer has been pruned or reparametrised since it ran
                return False
        if parameters not in networks:
            networks[parameters] = any(id(parameter) in held for parameter in parameters())
        return networks[parameters]

    fire(is_due)
