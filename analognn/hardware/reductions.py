"""The statistics that a crossbar takes at every training step.

On the CPU each is one fused pass that ends in Python numbers, which spares many tiny tensor operations. Elsewhere the
results stay tensors, so that nothing waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from analognn._torch_private import is_plain_eager
from analognn.kernels.backends import Kernel, is_plain
from analognn.kernels.context import backend_for
from analognn.kernels.expression import Node, leaf, where
from analognn.kernels.loop import MAX_ELEMENTS, Loop

TINY = 1e-12  # the least scale: an all-zero signal has one too, and the product of two is still a normal float32

Terms = Callable[..., tuple[Node, Node]]


def wide(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def peaks(x: Tensor) -> Tensor:
    """The largest magnitude along the last axis, which is kept."""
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
    if (sums := _sums(_moments, x, origin)) is None:
        return (x - origin).std().nan_to_num_(0.0, 0.0)
    variance = (sums[1] - sums[0] * sums[0] / count) / (count - 1)
    return math.sqrt(variance) if 0 < variance < math.inf else 0.0


def _moments(x: Node, origin: Node) -> tuple[Node, Node]:
    return x - origin, (x - origin) * (x - origin)


def clipping_pressure(x: Tensor, grad: Tensor, limit: Tensor) -> tuple[float, float] | tuple[Tensor, Tensor]:
    """The sum of the gradients that ask clipped inputs to grow (at most 0, and 0 if not finite), and how many clip."""
    x, grad, limit = wide(x), wide(grad), wide(limit)
    if (sums := _sums(_pressure, x, grad, limit)) is not None:
        return sums[0] if math.isfinite(sums[0]) else 0.0, sums[1]
    clipped = x.abs() >= limit.abs()
    outward = (grad * x.sign()).clamp_max(0)
    return torch.where(clipped, outward, 0).sum().nan_to_num(0.0, 0.0, 0.0), clipped.sum()


def _pressure(x: Node, grad: Node, limit: Node) -> tuple[Node, Node]:
    clipped = x.abs() >= limit.abs()
    outward = where(x < 0, -grad, grad)
    return where(clipped & ~(outward > 0), outward, 0), where(clipped, x.const(1), 0)


def _sums(terms: Terms, *tensors: Tensor) -> tuple[float, float] | None:
    """Sum two terms over tensors of one shape, and a last one that is a scalar. None if no fused loop applies."""
    lead = tensors[0]
    if backend_for(lead.device) != "numba" or not (lead.is_cpu and 1 < lead.numel() <= MAX_ELEMENTS):
        return None
    if not is_plain_eager() or not all(is_plain(tensor) and tensor.dtype is lead.dtype for tensor in tensors):
        return None
    first, second = lead.new_empty(()), lead.new_empty(())
    done = _kernel(terms, len(tensors), lead.dtype).run([*tensors, first, second], (), ())
    return (first.item(), second.item()) if done is not None else None


@cache
def _kernel(terms: Terms, count: int, dtype: torch.dtype) -> Kernel:
    inputs = tuple(leaf("tensor", dtype, slot) for slot in range(count))
    return Kernel(Loop(dtype, inputs, terms(*inputs), frozenset(inputs[-1:]), 0, 0), "numba")
