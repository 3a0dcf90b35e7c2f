"""Neighbouring effects that run as one kernel whenever the tensors and the settings allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import is_plain_eager
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.context import backend_for, local
from analognn.kernels.guards import all_hold
from analognn.kernels.ir.loop import MAX_ELEMENTS, working_type
from analognn.kernels.runtime.members import Item, Member, Through, members_of
from analognn.kernels.runtime.unfused import ChainCall, ChainStep, Detour, Other, Single, named
from analognn.kernels.runtime.variant import Signature, Unusual, Variant, signature_of
from analognn.kernels.trace.tracer import TracedFormula, trace

_MAX_VARIANTS = 8


class FusedGroup:
    """Neighbouring effects of a chain that can be one kernel.

    Their formulas are traced under their present settings, which gives a `Variant`. The last few are kept. If a tensor
    or a formula does not suit a kernel, the same formulas run one by one as torch operations.
    """

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        self.members = list(members_of(items))
        self.singly = group(items, lambda member: True)
        self.variants: list[Variant] = []  # the last one used comes first
        self.device: torch.device | None = None  # of the last call
        self.setback = ""  # why that call could not use the kernel
        self.takes_half_types = False  # whether its kernel may load and store them itself

    def run(self, x: Any, call: ChainCall) -> Tensor:
        is_ready = self.takes_half_types and isinstance(x, Tensor) and x.layout is torch.strided
        x = x if is_ready else call.widen(x, self.members[0])
        self.setback = ""
        if not local.observers:
            for variant in self.variants:
                for shortcut in variant.shortcuts.get(x.numel(), ()):
                    if (y := shortcut(x, call)) is not None:
                        if variant is not self.variants[0]:
                            self._promote(variant)
                        return y
        backend = backend_for(device := x.device)
        if device != self.device:
            self.device, self.variants = device, []
        steps = self.singly
        if backend != "torch" and is_plain_eager():
            if local.observers:
                return self._observed(x, call)
            if (
                is_plain(x)
                and (dtype := working_type(x.dtype)) in (torch.float32, torch.float64)
                and 0 < x.numel() <= MAX_ELEMENTS
            ):
                operands = [named(member, call.operands_of(member, x)) for member in self.members]
                variant = self.variant(dtype, device, tuple(map(signature_of, operands)))
                if variant.obstacles:
                    steps = self.pieces(variant)
                elif isinstance(result := variant.launch(x, call, operands), str):
                    self.setback = result
                else:
                    return result
            else:
                self.setback = "the last input was empty, huge, or no plain floating-point tensor"
        for step in steps:
            x = step.run(x, call)
        return x

    def _observed(self, x: Tensor, call: ChainCall) -> Tensor:
        """Observers are shown a rehearsal with the same noise, so that they cannot move the result by a last bit."""
        observers, scope, state = local.observers, local.scope, torch.get_rng_state()
        try:
            y, rehearsal = x.detach(), call.rehearsal()
            with torch.no_grad():
                for step in self.singly:
                    y = step.run(y, rehearsal)
            local.observers, local.scope = (), scope
            torch.set_rng_state(state)
            return self.run(x, call)
        finally:
            local.observers, local.scope = observers, scope

    def variant(self, dtype: torch.dtype, device: torch.device, signature: Signature) -> Variant:
        found = next((variant for variant in self.variants if variant.suits(dtype, signature)), None)
        return self._promote(found or self.traced(dtype, device, signature))

    def _promote(self, variant: Variant) -> Variant:
        self.variants = [
            variant,
            *(other for other in self.variants if other is not variant),
        ][:_MAX_VARIANTS]
        return variant

    def traced(self, dtype: torch.dtype, device: torch.device, signature: Signature) -> Variant:
        last = next((variant for variant in self.variants if variant.dtype is dtype), None)
        traces = []
        for i, (member, operands) in enumerate(zip(self.members, signature, strict=True)):
            if last and last.signature[i] == operands and all_hold(last.traces[i].guards):
                traces.append(last.traces[i])
            elif unusual := [name for name, kind in operands if kind is Unusual]:
                traces.append(TracedFormula(None, obstacle=f"takes {unusual[0]}, which is no tensor or Python number"))
            else:
                traces.append(trace(member.module, dtype, device, dict(operands)))
        return Variant(self.items, dtype, signature, traces)

    def pieces(self, variant: Variant) -> list[ChainStep]:
        """The steps that remain when the effects that cannot be traced run alone."""
        if variant.pieces is None:
            variant.pieces = group(self.items, variant.obstacles.__contains__)
        return variant.pieces


def group(items: Sequence[Item], alone: Callable[[Member], bool]) -> list[ChainStep]:
    """Gather neighbouring effects into fused groups, but for those that must run `alone`."""
    steps: list[ChainStep] = []
    pending: list[Item] = []
    for item in items:
        members = list(members_of([item]))
        joins = bool(members) and all(m.is_effect and not alone(m) for m in members)
        joins = joins and not any(m.needs_input for m in members[1:])
        if pending and (not joins or members[0].needs_input):
            steps.append(FusedGroup(pending))
            pending = []
        if joins:
            pending.append(item)
        elif isinstance(item, Through):
            steps.append(Detour(group(item.items, alone)))
        else:
            steps.append(Single(item) if item.is_effect else Other(item))
    return [*steps, FusedGroup(pending)] if pending else steps
