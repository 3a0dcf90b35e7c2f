"""Evaluate an expression graph with torch, for a backward pass that must itself be differentiable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analognn.kernels.ir.expr import Expr, ordered
from analognn.kernels.ir.loop import Loop, largest_magnitude
from analognn.kernels.rng.draws import draw
from analognn.kernels.surrogate import straight_through

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "peak": largest_magnitude,
    "through": straight_through,
}


def evaluate(loop: Loop, inputs: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> list[Tensor]:
    """The loop's outputs, not yet summed or expanded."""
    lead = inputs[0]
    values: dict[Expr, Tensor] = {node: t.to(node.dtype) for node, t in zip(loop.inputs, inputs, strict=True)}
    constants: dict[Expr, float] = {}
    for node in ordered(loop.outputs):
        args: list[Any] = [values[arg] for arg in node.args]
        if node.op in ("const", "number"):
            constants[node] = node.value if node.op == "const" else numbers[node.value]
            wide = torch.full((), constants[node], dtype=torch.float64, device="cpu")
            values[node] = torch.full((), wide.to(node.dtype).item(), dtype=node.dtype, device=lead.device)
        elif node.op == "noise":
            values[node] = draw(node.value[0], lead.shape, keys[node.value[1]], node.dtype, lead.device)
        elif node.op in ("cast", "bitcast"):
            values[node] = args[0].to(node.dtype) if node.op == "cast" else args[0].view(node.dtype)
        elif args:
            if node.op.startswith("clamp") and all(bound in constants for bound in node.args[1:]):
                args[1:] = [constants[bound] for bound in node.args[1:]]  # torch treats ties with tensors differently
            values[node] = (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*args)
    return [values[node] for node in loop.outputs]
