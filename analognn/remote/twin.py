"""Fit a digital twin to what its device was measured to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from analognn.remote.device import flatten
from analognn.remote.session import check_number

Tensors = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class TwinFit:
    """How well `fit_twin` did, on the measurements that were held out, or on all if none were.

    Attributes:
        error_before: The twin's root-mean-square error before the fit, in the units of the outputs.
        error: The same after the fit.
        relative_error: `error` divided by the standard deviation of the measured outputs.
    """

    error_before: float
    error: float
    relative_error: float  # `error` over the standard deviation of the measured outputs

    def __str__(self) -> str:
        share = f"{self.relative_error:.1%} of the signal"
        return f"rms error {self.error_before:.4g} before, {self.error:.4g} after ({share})"


def fit_twin(
    twin: nn.Module,
    inputs: Tensors,
    outputs: Tensors,
    *,
    only: str | Sequence[str] | None = None,
    steps: int = 200,
    holdout: float = 0.2,
) -> TwinFit:
    """Fit a digital twin to measurements of its device, by least squares and L-BFGS.

    It changes `twin` in place, so that `twin(*inputs)` comes close to `outputs`.

    Args:
        twin: The differentiable model of the device.
        inputs: What the device was given: a tensor or a tuple of tensors, with one measurement in each row.
        outputs: What it returned, in the same form and order.
        only: Globs for the names of the parameters and buffers to fit; by default, all trainable parameters. Keep a
            device's own constants in buffers: they are neither sent to it nor changed by training.
        steps: The most iterations.
        holdout: The share of the measurements, from 0 to below 1, that is picked at random and kept back to measure the
            error. With 0, the error is measured on all of them.

    Returns:
        A record of root-mean-square errors. `error_before` and `error` are in the units of the outputs, and
        `relative_error` is `error` divided by the outputs' standard deviation.

    Raises:
        TypeError: The inputs or outputs are not tensors with rows.
        ValueError: A setting is not valid, the measurements are not finite or do not match the twin's shapes, there is
            nothing to fit, or the fit diverged. The twin is then left as it was.

    Example:
        >>> twin, x = nn.Linear(1, 1), torch.randn(50, 1)
        >>> fit = ann.remote.fit_twin(twin, x, 3 * x + 1)
        >>> round(twin.weight.item(), 2), fit.relative_error < 0.01
        (3.0, True)
    """
    check_number("steps", steps, 1, whole=True)
    inputs, outputs = flatten(inputs), flatten(outputs)
    fitting, testing = _divide([*inputs, *outputs], holdout)
    targets = _select(twin, only)
    values = {name: target.detach().clone().contiguous().requires_grad_() for name, target in targets.items()}

    def error(rows: Tensor) -> Tensor:
        # The line search needs a twin with noise to draw the same in every evaluation.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            predicted = flatten(functional_call(twin, values, tuple(x.detach()[rows] for x in inputs)))
        measured = [y.detach()[rows] for y in outputs]
        shapes = [[list(y.shape) for y in side] for side in (predicted, measured)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"The twin returns the shapes {shapes[0]}, but the outputs have {shapes[1]}.")
        differences = [(a - b.to(a.device)).flatten() for a, b in zip(predicted, measured, strict=True)]
        return torch.cat(differences).abs().double().square().mean()

    def closure() -> Tensor:
        loss = error(fitting) / start  # so that the optimiser's tolerances do not depend on the units
        gradients = torch.autograd.grad(loss, list(values.values()), allow_unused=True) if loss.requires_grad else ()
        if all(gradient is None for gradient in gradients):
            raise ValueError(f"The twin's output has no gradient with respect to {', '.join(values)}.")
        for value, gradient in zip(values.values(), gradients, strict=True):
            value.grad = None if gradient is None else gradient.contiguous()
        return loss.detach()

    modes = {module: module.training for module in twin.modules()}
    twin.eval()
    try:
        with torch.no_grad():
            before, start = error(testing).item(), error(fitting).item() or 1.0
            if math.isfinite(start):
                settings: dict[str, Any] = {"tolerance_change": 1e-14, "line_search_fn": "strong_wolfe"}
                torch.optim.LBFGS(values.values(), max_iter=steps, max_eval=25 * steps, **settings).step(closure)
            after = error(testing).item()
            if not math.isfinite(after + start):
                raise ValueError("The twin's output is or became NaN or infinite, so it was left as it was.")
            for name, target in targets.items():
                target.copy_(values[name])
    finally:
        for module, training in modes.items():
            module.training = training
    signal = torch.cat([y.detach()[testing].flatten().cpu() for y in outputs]).to(torch.complex128).std(correction=0)
    return TwinFit(math.sqrt(before), math.sqrt(after), (math.sqrt(after) / signal).item())


def _divide(tensors: list[Tensor], holdout: float) -> tuple[Tensor, Tensor]:
    """The rows to fit on, and those to measure the error on."""
    if not all(isinstance(x, Tensor) and x.dim() for x in tensors):
        raise TypeError("The inputs and outputs must be tensors with one pair in each row, or tuples of such tensors.")
    lengths = [len(x) for x in tensors]
    if len(set(lengths)) != 1:
        raise ValueError(f"The inputs and outputs have {lengths} rows. Each needs one row for each pair.")
    if not all(x.isfinite().all() for x in tensors):
        raise ValueError("The measured pairs hold NaN or infinity. Leave those pairs out.")
    held = math.ceil(holdout * lengths[0]) if 0 <= holdout < 1 else math.inf
    if held >= lengths[0]:
        raise ValueError(f"holdout={holdout!r} must be from 0 to below 1, and leave some of the {lengths[0]} pairs.")
    order = torch.randperm(lengths[0], generator=torch.Generator().manual_seed(0))
    return order[int(held) :], order[: int(held)] if held else order


def _select(twin: nn.Module, only: str | Sequence[str] | None) -> dict[str, Tensor]:
    state = {name: x for name, x in [*twin.named_parameters(), *twin.named_buffers()] if x.is_floating_point()}
    choices = f"Its parameters and buffers are: {', '.join(state) or 'none'}."
    globs = [only] if isinstance(only, str) else only or []
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in state):
            raise ValueError(f"only={glob!r} matches nothing in the twin. {choices}")
    if only is None:
        chosen = {name: x for name, x in state.items() if x.requires_grad}
    else:
        chosen = {name: x for name, x in state.items() if any(fnmatchcase(name, glob) for glob in globs)}
    if not chosen:
        raise ValueError(f"The twin has nothing to fit. Name something with only=. {choices}")
    return chosen
