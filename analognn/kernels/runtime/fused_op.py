"""An expression graph as a differentiable operation: a forward loop, a backward loop and what passes between them."""

from __future__ import annotations

import functools
from typing import NamedTuple

from analognn.kernels.backends.kernel import Kernel, kernel_for
from analognn.kernels.ir.autodiff import gradients
from analognn.kernels.ir.expr import BOOL, INT, Expr, leaf, ordered, substitute, value_edges
from analognn.kernels.ir.loop import Loop

_MASK = leaf("mask", INT)
_MASK_BITS = 8


class Kind(NamedTuple):
    """What a fused operation depends on in one of its tensors."""

    wants_gradient: bool
    is_scalar: bool  # an operand with no dimensions
    is_full: bool  # it has the input's shape


class FusedOp:
    """The forward and the backward loop of one expression. Groups with equal formulas share it.

    It differentiates the expression for the tensors that want a gradient. Where the derivative only depends on a few
    conditions, such as whether a value was clipped, the forward loop saves those as one byte for each element.
    """

    def __init__(self, output: Expr, kinds: tuple[Kind, ...], numbers: int, keys: int, backend: str) -> None:
        dtype = output.dtype
        slots = [leaf("tensor", dtype, i) for i in range(len(kinds))]
        scalars = frozenset(slot for slot, kind in zip(slots, kinds, strict=True) if kind.is_scalar)
        seed = leaf("grad", dtype)
        grads = gradients(output, seed, [slot for slot, kind in zip(slots, kinds, strict=True) if kind.wants_gradient])
        self.backend = backend
        self.differentiable = bool(grads)
        # The slots whose gradient is the output's, as it is.
        self.passed = [slot.value for slot, grad in grads.items() if grad is seed and kinds[slot.value].is_full]
        self.identity = self.passed == [0] and len(grads) == 1
        grads = {slot: grad for slot, grad in grads.items() if slot.value not in self.passed}
        self.targets = [slot.value for slot in grads]

        conditions = _conditions_to_keep(list(grads.values()), slots[0], scalars)
        bits = {condition: (_MASK & 1 << i).ne(0) for i, condition in enumerate(conditions)}
        results = substitute(grads.values(), bits)
        needed = set(ordered(results))
        self.masked = bool(conditions)
        self.saved = [slot.value for slot in slots if slot in needed]
        # The first tensor sets a loop's order in memory, and should be one that lies as the input does.
        self.grad_position = int(self.masked) + int(slots[0] in needed)
        inputs = ([_MASK] if self.masked else []) + [slots[i] for i in self.saved]
        inputs.insert(self.grad_position, seed)
        self.redraws = any(node.op == "noise" for node in needed)
        self.backward = Loop(dtype, tuple(inputs), tuple(results), scalars, numbers, keys * self.redraws)

        packed = [condition.to(INT) << i for i, condition in enumerate(conditions)]
        outputs = (output, functools.reduce(Expr.__or__, packed)) if packed else (output,)
        self.forward = Loop(dtype, tuple(slots), outputs, scalars, numbers, keys)
        self.forward_kernel = kernel_for(self.forward, backend)

    @functools.cached_property
    def backward_kernel(self) -> Kernel:
        return kernel_for(self.backward, self.backend)


def _conditions_to_keep(grads: list[Expr], x: Expr, scalars: frozenset[Expr]) -> list[Expr]:
    """The conditions that are worth a bit of mask each, since the backward pass then needs less."""
    varying: set[Expr] = set()
    for node in ordered(grads):
        if (node.op in ("tensor", "noise") and node not in scalars) or not varying.isdisjoint(value_edges(node)):
            varying.add(node)
    rest = ordered(grads, lambda node: () if node.dtype == BOOL else node.args)
    conditions = [node for node in rest if node.dtype == BOOL and node in varying]
    spared = set(ordered(conditions)).difference(rest)
    if len(conditions) > _MASK_BITS or not any(node is x or node.op == "noise" for node in spared):
        return []
    return conditions


fused_op_for = functools.lru_cache(maxsize=4096)(FusedOp)
