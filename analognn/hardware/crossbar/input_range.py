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

from analognn._torch_private import MODULE_INTERNALS, active_ddp, direct_apply, in_backward, is_plain_eager
from analognn.graph import Product
from analognn.hardware import after_step
from analognn.hardware.crossbar.part import Part
from analognn.hardware.functorch_support import on_plain_tensors
from analognn.hardware.statistics import TINY, in_training, pooled_mean, spread, wide
from analognn.kernels.ir.expr import Expr, where
from analognn.kernels.reductions import Sums

START = 3.0
WARM_UP_STEPS, WARM_UP_SIGMAS = 100, 3.0
DECAY, DECAY_BELOW = 0.001, 0.05  # the pull towards a narrower range, while under this share of inputs is clipped
QUANTILE = 0.99995
_FITS_ANY_DTYPE = 65504.0  # `new_full` raises where a product would overflow to infinity
KEPT = 2**16  # values that calibration holds: enough for an exact quantile of 1.3e9 inputs
_KEPT = MODULE_INTERNALS | {"training", "_steps", "_largest"}


class InputRange(Part):
    """The value of a layer's input that the DAC's full scale stands for.

    Until it is set, each input vector is its own range. Calibration or the first optimiser step sets it. A forward only
    gathers statistics, and `limit` changes only after a step. So checkpointing can repeat a forward exactly.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_range`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.InputRange):
        ...     def measure(self, x, product):  # leave some headroom
        ...         return 1.2 * super().measure(x, product)
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_range(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    estimate: Tensor
    batches: Tensor
    steps: Tensor

    def __init__(self, chip: Any) -> None:
        super().__init__(chip)
        # Only clipping pushes the range out. Without a DAC, decay would shrink it, and the noise with it, for free.
        # This is kept apart from `requires_grad`, which unfreezing a whole network would turn on.
        self.learns = chip.learn_range and chip.dac_bits is not None
        self.limit = nn.Parameter(torch.tensor(START), requires_grad=self.learns)
        self.register_buffer("estimate", torch.tensor(START))
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("steps", torch.tensor(0))
        self._steps = 0  # `steps` again, so that a training step need not wait for a GPU to read it
        self._largest: _Largest | None = None

    def continuing(self, old: InputRange) -> InputRange:
        """The range that follows `old` after `configure`. It has the same `limit`, which an optimiser may hold."""
        if self.learns != old.learns:
            old.learns = old.limit.requires_grad = self.learns
        if type(self) is type(old):
            # It stays, since it may be in the middle of a step, but takes what its constructor read from the settings.
            vars(old).update({name: value for name, value in vars(self).items() if name not in _KEPT})
            return old
        self.to(old.limit.device, old.limit.dtype).load_state_dict(old.state_dict(), strict=False)
        self.limit = old.limit
        return self

    def measure(self, x: Tensor, product: Product) -> Tensor:
        """The range for this call, without a gradient. It broadcasts against both the input and the result."""
        if not self.training:
            self._steps = int(self.steps)  # weight averaging writes to buffers directly
        elif self._steps < WARM_UP_STEPS and not in_backward():  # where checkpointing repeats a forward
            self._observe(x.detach(), product.sources)
        if self._steps:
            limit = wide(self.limit.detach())
            # On the CPU, a look at the value costs less than two tiny operations.
            return limit if limit.is_cpu and is_plain_eager() and limit.item() >= TINY else limit.abs().clamp_min_(TINY)
        # An axis of zero length has no largest value, and only the batch can be one.
        magnitudes = x.detach().abs().nan_to_num_(0.0, 0.0)
        return wide(magnitudes.amax(tuple(range(product.channel_dim, 0)), keepdim=True)).clamp_min_(TINY)

    def learn(self, x: Tensor, driven: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """`driven` and `matrix` as they are. The backward pass through them also gives `limit` its gradient.

        The warm-up overwrites `limit`, so its gradient is zero then. But it has one: DDP waits for it.
        """
        limit = self.limit
        if not (limit.requires_grad and torch.is_grad_enabled()):
            return driven, matrix
        raw = x.detach() if self.learns and self._steps >= WARM_UP_STEPS else None
        apply = _apply_directly if is_plain_eager() else _TransformedRangeGradient.apply
        if raw is None and not driven.requires_grad:  # spare a first layer the gradient of its input
            return driven, apply(matrix, limit, None)
        return apply(driven, limit, raw), matrix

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
        after_step.subscribe(self, InputRange._warm_up, active_ddp(), (*sources, self.limit))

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
    """Pool the ranks' estimates."""
    if ranges := [each for each in in_training(ddp, InputRange) if each._steps < WARM_UP_STEPS]:
        estimates, batches = (torch.stack([getattr(each, name) for each in ranges]) for name in ("estimate", "batches"))
        for each, mean, count in zip(ranges, *pooled_mean(wide(estimates) * batches, batches, ddp), strict=True):
            each.estimate.copy_(torch.where(count > 0, mean, START))
            each.batches.copy_((count / ddp.process_group.size()).ceil())
    return ranges


def range_gradient(limit: Tensor, x: Tensor | None, grad: Tensor) -> Tensor:
    """Clipped inputs that would rather grow widen the range, and a small decay narrows it. It is no derivative."""
    if x is None:
        return torch.zeros_like(limit)
    if torch.is_grad_enabled():
        limit, x, grad = limit.detach(), x.detach(), grad.detach()
    pressure, count = _clipping_pressure(wide(x), wide(grad), wide(limit))
    # The range is |limit|, so this has the right sign even if a large step took the parameter below zero.
    factor = pressure + DECAY * (count < DECAY_BELOW * x.numel())
    if isinstance(factor, float) and abs(value := limit.item() * factor) < _FITS_ANY_DTYPE:
        return limit.new_full((), value)  # at half the cost
    return limit * factor


def _clipping_pressure(x: Tensor, grad: Tensor, limit: Tensor) -> tuple[float, float] | tuple[Tensor, Tensor]:
    """The sum of the gradients that ask clipped inputs to grow (at most 0, and 0 if not finite), and how many clip."""
    if (sums := _pressure_sums(x, grad, limit)) is not None:
        return sums[0] if math.isfinite(sums[0]) else 0.0, sums[1]
    clipped = x.abs() >= limit.abs()
    outward = (grad * x.sign()).clamp_max(0)
    return torch.where(clipped, outward, 0).sum().nan_to_num(0.0, 0.0, 0.0), clipped.sum()


def _pressure(x: Expr, grad: Expr, limit: Expr) -> tuple[Expr, Expr]:
    clipped = x.abs() >= limit.abs()
    outward = where(x < 0, -grad, grad)
    return where(clipped & ~(outward > 0), outward, 0), where(clipped, x.const(1), 0)


_pressure_sums = Sums(_pressure)


class _RangeGradient(torch.autograd.Function):
    """The identity on `driven`, whose backward pass also gives `limit` its gradient."""

    @staticmethod
    def forward(ctx: Any, driven: Tensor, limit: Tensor, x: Tensor | None) -> Tensor:
        ctx.save_for_backward(limit, x)
        return driven.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        limit, x = ctx.saved_tensors
        return grad, range_gradient(limit, x, grad), None


class _TransformedRangeGradient(_RangeGradient):
    """The same in the form that torch.func needs, whose every call costs an inspection of the signature."""

    generate_vmap_rule = True
    forward = staticmethod(lambda driven, limit, x: driven.view_as(driven))  # type: ignore[assignment]
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]))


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
