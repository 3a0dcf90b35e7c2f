"""The statistics that a chip takes at every training step. They stay tensors, so that nothing waits for a GPU."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr, finite, total, where
from analognn.kernels.reductions import row_peaks

M = TypeVar("M", bound=nn.Module)
TINY = 1e-12  # the least scale: an all-zero signal has one too, and the product of two is still a normal float32


def wide(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def peaks(x: Tensor, least: float = TINY) -> Tensor:
    """The largest magnitude along the last axis, which is kept, or else `least`."""
    if (found := row_peaks(x, least)) is not None:
        return found
    if not x.is_cpu:
        found = torch.linalg.vector_norm(x, math.inf, -1, keepdim=True)
    elif x.numel() < 2**15 or x.is_complex():
        found = x.abs().amax(-1, keepdim=True)
    else:  # reading a large tensor twice is cheaper than allocating its magnitudes
        found = torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_())
    return wide(found).clamp_min_(least) if least else wide(found)


def moments(x: Tensor) -> list[Tensor]:
    """The mean and the standard deviation of all elements. Each is 0 where it is not finite or not defined."""
    if x.numel() < 2:
        return [wide(x.real.new_zeros(()))] * 2
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    middle = sum(size // 2 * step for size, step in zip(x.shape, x.stride(), strict=True))
    three = (x.as_strided((), (), x.storage_offset() + offset) for offset in (0, middle, last))
    return _moments(x, *three, numbers=(x.numel(),))


@Calculation
def _moments(x: Expr, a: Expr, b: Expr, c: Expr, count: Expr) -> tuple[Expr, Expr]:
    # Measured from one of the elements, a constant has a spread of exactly 0 and not of a rounding error. The median of
    # three is seldom an outlier, which would cost digits.
    origin = a.minimum(b).maximum(a.maximum(b).minimum(c))
    shift = total(x - origin) / count
    variance = (total((x - origin) * (x - origin)) - shift * shift * count) / (count - 1)
    return finite(origin + shift), finite(where(variance > 0, variance, 0)).sqrt()


def pooled_mean(totals: Tensor, counts: Tensor, replicas: Any) -> tuple[Tensor, Tensor]:
    """`totals / counts`, and the counts, over all the ranks of `active_replicas()` if there were any."""
    sums = torch.stack([totals, counts])
    if replicas is not None:
        distributed.all_reduce(sums, group=replicas.process_group)
    return sums[0] / sums[1].clamp_min(1), sums[1]


def in_training(replicas: Any, kind: type[M]) -> list[M]:
    """The modules whose levels the ranks pool. One exchange covers all, because ranks may have run different ones."""
    return [module for module in replicas.modules() if isinstance(module, kind) and module.training]
