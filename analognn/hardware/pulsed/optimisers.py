"""Which steps pulses can express: a learning rate times the sum of the samples' outer products, and nothing else."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from analognn.graph import GraphError
from analognn.graph.introspect import display
from analognn.hardware.pulsed.ledger import Ledger
from analognn.hardware.statistics import wide

_DIGITS = 4  # to which the rate of a hand-written update is rounded, so that rounding errors cannot move it


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if id(parameter) in map(id, group["params"])), None)


def refuse(ledger: Ledger, what: str, fix: str) -> NoReturn:
    raise GraphError(
        f'"{display(ledger.product.name)}" is trained on its chip by {ledger.update_name}, whose pulses cannot '
        f"express {what}. {fix}, or use update=MixedPrecision(), which takes any optimiser."
    )


def rate_of(ledger: Ledger, optimizer: Optimizer, group: dict[str, Any]) -> float:
    """The optimiser's learning rate, which is negative if it climbs."""
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(SGD.step):
        refuse(ledger, f"the optimiser {type(optimizer).__name__}", "Train this weight with a plain torch.optim.SGD")
    for name in "momentum", "weight_decay":
        if group[name]:
            cycles = (
                ", with cycle_momentum=False in the scheduler" if name == "momentum" and "max_momentum" in group else ""
            )
            refuse(ledger, f"{name}={group[name]:g} ({name.replace('_', ' ')})", f"Give this weight {name}=0{cycles}")
    return -float(group["lr"]) if group["maximize"] else float(group["lr"])


def check_gradient(ledger: Ledger, gradient: Tensor) -> None:
    """It may also be zero, as after `zero_grad(set_to_none=False)`. The ledger is then emptied."""
    if ledger.explains(gradient):
        return
    if not gradient.any():
        ledger.entries = []
        return
    check_finite(ledger, gradient)
    change = ledger.sketch(gradient) - ledger.expected_sketch() if ledger.entries else None
    if change is not None and (growth := _factor(ledger, change, 0.05 * change.norm())) is not None:
        refuse(
            ledger,
            f"gradient clipping or scaling: its .grad was multiplied by {1 + growth:.4g} after the backward pass",
            "A chip never forms that gradient. Remove clip_grad_norm_ for this weight, scale the loss and not .grad",
        )
    refuse(
        ledger,
        "a gradient other than its own inputs times its outputs' gradients. That comes of gradient clipping "
        "(clip_grad_value_), weight decay or another penalty in the loss, a weight that is also used digitally, or a "
        "hook, splice or rule on the weight's gradient",
        "Remove that, leave the layer digital with skip=",
    )


def check_finite(ledger: Ledger, values: Tensor) -> None:
    if not values.isfinite().all():
        raise GraphError(
            f'The update of "{display(ledger.product.name)}" is NaN or infinite, so no pulses were sent. Skip this '
            "step, or try a lower learning rate."
        )


def rate_by_hand(ledger: Ledger, change: Tensor, after: Tensor) -> float:
    """The learning rate that a hand-written update has used."""
    check_finite(ledger, change)
    rounding = torch.finfo(after.dtype).eps * wide(after).norm() + 1e-3 * change.norm()
    if not ledger.entries or (factor := _factor(ledger, ledger.sketch(change), rounding)) is None:
        refuse(
            ledger,
            "this hand-written update, which is not a learning rate times the gradient",
            "Leave out momentum, weight decay and gradient clipping",
        )
    return -float(f"{factor:.{_DIGITS}g}")


def _factor(ledger: Ledger, sketch: Tensor, tolerance: Tensor) -> float | None:
    """By which the ledger's gradient was multiplied to give this sketch, if it was."""
    expected, sketch = ledger.expected_sketch().double(), sketch.double()
    factor = (sketch @ expected / (expected @ expected)).nan_to_num(0.0, 0.0, 0.0)
    return float(factor) if (sketch - factor * expected).norm() <= tolerance else None
