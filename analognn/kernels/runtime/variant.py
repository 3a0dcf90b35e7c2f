"""A fused group under one choice of settings, and the generated code that launches it again while nothing changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import lookalike_check
from analognn.kernels import context
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.context import backend_for, local
from analognn.kernels.guards import Code, Source, all_hold
from analognn.kernels.ir.loop import fits, working_type
from analognn.kernels.rng.keys import derive, take_key
from analognn.kernels.runtime.fused_call import FusedCall
from analognn.kernels.runtime.fused_op import Kind, fused_op_for
from analognn.kernels.runtime.members import Item, Member, join, members_of
from analognn.kernels.runtime.unfused import ChainCall, ChainStep
from analognn.kernels.trace.tracer import TensorOperand, TracedFormula

Signature = tuple[tuple[tuple[str, Any], ...], ...]  # each member's operands, with tensors reduced to their kind
Shortcut = Callable[[Tensor, ChainCall], Tensor | None]
_MAX_SIZES, _MAX_LAYOUTS = 64, 6


class Unusual:
    """Stands for an operand that is no tensor, number, string or None."""


def signature_of(operands: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, _kind(value)) for name, value in operands.items())


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorOperand(value.dtype is torch.bool)
    return value if value is None or isinstance(value, int | float | str) else Unusual


def _tensor_slots(
    members: list[Member], traces: list[TracedFormula]
) -> tuple[list[tuple[int, Source | str]], tuple[int, ...]]:
    """The member and source of each tensor after x, and each use's slot. Formulas that name one operand share it."""
    tensors: dict[object, tuple[int, Source | str]] = {}
    uses: list[object] = []
    for i, (member, trace) in enumerate(zip(members, traces, strict=True)):
        for source in trace.tensors:
            uses.append(source if isinstance(source, str) and not member.needs_input else len(uses))
            tensors.setdefault(uses[-1], (i, source))
    return list(tensors.values()), tuple(1 + list(tensors).index(use) for use in uses)


class Variant:
    """The joined expression of a group's formulas, under one choice of settings, dtype and operands.

    From the second call with tensors of one layout, it writes a *shortcut*: a generated function that checks
    everything which the launch depends on, and then launches.
    """

    def __init__(
        self, items: list[Item], dtype: torch.dtype, signature: Signature, traces: list[TracedFormula]
    ) -> None:
        self.dtype, self.signature, self.traces = dtype, signature, traces
        self.members = members = list(members_of(items))
        self.guards = [guard for trace in traces for guard in trace.guards]
        self.obstacles = {m: trace.obstacle for m, trace in zip(members, traces, strict=True) if trace.obstacle}
        self.pieces: list[ChainStep] | None = None  # how the group runs if there are obstacles
        self.shortcuts: dict[int, list[Shortcut]] = {}  # by the input's number of elements
        if not self.obstacles:
            self.tensors, slots = _tensor_slots(members, traces)
            self.output = join(items, traces, slots, dtype)
            self.numbers = [number for trace in traces for number in trace.numbers]
            self.keys = sum(trace.draws for trace in traces)

    def suits(self, dtype: torch.dtype, signature: Signature) -> bool:
        return self.dtype is dtype and self.signature == signature and all_hold(self.guards)

    def bind(self, given: Sequence[Tensor]) -> FusedCall | str:
        """The kernels for x and the other tensors, or the reason why they cannot take these."""
        x = given[0]
        for tensor in given[1:]:
            if not is_plain(tensor) or tensor.device != x.device or tensor.is_complex():
                return "an operand was on another device, or no plain real tensor"
            if not fits(tensor.shape, x.shape):
                return f"an operand of shape {tuple(tensor.shape)} does not fit within {tuple(x.shape)}"
        recording = torch.is_grad_enabled()
        kinds = [
            Kind(recording and t.requires_grad, i > 0 and not t.ndim, t.shape == x.shape) for i, t in enumerate(given)
        ]
        op = fused_op_for(self.output, tuple(kinds), len(self.numbers), self.keys, backend_for(x.device))
        return op.forward_kernel.obstacle or FusedCall(op, self.numbers, given)

    def launch(self, x: Tensor, call: ChainCall, operands: Sequence[dict[str, Any]]) -> Tensor | str:
        """The result, or the reason why the kernel cannot take these tensors."""
        given = [x]
        given += [operands[i][s] if isinstance(s, str) else s[0](s[1], s[2]) for i, s in self.tensors]
        if isinstance(fused_call := self.bind(given), str):
            return fused_call
        keys = []
        for member, trace in zip(self.members, self.traces, strict=True):
            if trace.draws:
                key = take_key(call.scope(member))
                keys += [derive(key, draw) for draw in range(trace.draws)]
        y = fused_call.run(keys, *(t if self._loads(t) else t.to(self.dtype) for t in given))
        if fused_call.has_launched:
            self._remember(call, given, fused_call)
        return y

    def _loads(self, tensor: Tensor) -> bool:
        return working_type(tensor.dtype) is self.dtype

    def _remember(self, call: ChainCall, given: list[Tensor], fused_call: FusedCall) -> None:
        """A shortcut is written at the second call of a size, since many a setting and shape never comes back."""
        size = given[0].numel()
        if size not in self.shortcuts:
            if len(self.shortcuts) >= _MAX_SIZES:
                self.shortcuts.clear()
            self.shortcuts[size] = []
        elif (alike := lookalike_check(*given))(*given):
            shortcut = self._shortcut(call, given, alike, fused_call)
            self.shortcuts[size] = [shortcut, *self.shortcuts[size]][:_MAX_LAYOUTS]

    def _shortcut(
        self, call: ChainCall, given: list[Tensor], alike: Callable[..., bool], fused_call: FusedCall
    ) -> Shortcut:
        """`launch` for calls like this one. It returns None for any other."""
        code = Code()
        lines = ["operands = call.operands"]
        stores, named = ["operands"] * len(self.members), {"operands": call.operands}
        if (first := self.members[0]).needs_input:
            stores[0], named["found"] = "found", call.found[first]
            lines.append(f"found = call.operands_of({code.name(first)}, t0)")
        lines.append("try:")
        for slot, (i, source) in enumerate(self.tensors, 1):
            lines.append(
                f"    t{slot} = {f'{stores[i]}[{source!r}]' if isinstance(source, str) else code.read(*source)}"
            )
        slots = [f"t{slot}" for slot in range(len(given))]
        tests = [f"{code.name(alike)}({', '.join(slots)})"]
        tests.append(f"{code.name(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
        tests.append(f"{code.name(context)}.chosen == {context.chosen!r}")
        for store, values in named.items():
            tests += [f"len({store}) == {len(values)}", *(f"{name!r} in {store}" for name in values)]
        for store, operands in zip(stores, self.signature, strict=True):
            for name, kind in operands:
                value = f"{store}[{name!r}]"
                if not isinstance(kind, TensorOperand):
                    tests += [f"type({value}) is {code.name(type(kind))}", f"{value} == {code.name(kind)}"]
        lines.append(f"    if not ({' and '.join(dict.fromkeys(tests))} and {code.holds(self.guards)}): return None")
        lines.append("except DELETED: return None")

        cast = (t for t, like in zip(slots, given, strict=True) if not self._loads(like))
        lines += [f"{t} = {t}.to({code.name(self.dtype)})" for t in cast]
        keys = []
        for i, (member, trace) in enumerate(zip(self.members, self.traces, strict=True)):
            if trace.draws:
                scope = f"{code.name(local)}.scope if call.scopes is None else call.scopes[{member.slot}]"
                lines.append(f"key{i} = {code.name(take_key)}({scope})")
                keys += [f"{code.name(derive)}(key{i}, {draw})" for draw in range(trace.draws)]
        lines.append(f"return {code.name(fused_call.run)}([{', '.join(keys)}], {', '.join(slots)})")
        return code.function("t0, call", lines)
