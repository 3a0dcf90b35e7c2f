"""The statistics that a crossbar takes at every training step.

On the CPU each is one fused pass that ends in Python numbers, which spares many tiny tensor operations. Elsewhere the
results stay tensors, so that nothing waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from analognn.kernels.ir.expr import Expr, where
from analognn.kernels.reductions import Sums, products_at_outliers, row_peaks

TINY = 1e-12  # the least scale: an all-zero signal has one too, and the product of two is still a normal float32
_SPARSE = 100  # one element of a product, taken alone, costs less than this many in a matrix multiplication


def wide(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def peaks(x: Tensor) -> Tensor:
    """The largest magnitude along the last axis, which is kept."""
    if (found := row_peaks(x, TINY)) is not None:
        return found
    if x.numel() < 2**15:
        return wide(x.abs().amax(-1, keepdim=True)).clamp_min_(TINY)
    # Reading a large tensor twice is cheaper than allocating its magnitudes.
    return wide(torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_())).clamp_min_(TINY)


def spread(x: Tensor) -> float | Tensor:
    """The standard deviation of all elements, or 0 where it is not finite or not defined."""
    count = x.numel()
    if count < 2:
        return 0.0
    # Measured from one of the elements, a constant has a spread of exactly 0 and not of a rounding error.
    x = wide(x)
    origin = x.as_strided((), ())
    if (sums := _moment_sums(x, origin)) is None:
        return (x - origin).std().nan_to_num_(0.0, 0.0)
    variance = (sums[1] - sums[0] * sums[0] / count) / (count - 1)
    return math.sqrt(variance) if 0 < variance < math.inf else 0.0


def _moments(x: Expr, origin: Expr) -> tuple[Expr, Expr]:
    return x - origin, (x - origin) * (x - origin)


_moment_sums = Sums(_moments)


def clipping_pressure(x: Tensor, grad: Tensor, limit: Tensor) -> tuple[float, float] | tuple[Tensor, Tensor]:
    """The sum of the gradients that ask clipped inputs to grow (at most 0, and 0 if not finite), and how many clip."""
    x, grad, limit = wide(x), wide(grad), wide(limit)
    if (sums := _pressure_sums(x, grad, limit)) is not None:
        return _finite(*sums)
    clipped = x.abs() >= limit.abs()
    outward = (grad * x.sign()).clamp_max(0)
    return torch.where(clipped, outward, 0).sum().nan_to_num(0.0, 0.0, 0.0), clipped.sum()


def _pressure(x: Expr, grad: Expr, limit: Expr) -> tuple[Expr, Expr]:
    clipped = x.abs() >= limit.abs()
    outward = where(x < 0, -grad, grad)
    return where(clipped & ~(outward > 0), outward, 0), where(clipped, x.const(1), 0)


_pressure_sums = Sums(_pressure)


def sparse_clipping_pressure(
    x: Tensor, limit: Tensor, grads: Sequence[Tensor], matrix: Tensor, sizes: tuple[int, ...]
) -> tuple[float, float] | None:
    """`clipping_pressure` from the gradients of the tiles' sums, or None if the input's whole gradient is cheaper."""
    sums = products_at_outliers(x, limit, grads, matrix, sizes, x.numel() // (_SPARSE * len(sizes)))
    return None if sums is None else _finite(*sums)


def _finite(pressure: float, count: float) -> tuple[float, float]:
    return pressure if math.isfinite(pressure) else 0.0, count
