"""The range of a layer's input: the value that the DAC's full scale stands for.

The recipe of Rasch et al. (Nat. Commun., 2023), with the constants that aihwkit uses.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from analognn._torch_private import active_ddp, direct_apply, in_backward, is_plain_eager
from analognn.graph import Product
from analognn.hardware import after_step
from analognn.hardware.functorch_support import on_plain_tensors
from analognn.hardware.statistics import TINY, clipping_pressure, spread, wide

START = 3.0
WARM_UP_STEPS, WARM_UP_SIGMAS = 100, 3.0
DECAY, DECAY_BELOW = 0.001, 0.05  # the pull towards a narrower range, while under this share of inputs is clipped
QUANTILE = 0.99995
_FITS_ANY_DTYPE = 65504.0  # `new_full` raises where a product would overflow to infinity
KEPT = 2**16  # values that calibration holds: enough for an exact quantile of 1.3e9 inputs


class InputRange(nn.Module):
    """Until it is set, each input vector is its own range. Calibration or the first optimiser step sets it.

    A forward only gathers statistics, and `limit` changes only after an optimiser's step. So a forward that
    checkpointing runs again gives the same result.
    """

    estimate: Tensor
    batches: Tensor
    steps: Tensor

    def __init__(self, learns: bool) -> None:
        super().__init__()
        self.learns = learns  # apart from `requires_grad`, which unfreezing a whole network would turn on
        self.limit = nn.Parameter(torch.tensor(START), requires_grad=learns)
        self.register_buffer("estimate", torch.tensor(START))
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("steps", torch.tensor(0))
        self._steps = 0  # `steps` again, so that a training step need not wait for a GPU to read it
        self._largest: _Largest | None = None

    def measure(self, x: Tensor, product: Product) -> Tensor:
        """The range for this call, without a gradient. It broadcasts against both the input and the result."""
        if not self.training:
            self._steps = int(self.steps)  # weight averaging writes to buffers directly
        elif self._steps < WARM_UP_STEPS and not in_backward():  # where checkpointing repeats a forward
            self._observe(x.detach(), product.sources)
        if self._steps:
            return wide(self.limit.detach()).abs().clamp_min_(TINY)
        # An axis of zero length has no largest value, and only the batch can be one.
        magnitudes = x.detach().abs().nan_to_num_(0.0, 0.0)
        return wide(magnitudes.amax(tuple(range(product.channel_dim, 0)), keepdim=True)).clamp_min_(TINY)

    def operands(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """`limit` if it wants a gradient, and the input if that gradient depends on it.

        The warm-up overwrites `limit`, so its gradient is zero then. But it has one: DDP waits for it.
        """
        limit = self.limit
        if not (limit.requires_grad and torch.is_grad_enabled()):
            return None, None
        return limit, x.detach() if self.learns and self.is_warm else None

    def learn(self, x: Tensor, clipped: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """`clipped` and `matrix` as they are. The backward pass through them also gives `limit` its gradient."""
        limit, raw = self.operands(x)
        if limit is None:
            return clipped, matrix
        apply = _apply_directly if is_plain_eager() else _RangeGradient.apply
        if raw is None and not clipped.requires_grad:  # spare a first layer the gradient of its input
            return clipped, apply(matrix, limit, None)
        return apply(clipped, limit, raw), matrix

    @property
    def is_warm(self) -> bool:
        return self._steps >= WARM_UP_STEPS

    @property
    def calibrating(self) -> bool:
        return self._largest is not None

    @contextmanager
    def calibration(self) -> Iterator[None]:
        self._largest = largest = _Largest()
        try:
            yield
        finally:
            self._largest = None
        value = largest.quantile()
        if largest.ddp is not None:
            shared = torch.tensor(value, device=self.limit.device)
            distributed.all_reduce(shared, distributed.ReduceOp.MAX, largest.ddp.process_group)
            value = float(shared)
        if value:
            with torch.no_grad():
                self.limit.fill_(value)
            self._count(WARM_UP_STEPS)
            after_step.cancel(self)

    def calibrate_on(self, x: Tensor) -> None:
        assert self._largest is not None
        self._largest.add(x)

    @on_plain_tensors("a crossbar cannot learn its input range. Calibrate the network first.")
    def _observe(self, x: Tensor, sources: tuple[Tensor, ...]) -> None:
        std = spread(x)
        estimate, batches = self.estimate, self.batches
        if isinstance(std, Tensor):
            counts = std > 0
            estimate += (WARM_UP_SIGMAS * std - estimate) * (counts / batches.add_(counts).clamp_min(1))
        elif std:
            mean, count = estimate.item(), batches.item() + 1
            estimate.fill_(mean + (WARM_UP_SIGMAS * std - mean) / count)
            batches.fill_(count)
        after_step.after_step(self, (*sources, self.limit), InputRange._warm_up, active_ddp())

    def _warm_up(self, ddp: Any) -> None:
        for each in [self] if ddp is None else _agree(ddp):
            each.limit.copy_(each.estimate)
            each._count(each._steps + 1)
            after_step.cancel(each)

    def _count(self, steps: int) -> None:
        self._steps = steps
        self.steps.fill_(steps)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._steps = int(self.steps)
        after_step.cancel(self)


def _agree(ddp: Any) -> list[InputRange]:
    """Pool the ranks' estimates. One exchange covers all layers, because ranks may have run different ones."""
    ranges = [m for m in ddp.modules() if isinstance(m, InputRange) and m.training and m._steps < WARM_UP_STEPS]
    if ranges:
        sums = torch.stack([torch.stack([wide(m.estimate) * m.batches, m.batches]) for m in ranges])
        distributed.all_reduce(sums, group=ddp.process_group)
        for each, (total, batches) in zip(ranges, sums, strict=True):
            each.estimate.copy_(torch.where(batches > 0, total / batches, START))
            each.batches.copy_((batches / ddp.process_group.size()).ceil())
    return ranges


def range_gradient(limit: Tensor, x: Tensor | None, grad: Tensor | None) -> Tensor:
    """Clipped inputs that would rather grow widen the range, and a small decay narrows it. It is no derivative."""
    if x is None or grad is None:
        return torch.zeros_like(limit)
    if torch.is_grad_enabled():
        limit, x, grad = limit.detach(), x.detach(), grad.detach()
    return gradient_under(limit, x, *clipping_pressure(x, grad, limit))


def gradient_under(limit: Tensor, x: Tensor, pressure: float | Tensor, count: float | Tensor) -> Tensor:
    # The range is |limit|, so this has the right sign even if a large step took the parameter below zero.
    factor = pressure + DECAY * (count < DECAY_BELOW * x.numel())
    if isinstance(factor, float) and abs(value := limit.item() * factor) < _FITS_ANY_DTYPE:
        return limit.new_full((), value)  # at half the cost
    return limit * factor


class _RangeGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(clipped: Tensor, limit: Tensor, x: Tensor | None) -> Tensor:
        return clipped.view_as(clipped)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        limit, x = ctx.saved_tensors
        return grad, range_gradient(limit, x, grad), None


_apply_directly = direct_apply(_RangeGradient)


class _Largest:
    """The largest finite magnitudes seen: all that a high quantile needs."""

    def __init__(self) -> None:
        self.values = torch.empty(0, dtype=torch.float64, device="cpu")
        self.count = 0
        self.ddp: Any = None

    def add(self, x: Tensor) -> None:
        magnitudes = x.detach().abs().flatten()
        finite = magnitudes.isfinite()
        self.count += int(finite.sum())
        floor = float(self.values[-1]) if len(self.values) == KEPT else -1.0
        values = torch.cat([self.values, magnitudes[finite & (magnitudes > floor)].to("cpu", torch.float64)])
        self.values = values.topk(min(KEPT, len(values))).values
        self.ddp = active_ddp()

    def quantile(self) -> float:
        """0 if there was no signal."""
        if not self.count:
            return 0.0
        rank = min((1 - QUANTILE) * (self.count - 1), len(self.values) - 1)
        value = torch.lerp(self.values[math.floor(rank)], self.values[math.ceil(rank)], rank % 1)
        return float(value or self.values[0])  # a signal so sparse that the quantile is 0 still needs a range
