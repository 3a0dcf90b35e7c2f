"""A shortcut for training: simulate some of a layer's blocks, and lend their errors to the others.

Programming every mesh again after each optimiser step costs a hundred digital steps. Keeping old errors for a while
would be as quick, but a step could then not be repeated from its weights and its noise key alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from analognn.kernels import next_key, uniform


def simulate_some(
    blocks: Tensor, kinds: Tensor, count: int, simulate: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Estimate `simulate(blocks)`, the complex matrix and the gain of each block, from about `count` of them.

    A block borrows only from one of its own kind, since padding changes where the errors fall. The part of the lender's
    error that is a common factor carries over as that factor. The rest is scaled to the borrower's norm, and gets a
    random sign, so that borrowers of one error do not add up in step.
    """
    norms = torch.linalg.matrix_norm(blocks)
    ranks, coins = uniform((2, len(blocks)), next_key(), dtype=torch.float32, device="cpu")
    signs = torch.where(coins < 0.5, -1.0, 1.0)
    order = ranks.argsort(stable=True)
    order = order[norms[order] > 0]
    if not len(order):
        return blocks.to(torch.complex128), norms
    lenders: list[int] = []
    source = torch.zeros(len(blocks), dtype=torch.int64, device="cpu")
    for kind in kinds.unique():
        members = order[kinds[order] == kind]
        chosen = members[: math.ceil(count * len(members) / len(order))]
        source[members] = len(lenders) + torch.arange(len(members), device="cpu") % max(len(chosen), 1)
        lenders += chosen.tolist()
    signs[lenders] = 1

    units = blocks[lenders] / norms[lenders, None, None]
    fields, gains = simulate(units)
    factors = (fields * units.conj()).sum((1, 2), keepdim=True)
    rests = (fields - factors * units)[source]
    return rests.mul_((signs * norms)[:, None, None]).addcmul_(factors[source], blocks), gains[source] * norms
