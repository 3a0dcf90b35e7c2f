"""One wire with a device at each of its nodes, whose other ends are held at 0 V."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_BLOCK, _NODES_FOR_DERIVATIVES = 16, 32


def voltage_shares(g: Tensor, ohms: float, end_ohms: float) -> Tensor:
    """The share of the voltage at the wire's end that reaches each device, along the first axis of `g`, in siemens.

    Each segment has `ohms`, and the one between the end and device 0 has `end_ohms` more. By reciprocity, this is also
    the share of each device's current that arrives at that end.
    """
    return _Ladder.apply(g, ohms, end_ohms) if ohms or end_ohms else torch.ones_like(g)


class _Ladder(torch.autograd.Function):
    """The nodal equations are symmetric, so both kinds of derivative come from `_drop`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(g: Tensor, ohms: float, end_ohms: float) -> Tensor:
        """From the far end, where no current leaves, each node's voltage and current follow from the next one's.

        A loop over all nodes would be hundreds of tiny operations. So blocks of nodes are solved side by side, for a
        unit voltage and a unit current at their far ends, and only the blocks are then chained.
        """
        blocks = _in_blocks(g, min(_BLOCK, len(g)))
        unit = torch.eye(2, dtype=g.dtype, device=g.device)[:, :, None, None].expand(2, 2, *blocks[:, 0].shape)
        (voltage, current), inside = unit, []
        for devices in reversed(blocks.unbind(1)):
            inside.append(voltage)
            current = torch.addcmul(current, devices, voltage)
            voltage = torch.add(voltage, current, alpha=ohms)

        # Each block starts from a unit voltage again, or a long and heavily loaded wire would overflow.
        state, far_ends, rises = unit[0, :, 0], [], []
        for step in reversed(torch.stack([voltage, current]).unbind(2)):
            far_ends.append(state)
            state = (step * state).sum(1)
            rises.append(state[0])
            state = state / rises[-1]
        falls = torch.stack(rises[::-1]).reciprocal().cumprod(0) / (1 + end_ohms * state[1])
        from_voltage, from_current = torch.stack(far_ends[::-1], 1) * falls
        shares = [torch.addcmul(one * from_voltage, other, from_current) for one, other in reversed(inside)]
        # In the layout of `g`, or every later operation on the two would have to transpose one.
        return torch.empty_like(g).copy_(torch.stack(shares, 1).flatten(0, 1)[: len(g)].view(g.shape))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.ohms = inputs[1:]
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (shares,) = ctx.saved_tensors
        return shares * _drop(shares, grad, *ctx.ohms), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        (shares,) = ctx.saved_tensors
        return _drop(shares, shares * tangent, *ctx.ohms)


def _drop(shares: Tensor, drawn: Tensor, ohms: float, end_ohms: float) -> Tensor:
    """The change of each node's voltage when further currents are `drawn` from the nodes.

    With the shares a, that of node j is -a_j·Σ r_k / (a_k·a_(k-1))·Σ a_l·drawn_l, over the segments k ≤ j and the
    nodes l ≥ k. It is a double sum, and so smooth. On a long wire, neighbouring nodes therefore count as one.
    """
    size = -(-len(shares) // _NODES_FOR_DERIVATIVES)
    beyond = _in_blocks(shares * drawn, size).sum(1).flip(0).cumsum(0).flip(0)
    middles = torch.arange(size // 2, size * len(beyond), size, device=shares.device).clamp_max(len(shares) - 1)
    a = shares.index_select(0, middles).flatten(1).clamp_min(1e-15)
    segments = torch.cat([((size + 1) / 2 * ohms + end_ohms) / a[:1], size * ohms / (a[1:] * a[:-1])])
    lumped = -(segments * beyond).cumsum(0)
    return shares * lumped.repeat_interleave(size, 0)[: len(shares)].view(shares.shape)


def _in_blocks(x: Tensor, size: int) -> Tensor:
    """`[blocks, nodes of a block, wires]`, with zeros beyond the far end."""
    padded = torch.cat([x, x.new_zeros(-len(x) % size, *x.shape[1:])]) if len(x) % size else x
    return padded.reshape(-1, size, x[0].numel())
