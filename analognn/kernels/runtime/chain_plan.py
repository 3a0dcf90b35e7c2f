"""What an effect and a chain share: a plan that is kept between calls, and the way into it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from analognn._torch_private import outside_compiler
from analognn.kernels.guards import Guard, compiled
from analognn.kernels.runtime.fused_group import FusedGroup, group
from analognn.kernels.runtime.members import Item, names_taken
from analognn.kernels.runtime.unfused import ChainCall


class ChainPlan:
    """How a chain runs: its members, gathered into fused groups and single steps.

    It is kept for as long as its `guards` hold, which notice a new child, a hook or another formula.
    """

    def __init__(self, items: list[Item], guards: list[Guard]) -> None:
        self.items, self.guards = items, guards
        self.holds = compiled(guards)
        self.steps = group(items, lambda member: False)
        if len(self.steps) == 1 and isinstance(only := self.steps[0], FusedGroup):
            only.takes_half_types = not only.members[
                0
            ].needs_input  # between kernels, and for `operands`, it is float32
        self.names = names_taken(items)


class Planned(nn.Module):
    # A slot, so that the plan is no part of the module's state: pickles and copies leave it behind.
    __slots__ = ("_plan",)
    _plan: ChainPlan

    def _items(self, guards: list[Guard]) -> list[Item]:
        """What the module runs. Add a guard for everything that the answer depends on."""
        raise NotImplementedError


def plan_of(module: Planned) -> ChainPlan:
    plan = getattr(module, "_plan", None)
    if plan is None or not plan.holds():
        guards: list[Guard] = []
        plan = ChainPlan(module._items(guards), guards)
        object.__setattr__(module, "_plan", plan)
    return plan


def run_effects(x: Any, module: Planned, keys: Sequence[int | None] | None, operands: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _run_uncompiled(x, module, keys, operands)
    if has_torch_function_unary(x) and isinstance(x, Tensor):
        # A mode or a subclass sees one call that it can replay, instead of a kernel's raw memory accesses.
        return handle_torch_function(run_effects, (x,), x, module, keys, operands)
    plan = plan_of(module)
    if operands and plan.names is not None and not plan.names.issuperset(operands):
        raise TypeError(
            f"No formula in this {type(module).__name__} takes the operand {min(operands.keys() - plan.names)!r}. "
            f"They take {sorted(plan.names) or 'none'}. Name it among a formula's parameters, or leave it out."
        )
    call = ChainCall(operands, keys)
    for step in plan.steps:
        x = step.run(x, call)
    return x if call.narrow is None and call.sparse is None else call.restore(x)


_run_uncompiled = outside_compiler(run_effects)
