"""The base class of effects that act on each element alone."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from analognn.kernels.guards import Guard
from analognn.kernels.runtime.chain_plan import Planned, run_effects
from analognn.kernels.runtime.members import Item, Member


class Elementwise(Planned):
    """An effect that is one formula, which is differentiated, joined with its neighbours and run as one loop.

    Define `formula(self, x, noise)` with ordinary torch operations. `noise.normal()` and `noise.uniform()` each give an
    independent draw for every element. Settings are read from `self` at every call, and may be numbers, tensors that
    broadcast against `x`, or parameters. Further parameters of the formula are operands: `effect(x, scale=s)`.

    The class attribute `on_complex` says what happens to a complex tensor. With "formula", the formula gets it. With
    "parts", it gets the real and the imaginary part as two signals. With "refuse", the call raises a `TypeError`.

    Example:
        >>> class Saturation(ann.nn.Elementwise):
        ...     def formula(self, x, noise):
        ...         return x / (1 + x.abs())
        >>> Saturation()(torch.tensor([1.0]))
        tensor([0.5000])
    """

    on_complex: ClassVar[str] = "formula"

    if TYPE_CHECKING:  # subclasses choose their own operands
        formula: Callable[..., Tensor]
    else:

        def formula(self, x, noise):
            """Give the effect's result for the input `x`. Take any randomness from `noise`, which is a `Noise`."""
            raise NotImplementedError(f"{type(self).__name__} must define formula(self, x, noise).")

    def operands(self, x: Tensor) -> dict[str, Any]:
        """Operands that depend on the whole input, such as its largest magnitude. Plain torch, before the kernel."""
        return {}

    def needs_input(self) -> bool:
        """Whether `operands` must be called. Such an effect starts a new kernel."""
        return type(self).operands is not Elementwise.operands

    def clipped(self, x: Tensor, **operands: Any) -> Tensor | None:
        """A mask of the elements that this effect clips, for analysis."""
        return None

    def forward(self, x: Tensor, **operands: Any) -> Tensor:
        return run_effects(x, self, None, operands)

    def _items(self, guards: list[Guard]) -> list[Item]:
        return [member_for(self, 0, False, guards)]


def member_for(effect: Elementwise, slot: int, detached: bool, guards: list[Guard]) -> Member:
    kind, needs_input = type(effect), _needs_input(effect, None)
    guards += [(getattr, effect, "__class__", kind), (getattr, kind, "formula", kind.formula)]
    if kind.needs_input is not Elementwise.needs_input:
        guards.append((_needs_input, effect, None, needs_input))
    return Member(effect, slot, operand_names(effect), True, needs_input, detached)


def _needs_input(effect: Elementwise, _: None) -> bool:
    return bool(effect.needs_input())


def operand_parameters(effect: Elementwise) -> list[inspect.Parameter]:
    return list(inspect.signature(effect.formula).parameters.values())[2:]


def operand_names(effect: Elementwise) -> frozenset[str] | None:
    parameters = operand_parameters(effect)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return frozenset(parameter.name for parameter in parameters)


@functools.lru_cache(maxsize=1024)
def mentions_noise(formula: Any) -> bool:
    """Whether a formula's code touches its third parameter, under any settings."""
    code = getattr(formula, "__code__", None)
    if code is None or code.co_argcount < 3:
        return True
    name = code.co_varnames[2]
    uses = [step.argval for step in dis.get_instructions(code) if step.opcode in dis.haslocal + dis.hasfree]
    return any(name in (used if isinstance(used, tuple) else (used,)) for used in uses)
