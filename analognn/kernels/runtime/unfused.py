"""One pass through a chain, and those of its steps that are not fused."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from analognn.kernels.context import local
from analognn.kernels.ir.expr import NARROW
from analognn.kernels.rng.draws import Noise
from analognn.kernels.rng.keys import checked_key
from analognn.kernels.runtime.members import Member
from analognn.kernels.runtime.sparse import SPARSE, in_layout_of
from analognn.kernels.surrogate import straight_through


class ComplexRefused(TypeError):
    """An effect that has no meaning for complex numbers was given some."""


class ChainCall:
    """The state of one pass through a chain."""

    __slots__ = ("found", "narrow", "operands", "scopes", "sparse")

    def __init__(self, operands: dict[str, Any], keys: Sequence[int | None] | None) -> None:
        self.operands = operands
        self.scopes = None if keys is None else [local.scope if key is None else [checked_key(key), 0] for key in keys]
        self.found: dict[Member, dict[str, Any]] = {}
        self.narrow: torch.dtype | None = None  # the dtype to return to, while computing in float32
        self.sparse: Tensor | None = None  # a tensor with the layout to return to, while computing on dense values

    def rehearsal(self) -> ChainCall:
        """A call that will draw the same noise as this one. It puts a copy of the enclosing scope in force."""
        other = ChainCall(self.operands, None)
        (local.scope, other.scopes), other.found = copy.deepcopy((local.scope, self.scopes)), dict(self.found)
        return other

    def scope(self, member: Member) -> list[int] | None:
        return local.scope if self.scopes is None else self.scopes[member.slot]

    def within(self, member: Member, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, local.scope = local.scope, self.scope(member)
        try:
            return function(*args, **kwargs)
        finally:
            local.scope = outer

    def operands_of(self, member: Member, x: Any) -> dict[str, Any]:
        """All that the member's hook found, which is asked only once, and the given operands that it names."""
        given = named(member, self.operands)
        if not member.needs_input:
            return given
        if member not in self.found:
            found = self.within(member, member.module.operands, x.detach() if member.detached else x)
            if not isinstance(found, dict):
                raise TypeError(f"{type(member.module).__name__}.operands returned {found!r}. Return a dict by name.")
            self.found[member] = found | given
        return self.found[member]

    def widen(self, x: Any, member: Member) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{type(member.module).__name__} takes one tensor, but was given a {type(x).__name__}.")
        x = self.densify(x)
        if x.dtype in NARROW:
            self.narrow = x.dtype
            return x.float()
        return x

    def densify(self, x: Tensor) -> Tensor:
        if x.layout in SPARSE:
            self.sparse, x = x, x.to_dense()
        return x

    def restore(self, x: Any) -> Any:
        if self.narrow is not None:
            x, self.narrow = x.to(self.narrow), None
        if self.sparse is not None:
            x, self.sparse = in_layout_of(self.sparse, x), None
        return x


def named(member: Member, operands: dict[str, Any]) -> dict[str, Any]:
    if not operands or member.names is None:
        return operands
    return {name: value for name, value in operands.items() if name in member.names}


class ChainStep(Protocol):
    def run(self, x: Any, call: ChainCall) -> Any: ...


class Other:
    """Call a module as it is."""

    def __init__(self, member: Member) -> None:
        self.member = member

    def run(self, x: Any, call: ChainCall) -> Any:
        return call.within(self.member, self.member.module, call.restore(x), **named(self.member, call.operands))


class Single:
    """Run one formula as the torch operations that it is written in."""

    def __init__(self, member: Member) -> None:
        self.member = member

    def run(self, x: Any, call: ChainCall) -> Tensor:
        effect, x = self.member.module, call.widen(x, self.member)
        if not x.is_complex() or effect.on_complex == "formula":
            return self._apply(x, call)
        if effect.on_complex != "parts":
            raise ComplexRefused(
                f"{type(effect).__name__} is defined for real signals, but was given {x.dtype}. "
                "Put it where the signal is real, or write an Elementwise whose formula takes complex numbers."
            )
        real = self._apply(x.real, call)
        call.found.pop(self.member, None)  # each part has operands of its own
        return torch.complex(real, self._apply(x.imag, call))

    def _apply(self, x: Tensor, call: ChainCall) -> Tensor:
        effect = self.member.module
        operands = call.operands_of(self.member, x)
        given = {
            name: value.to(x.dtype) if _is_real(value) and x.is_floating_point() else value
            for name, value in named(self.member, operands).items()
        }
        # Both copies let a formula, and whatever follows it, write in place, as they may with a fused kernel.
        y = call.within(self.member, effect.formula, x.clone(), Noise(x), **given)
        if not isinstance(y, Tensor):
            raise TypeError(f"{type(effect).__name__}.formula returned {y!r}. Return a tensor.")
        if y.ndim < x.ndim or y.numel() < x.numel():
            y = _expanded(y, x, effect)
        y = y.to(x.dtype, copy=True) if x.is_floating_point() and not y.is_complex() else y.clone()
        if observers := local.observers:
            local.observers = ()
            try:
                for callback in observers:
                    callback(effect, x, y, operands)
            finally:
                local.observers = observers
        return y


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _expanded(y: Tensor, x: Tensor, effect: object) -> Tensor:
    try:
        return y.expand(x.shape)
    except RuntimeError:
        raise ValueError(
            f"{type(effect).__name__}.formula turned shape {tuple(x.shape)} into {tuple(y.shape)}. "
            "A formula keeps the shape; write a plain nn.Module for anything else."
        ) from None


class Detour:
    """A StraightThrough that is not one kernel."""

    def __init__(self, steps: list[ChainStep]) -> None:
        self.steps = steps

    def run(self, x: Any, call: ChainCall) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"StraightThrough takes one tensor, but was given a {type(x).__name__}.")
        x = call.densify(x)
        sparse, call.sparse = call.sparse, None  # it stays dense until it has its gradient
        y = x.detach()
        with torch.no_grad():
            if self.steps and isinstance(self.steps[0], Other):
                y = y.clone()  # it might work in place
            for step in self.steps:
                y = step.run(y, call)
        if not isinstance(y, Tensor) or y.shape != x.shape:
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ValueError(
                f"The modules in a StraightThrough turned shape {tuple(x.shape)} into {got}, so the gradient cannot "
                "pass unchanged. Move the module that does so out of it."
            )
        call.sparse = sparse
        return straight_through(y, x) if x.is_floating_point() or x.is_complex() else y
