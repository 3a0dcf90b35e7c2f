"""The range of a layer's input: the value that the DAC's full scale stands for.

The recipe of Rasch et al. (Nat. Commun., 2023), with the constants that aihwkit uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import MODULE_INTERNALS, direct_apply, in_backward, is_plain_eager, is_wrapped
from analognn.graph import Product
from analognn.graph.introspect import (
    active_replicas,
    current_host,
    display,
    loss_scale,
    values_of,
    warn,
)
from analognn.hardware import after_step
from analognn.hardware.crossbar.part import Part
from analognn.hardware.functorch_support import on_plain_tensors
from analognn.hardware.layer import QUANTILE
from analognn.hardware.quantile import Quantile
from analognn.hardware.statistics import TINY, in_training, moments, pooled_mean, wide
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr, finite, total, where
from analognn.kernels.runtime.sparse import dense

START = 3.0
WARM_UP_STEPS, WARM_UP_SIGMAS = 100, 3.0
OFF_CENTRE = 0.5  # a mean of more than this many deviations is added to the warm-up's range
PATIENCE = 5  # steps after which a second optimiser would have shown itself
DECAY, DECAY_BELOW = 0.001, 0.05  # the pull towards a narrower range, while under this share of inputs is clipped
_KEPT = MODULE_INTERNALS | {"training", "_steps", "_largest", "_written", "_waited", "_first_weights"}


class InputRange(Part):
    """The value of a layer's input that the DAC's full scale stands for.

    Until it is set, each input vector is its own range. With `input_range="per_vector"` that stays so. Otherwise
    calibration or the first optimiser step sets it. A forward only gathers statistics, and `limit` changes only after a
    step. So checkpointing can repeat a forward exactly.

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
    _written: Tensor | None = None  # what the warm-up last put in `limit`
    _suits: tuple[float, bool] | None = None  # a limit that was written from outside, and whether it is a range
    _waited = 0  # calls without a step while the range is unset, and then steps while it is learned
    _first_weights: Tensor | None = None  # their sum, when it began to wait

    def __init__(self, chip: Any) -> None:
        super().__init__(chip)
        # Only clipping pushes the range out. Without a DAC, decay would shrink it, and the noise with it, for free.
        # This is kept apart from `requires_grad`, which unfreezing a whole network would turn on.
        self.learns = chip.learn_range and chip.dac_bits is not None and chip.input_range == "static"
        self.limit = nn.Parameter(torch.tensor(START), requires_grad=self.learns)
        self.register_buffer("estimate", torch.tensor(START))
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("steps", torch.tensor(0))
        self._steps = 0  # `steps` again, so that a training step need not wait for a GPU to read it
        self._largest: Quantile | None = None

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
        if self.chip.input_range == "per_vector":
            return own_range(x, product)
        if not self.training:
            (self._steps,) = values_of(self.steps)  # weight averaging writes to buffers directly
        elif self._steps < WARM_UP_STEPS:
            if not in_backward():  # where checkpointing repeats a forward
                self._observe(x.detach(), product)
        elif self.learns and self._waited < PATIENCE and (host := current_host.get()) is not None:
            after_step.subscribe(self, InputRange._check_optimiser, (host.parameters, host.said))
        if self._steps or self._was_copied_in(x, product):
            limit = wide(self.limit.detach())
            # On the CPU, a look at the value costs less than an operation.
            return limit if limit.is_cpu and is_plain_eager() and limit.item() >= TINY else _positive(limit)[0]
        return own_range(x, product)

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
    def calibration(self, quantile: float = QUANTILE) -> Iterator[None]:
        self._largest = largest = Quantile(quantile)
        try:
            yield
        finally:
            self._largest = None
        if value := largest.value(self.limit.device):
            self.fix(value)

    def fix(self, value: float) -> None:
        """Set the range. Training then learns it from there, with no warm-up."""
        with torch.no_grad():
            self.limit.fill_(value)
        self._count(WARM_UP_STEPS)

    def calibrate_on(self, x: Tensor) -> None:
        assert self._largest is not None
        self._largest.add(x)

    def _was_copied_in(self, x: Tensor, product: Product) -> bool:
        """An EMA or a target network is given another's parameters, and never makes a step of its own."""
        is_trained = self.training and torch.is_grad_enabled()
        if is_trained or not is_plain_eager() or self.limit.is_meta or (limit := values_of(self.limit)[0]) == START:
            return False
        if self._suits is None or self._suits[0] != limit:
            # Initialising every parameter also writes here. That is no range, and would clip most of any input.
            sizes = x.detach().abs()
            self._suits = limit, limit > 0 and int((sizes > limit).sum()) <= 0.9 * int(sizes.count_nonzero())
            if not self._suits[1] and (host := current_host.get()) is not None and "written" not in host.said:
                host.said.add("written")
                warn(
                    f'The input range of "{display(product.name)}" is {limit:.3g}, which no step or calibration has '
                    "set and which would clip over 90% of the input. It counts as unset. Initialise the model's "
                    "parameters and not the network's, and call ann.hardware.calibrate."
                )
        return self._suits[1]

    @on_plain_tensors("a crossbar cannot learn its input range. Calibrate the network first.")
    def _observe(self, x: Tensor, product: Product) -> None:
        estimate, batches = self.estimate, self.batches
        mean, std = moments(x)
        counted, _ = _averaged(std, mean, batches.to(std.dtype), estimate, update=True)
        batches.copy_(counted)
        updates = None if current_host.get() else partial(getattr, product, "sources")  # for a layer on its own
        if after_step.subscribe(self, InputRange._warm_up, active_replicas(), updates) and not self._steps:
            self._wait_for_a_step(product)

    def _wait_for_a_step(self, product: Product) -> None:
        """Many calls are no sign of training by themselves, as in a recurrent layer. Weights that change are."""
        self._waited += 1
        if self._waited % WARM_UP_STEPS != 1 or (host := current_host.get()) is None or "unset" in host.said:
            return
        if is_wrapped(weight := product.sources[0]) or not isinstance(weight, nn.Parameter):
            return
        first, self._first_weights = self._first_weights, dense(weight.detach()).abs().sum()
        if first is not None and self.chip.dac_bits and float(first) != float(self._first_weights):
            host.said.add("unset")
            warn(
                f'The weights of "{display(product.name)}" are being trained, but no optimiser that holds them has '
                "made a step, so its input range is still unset and each input is scaled to fit. Call "
                "ann.hardware.step(net) after each update, or after copying master weights back."
            )

    def _warm_up(self, replicas: Any) -> None:
        for each in [self] if replicas is None else _agree(replicas):
            steps = each._steps + 1
            if steps == WARM_UP_STEPS and each._is_overwritten():
                # Its master copy would undo the warm-up for good. So that goes on, over the last batches.
                steps = each._steps
                each.batches.clamp_(max=WARM_UP_STEPS)
            each.limit.copy_(each.estimate)
            each._count(steps)
            each._written = each.limit.detach().clone() if steps == WARM_UP_STEPS - 1 else None

    def _is_overwritten(self) -> bool:
        """The warm-up's gradient is zero, so only a copy that was taken before it can have moved `limit` back."""
        return self._written is not None and abs(self.limit.item() - START) < abs(self._written.item() - START) / 4

    def _check_optimiser(self, network: tuple[Callable[[], Iterable[Tensor]], set[str]]) -> None:
        (parameters, said), self._waited = network, self._waited + 1
        if (
            self._waited == PATIENCE
            and self.limit.grad is not None
            and "left out" not in said
            and after_step.is_left_out(self.limit, parameters())
        ):
            said.add("left out")
            warn(
                "The optimiser does not hold the crossbars' input ranges, so they stay as they are and are not "
                "learned. Give it net.parameters(), and not those of the model; or pass learn_range=False."
            )

    def _count(self, steps: int) -> None:
        self._steps, self._waited = steps, 0
        self.steps.fill_(steps)
        after_step.cancel(self)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._steps, self._waited, self._first_weights = int(self.steps), 0, None
        self._written = self.estimate.clone()
        after_step.cancel(self)


@Calculation
def _positive(limit: Expr) -> tuple[Expr]:
    return (limit.abs().maximum(TINY),)


@Calculation
def _averaged(std: Expr, mean: Expr, batches: Expr, estimate: Expr) -> tuple[Expr, Expr]:
    """The count of batches and the estimate after one more. A constant one, as a dummy is, counts until the next."""
    size = WARM_UP_SIGMAS * std + where(mean.abs() > OFF_CENTRE * std, mean.abs(), 0)
    counts, counted = (std > 0) | ((size > 0) & batches.eq(0)), where(std > 0, batches + 1, batches)
    return counted, where(counts, estimate + (size - estimate) / counted.maximum(1), estimate)


def own_range(x: Tensor, product: Product) -> Tensor:
    """The largest magnitude of each input vector, or for a convolution of each sample."""
    # An axis of zero length has no largest value, and only the batch can be one.
    magnitudes = x.detach().abs().nan_to_num_(0.0, 0.0)
    return wide(magnitudes.amax(tuple(range(product.channel_dim, 0)), keepdim=True)).clamp_min_(TINY)


def _agree(replicas: Any) -> list[InputRange]:
    """Pool the ranks' estimates."""
    if ranges := [each for each in in_training(replicas, InputRange) if each._steps < WARM_UP_STEPS]:
        estimates, batches = (torch.stack([getattr(each, name) for each in ranges]) for name in ("estimate", "batches"))
        for each, mean, count in zip(ranges, *pooled_mean(wide(estimates) * batches, batches, replicas), strict=True):
            each.estimate.copy_(torch.where(count > 0, mean, START))
            each.batches.copy_((count / replicas.process_group.size()).ceil())
    return ranges


def range_gradient(limit: Tensor, x: Tensor | None, grad: Tensor) -> Tensor:
    """Clipped inputs that would rather grow widen the range, and a small decay narrows it. It is no derivative."""
    if x is None:
        return torch.zeros_like(limit)
    few = DECAY_BELOW * x.numel()
    if (scale := loss_scale(limit.device)) is None:
        return _range_gradient(x, grad, limit, numbers=(1.0, few))[0].to(limit.dtype)
    return _range_gradient(x, grad, limit, scale, numbers=(few,))[0].to(limit.dtype)


@Calculation
def _range_gradient(x: Expr, grad: Expr, limit: Expr, loss_scale: Expr, few: Expr) -> tuple[Expr]:
    clipped, outward = x.abs() >= limit.abs(), where(x < 0, -grad, grad)
    pressure = finite(total(where(clipped & ~(outward > 0), outward, 0)))
    decay = where(total(where(clipped, x.const(1), 0)) < few, DECAY * loss_scale, 0)
    # The range is |limit|, so this has the right sign even if a large step took the parameter below zero.
    return (limit * (pressure + decay),)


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
    jvp = staticmethod(lambda ctx, driven, limit, x: driven.view_as(driven))


_apply_directly = direct_apply(_RangeGradient)
