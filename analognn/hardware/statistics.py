"""The statistics that a chip takes at every training step.

On the CPU each is one fused pass that ends in Python numbers, which spares many tiny tensor operations. Elsewhere the
results stay tensors, so that nothing waits for the device.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from analognn.kernels.ir.expr import Expr
from analognn.kernels.reductions import Sums, row_peaks

M = TypeVar("M", bound=nn.Module)
TINY = 1e-12  # the least scale: an all-zero signal has one too, and the product of two is still a normal float32


def wide(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def peaks(x: Tensor) -> Tensor:
    """The largest magnitude along the last axis, which is kept."""
    if (found := row_peaks(x, TINY)) is not None:
        return found
    if x.numel() < 2**15 or x.is_complex():
        return wide(x.abs().amax(-1, keepdim=True)).clamp_min_(TINY)
    # Reading a large tensor twice is cheaper than allocating its magnitudes.
    return wide(torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_())).clamp_min_(TINY)


def spread(x: Tensor) -> float | Tensor:
    return moments(x)[1]


def moments(x: Tensor) -> tuple[Any, Any]:
    """The mean and the standard deviation of all elements. Each is 0 where it is not finite or not defined."""
    count = x.numel()
    if count < 2:
        return 0.0, 0.0
    # Measured from one of the elements, a constant has a spread of exactly 0 and not of a rounding error.
    x = wide(x)
    origin = x.as_strided((), ())
    if (sums := _moment_sums(x, origin)) is None:
        std, mean = torch.std_mean(x - origin)
        return (mean + origin).nan_to_num_(0.0, 0.0, 0.0), std.nan_to_num_(0.0, 0.0)
    mean_of_all, variance = origin.item() + sums[0] / count, (sums[1] - sums[0] * sums[0] / count) / (count - 1)
    return mean_of_all if math.isfinite(mean_of_all) else 0.0, math.sqrt(variance) if 0 < variance < math.inf else 0.0


def _moments(x: Expr, origin: Expr) -> tuple[Expr, Expr]:
    return x - origin, (x - origin) * (x - origin)


_moment_sums = Sums(_moments)


def typical_size(x: Tensor) -> float | Tensor:
    """Σx² / Σ|x|, or infinity where that is not defined. Unlike a deviation, it takes no notice of zeros or signs."""
    x = wide(x)
    if (sums := _size_sums(x, x.as_strided((), ()))) is None:
        return (x.square().sum() / x.abs().sum()).nan_to_num_(math.inf, math.inf)
    return sums[1] / sums[0] if sums[0] > 0 and math.isfinite(sums[1]) else math.inf


_size_sums = Sums(lambda x, _: (x.abs(), x * x))


def pooled_mean(totals: Tensor, counts: Tensor, ddp: Any) -> tuple[Tensor, Tensor]:
    """`totals / counts`, and the counts, over all the ranks of a `DistributedDataParallel` module if one is given."""
    sums = torch.stack([totals, counts])
    if ddp is not None:
        distributed.all_reduce(sums, group=ddp.process_group)
    return sums[0] / sums[1].clamp_min(1), sums[1]


def in_training(ddp: nn.Module, kind: type[M]) -> list[M]:
    """The modules whose levels the ranks pool. One exchange covers all, because ranks may have run different ones."""
    return [module for module in ddp.modules() if isinstance(module, kind) and module.training]
