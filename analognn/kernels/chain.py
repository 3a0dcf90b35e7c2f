"""Sequences of modules in which neighbouring effects run as one kernel."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from analognn._torch_private import CHILDREN_ATTRIBUTE, HOOK_ATTRIBUTES, children_by_name, has_global_hooks, has_hooks
from analognn.kernels.describe import describe
from analognn.kernels.elementwise import Elementwise, member_for, mentions_noise
from analognn.kernels.guards import Guard, has_length, is_empty
from analognn.kernels.runtime.chain_plan import Planned, plan_of, run_effects
from analognn.kernels.runtime.members import Item, Member, Through, names_taken


class Chain(Planned, nn.Sequential):
    """Like `nn.Sequential`, but neighbouring `Elementwise` effects run as one kernel.

    `chain(x, scale=s)` hands each operand to the formulas that name it, and `describe()` says what is fused.

    Args:
        *args: The modules, in the order in which they run.

    Example:
        >>> ann.nn.Chain(ann.nn.Clamp(), ann.precision.ReducePrecision(2))(torch.tensor([0.4, 7.0]))
        tensor([0.5000, 1.0000])
    """

    def forward(self, x: Any, **operands: Any) -> Any:  # type: ignore[override]
        return run_effects(x, self, None, operands)

    def run(self, x: Any, keys: Sequence[int | None] | None, **operands: Any) -> Any:
        """Run each module within `noise_scope` of its key. One whose key is None stays in the enclosing scope."""
        if keys is not None and len(keys) != len(self):
            raise ValueError(f"This chain has {len(self)} modules, but was given {len(keys)} keys. Give one for each.")
        return run_effects(x, self, keys, operands)

    def describe(self) -> str:
        """One line: what is fused, on which back end, and why anything is not. It reflects the last call."""
        return describe(plan_of(self).steps)

    def _items(self, guards: list[Guard]) -> list[Item]:
        guards.append((_globally_hooked, None, None, has_global_hooks()))
        return _contents(self, None, False, guards)


class StraightThrough(Chain):
    """A chain whose backward pass is the identity.

    Args:
        *args: The modules of the forward pass, which must keep the shape.

    Example:
        >>> x = torch.tensor([7.0], requires_grad=True)
        >>> torch.autograd.grad(ann.nn.StraightThrough(ann.nn.Clamp())(x), x)
        (tensor([1.]),)
    """


def _is_open(module: nn.Module) -> bool:
    """Whether the module can be run by its contents, with nothing lost by not calling it."""
    forward = type(module).forward
    return (
        (forward is Elementwise.forward or forward is Chain.forward)
        and not has_hooks(module)
        and "forward" not in module.__dict__
    )


def _globally_hooked(_owner: None, _key: None) -> bool:
    return has_global_hooks()


def _contents(chain: Chain, slot: int | None, detached: bool, guards: list[Guard]) -> list[Item]:
    items: list[Item] = []
    detached = detached or isinstance(chain, StraightThrough)
    children = children_by_name(chain)
    guards += [(getattr, chain, CHILDREN_ATTRIBUTE, children), (has_length, children, len(children), True)]
    for position, (name, module) in enumerate(children.items()):
        place = position if slot is None else slot
        guards.append((operator.getitem, children, name, module))
        if isinstance(module, Planned):
            state = vars(module)
            guards += [(is_empty, state, hooks, is_empty(state, hooks)) for hooks in HOOK_ATTRIBUTES]
            guards.append((operator.contains, state, "forward", "forward" in state))
        is_open = _is_open(module) and not has_global_hooks()
        if isinstance(module, Chain):
            inner = _contents(module, place, detached, guards)
        else:
            inner = [member_for(module, place, detached, guards)] if isinstance(module, Elementwise) else []
        items += inner if is_open else [Member(module, place, names_taken(inner), is_effect=False)]
    return [Through(items)] if isinstance(chain, StraightThrough) else items


def fusible(module: nn.Module) -> bool:
    """Tell whether a `Chain` would run a module by its formulas.

    Args:
        module: Any module.

    Returns:
        True for an effect, or a chain of effects, that has no hooks.

    Example:
        >>> ann.kernels.fusible(ann.nn.Clamp()), ann.kernels.fusible(nn.ReLU())
        (True, False)
    """
    return _is_open(module) and (not isinstance(module, Chain) or all(map(fusible, module)))


def draws_noise(module: nn.Module) -> bool:
    """Tell whether anything in a module may draw keyed noise, under any settings.

    A module says so with an attribute `draws_noise`. An effect without one does if its formula mentions its `noise`.

    Args:
        module: Any module. Its descendants count too.

    Returns:
        True if it may.

    Example:
        >>> ann.kernels.draws_noise(ann.nn.GaussianNoise(0.1))
        True
    """
    for part in module.modules():
        declared = getattr(part, "draws_noise", None)
        if declared or (declared is None and isinstance(part, Elementwise) and mentions_noise(type(part).formula)):
            return True
    return False
