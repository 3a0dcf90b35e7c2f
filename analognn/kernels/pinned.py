"""A chain as bare launches, for a caller that is itself one autograd node and checks the guards itself."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from analognn.kernels.chain import Chain
from analognn.kernels.context import local
from analognn.kernels.guards import Guard
from analognn.kernels.rng.keys import derive, take_key
from analognn.kernels.runtime.chain_plan import plan_of
from analognn.kernels.runtime.fused_call import FusedCall
from analognn.kernels.runtime.fused_group import FusedGroup
from analognn.kernels.runtime.unfused import named
from analognn.kernels.runtime.variant import signature_of


class Unpinnable(Exception):
    """The chain has to be called."""


class Pinned:
    """What `chain(x, **operands)` does to tensors like these, for as long as the `guards` hold.

    It takes chains that are one kernel, without tensors among their settings, and whose derivative follows from a mask.
    That derivative is constant between its jumps, so `backward` is all that a second derivative needs.
    """

    def __init__(self, chain: nn.Module, x: Tensor, **operands: Tensor) -> None:
        plan = plan_of(Chain(chain))  # from outside, so that the chain's own hooks count
        fused_group = plan.steps[0] if len(plan.steps) == 1 else None
        if not isinstance(fused_group, FusedGroup) or fused_group.members[0].needs_input:
            raise Unpinnable
        given = [named(member, operands) for member in fused_group.members]
        variant = fused_group.traced(x.dtype, x.device, tuple(map(signature_of, given)))
        if variant.obstacles or [source for _, source in variant.tensors] != list(operands):
            raise Unpinnable
        tensors = [x, *operands.values()]
        if any(tensor.dtype is not x.dtype for tensor in tensors) or isinstance(bound := variant.bind(tensors), str):
            raise Unpinnable
        fused_op = bound.fused_op
        wanted = {slot for slot, tensor in enumerate(tensors) if tensor.requires_grad}
        if fused_op.saved or fused_op.redraws or wanted != {*fused_op.passed, *fused_op.targets}:
            raise Unpinnable
        self.guards: list[Guard] = plan.guards + variant.guards
        self.is_straight = 0 in fused_op.passed  # whether the gradient of x is the result's
        self._bound: FusedCall = bound
        self._draws = [range(trace.draws) for trace in variant.traces if trace.draws]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result for x and the operands, and the mask if there is one."""
        keys = []
        for draws in self._draws:
            key = take_key(local.scope)
            for draw in draws:
                keys.append(derive(key, draw))
        y, saved = self._bound.forward(keys, tensors)
        return y, saved[0] if saved else None

    def backward(self, mask: Tensor | None, grad: Tensor) -> Sequence[Tensor]:
        """The gradient of each tensor that wanted one, in its place."""
        return self._bound.backward((), () if mask is None else (mask,), grad)  # type: ignore[return-value]
