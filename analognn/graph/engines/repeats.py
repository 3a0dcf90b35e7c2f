"""A training loop makes the same call again and again. One generated check then stands for the search for its plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analognn._torch_private import (
    HOOK_ATTRIBUTES,
    any_autocast,
    children_by_name,
    has_global_hooks,
    has_hooks,
    is_plain_eager,
    lookalike_check,
    parameter_store,
)
from analognn.graph.engines.plan import Plan
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import Spec
from analognn.kernels.guards import Code

_STREAK = 4  # searches in a row that end at one plan, before a check is written for it


class Hit(NamedTuple):
    plan: Plan
    signature: Any
    spec: Spec


class Repeats:
    def __init__(self) -> None:
        self._last: Plan | None = None
        self._streak = 0
        self._known: tuple[Callable[[tuple[Any, ...]], bool], Hit] | None = None

    def recall(self, args: tuple[Any, ...]) -> Hit | None:
        """What a search would find for these positional arguments, if that is known."""
        if self._known is not None and self._known[0](args):
            self._streak = 0
            return self._known[1]
        return None

    def note(self, args: tuple[Any, ...], found: Hit, index: ModelIndex) -> None:
        self._last, self._streak = found.plan, self._streak + 1 if found.plan is self._last else 1
        if self._streak == _STREAK and (check := _same_call(args, found.plan, index)) is not None:
            self._known = check, found


def _same_call(args: tuple[Any, ...], plan: Plan, index: ModelIndex) -> Callable[[tuple[Any, ...]], bool] | None:
    """It covers all that `Index.is_current`, `Index.state` and the signature of a call look at."""
    modules = list(index.modules.values())
    stores = [store for module in modules if (store := parameter_store(module))]
    parameters = {id(tensor): tensor for store in stores for tensor in store.values() if tensor is not None}
    tensors = [*args, *parameters.values()]
    if plan.program.opacity.guards or any_autocast() or not is_plain_eager() or not args:
        return None
    if not all(type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and not t.is_nested for t in tensors):
        return None
    if not (alike := lookalike_check(*tensors))(*tensors):  # one is there twice, and a recording may rest on that
        return None

    code = Code()
    name = code.name
    tests = [f"len(args) == {len(args)}", f"{name(plan.program.edit_list.size)}() == {plan.size}"]
    for modes in (torch.is_grad_enabled, any_autocast, has_global_hooks):
        tests.append(f"{name(modes)}() is {modes()}")
    for module in modules:
        tests.append(f"{name(module)}.training is {name(module.training)}")
        hooks = " or ".join(f"{name(module)}.{attribute}" for attribute in HOOK_ATTRIBUTES)
        tests.append(f"({hooks})" if has_hooks(module) else f"not ({hooks})")
        children = children_by_name(module)
        tests.append(
            f"[*{name(children)}.values()] == {name([*children.values()])}" if children else f"not {name(children)}"
        )
    for store in stores:
        tests.append(f"len({name(store)}) == {len(store)}")
        tests += [f"{name(store)}[{key!r}] is {name(tensor)}" for key, tensor in store.items()]
    tests.append(f"{name(alike)}(*args, *{name(tuple(parameters.values()))})")
    return code.check("args", " and ".join(tests))
