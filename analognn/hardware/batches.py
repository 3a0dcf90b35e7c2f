"""Telling from a network's example call how a batch is to be passed to it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from analognn.graph import Network
from analognn.graph.introspect import planner_of


def call_with(net: nn.Module, batch: Any) -> Any:
    args, kwargs = _arguments(net, batch)
    return net(*args, **kwargs)


def named_arguments(net: nn.Module, batch: Any) -> dict[str, Any]:
    """What a batch holds, by the names that the model gives it. That includes the entries of a dict argument."""
    args, kwargs = _arguments(net, batch)
    try:
        names = list(inspect.signature(_unwrapped(net).forward).parameters)
    except ValueError:  # compiled code has no signature
        names = []
    entries = {str(key): value for one in args if isinstance(one, Mapping) for key, value in one.items()}
    return entries | dict(zip(names, args, strict=False)) | dict(kwargs)


def _arguments(net: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A dict holds keywords and a tuple or list holds arguments, unless the model takes it as one argument."""
    if _depth(batch) and _is_like(batch, _first_argument(net)):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), batch
    return batch if _is_sequence(batch) else (batch,), {}


def _unwrapped(net: nn.Module) -> nn.Module:
    while isinstance(net, nn.parallel.DistributedDataParallel | nn.DataParallel):
        net = net.module
    return net


def _first_argument(net: nn.Module) -> Any:
    """Of the example call. None for a module that only contains a network, since it may take anything."""
    net = _unwrapped(net)
    if not isinstance(net, Network) or (example := planner_of(net).example) is None:
        return None
    args, _ = example.arguments(net.source)
    return args[0] if args else None


def _is_like(batch: Any, argument: Any) -> bool:
    """Arguments that are wrapped, as a `DataLoader` wraps them, lie one level deeper."""
    if isinstance(batch, Mapping):
        same_kind = isinstance(argument, Mapping) and not batch.keys().isdisjoint(argument)
    else:
        same_kind = _is_sequence(argument)
    return same_kind and _depth(batch) == _depth(argument)


def _is_sequence(thing: Any) -> bool:
    return type(thing) in (tuple, list)  # a named tuple, such as a PackedSequence, is one argument


def _depth(thing: Any) -> int:
    if isinstance(thing, Mapping):
        thing = list(thing.values())
    return 1 + max(map(_depth, thing), default=0) if _is_sequence(thing) else 0
