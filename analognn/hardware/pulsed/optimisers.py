"""Which steps pulses can express: a learning rate times the sum of the samples' outer products, and nothing else."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from analognn.graph import GraphError, Product
from analognn.graph.introspect import display
from analognn.hardware.pulsed.ledger import Ledger
from analognn.hardware.statistics import wide

if TYPE_CHECKING:
    from analognn.hardware.pulsed.stepping import Stepping

_DIGITS = 4  # to which the rate of a hand-written update is rounded, so that rounding errors cannot move it


def trainable(product: Product, used: Tensor | None) -> Tensor | None:
    """The parameter that shows the devices, or None if it is frozen. `used` had its place in the forward pass."""
    if (parameter := product.parameter) is None:
        if any(one.requires_grad for one in product.sources):
            raise GraphError(
                f'The weight of "{display(product.name)}" is computed from other parameters, as by pruning or '
                "weight_norm, so pulses cannot train it. Remove that, freeze them, or leave it digital with skip=."
            )
        return None
    if used is not parameter and isinstance(used, nn.Parameter):
        raise GraphError(
            f'"{display(product.name)}" ran with another parameter than its own, as under functional_call, and pulses '
            "reach only its own. Load those weights into the model, and call the network itself."
        )
    return parameter if parameter.requires_grad else None


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if id(parameter) in map(id, group["params"])), None)


def refuse(layer: Stepping, what: str, fix: str) -> NoReturn:
    raise GraphError(
        f'"{layer.name}" is trained on its chip by {layer.update_name}, whose pulses cannot '
        f"express {what}. {fix}, or use update=MixedPrecision(), which takes any optimiser."
    )


def rate_of(layer: Stepping, optimizer: Optimizer, group: dict[str, Any]) -> float:
    """The optimiser's learning rate, which is negative if it climbs."""
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(SGD.step):
        refuse(layer, f"the optimiser {type(optimizer).__name__}", "Train this weight with a plain torch.optim.SGD")
    for name in "momentum", "weight_decay":
        if group[name]:
            cycles = (
                ", with cycle_momentum=False in the scheduler" if name == "momentum" and "max_momentum" in group else ""
            )
            refuse(layer, f"{name}={group[name]:g} ({name.replace('_', ' ')})", f"Give this weight {name}=0{cycles}")
    return -float(group["lr"]) if group["maximize"] else float(group["lr"])


def check_gradient(layer: Stepping, gradient: Tensor) -> None:
    """It may also be zero, as after `zero_grad(set_to_none=False)`. The ledger is then emptied."""
    ledger = layer.ledger
    sketch = ledger.sketch(gradient)
    for _ in ledger.readings():
        if ledger.explains(gradient, sketch):
            return
    if not gradient.any():
        ledger.clear()
        return
    check_finite(layer, gradient)
    change = sketch - ledger.expected_sketch() if ledger.entries else None
    if change is not None and (growth := _factor(ledger, change, 0.05 * change.norm())) is not None:
        refuse(
            layer,
            f"gradient clipping or scaling: its .grad was multiplied by {1 + growth:.4g} after the backward pass",
            "A chip never forms that gradient. Remove clip_grad_norm_ for this weight, scale the loss and not .grad",
        )
    refuse(
        layer,
        "a gradient other than its own inputs times its outputs' gradients. That comes of gradient clipping "
        "(clip_grad_value_), weight decay or another penalty in the loss, a weight that is also used digitally, a "
        "hook, splice or rule on the weight's gradient, or a .grad that was put together by hand or never cleared",
        "Remove that, leave the layer digital with skip=",
    )


def check_precision(layer: Stepping, parameter: Tensor) -> None:
    """For a change that is read from the parameter itself."""
    if parameter.element_size() < 4:
        raise GraphError(
            f'The weight of "{layer.name}" is {parameter.dtype}, which would round away the small changes that mixed '
            "precision or a hand-written update must add up. Keep the model in float32, and use torch.autocast."
        )


def check_finite(layer: Stepping, values: Tensor) -> None:
    if not values.isfinite().all():
        raise GraphError(
            f'The update of "{layer.name}" is NaN or infinite, so no pulses were sent. Skip this '
            "step, or try a lower learning rate."
        )


def rate_by_hand(layer: Stepping, change: Tensor, after: Tensor) -> float:
    """The learning rate that a hand-written update has used."""
    check_finite(layer, change)
    rounding = torch.finfo(after.dtype).eps * wide(after).norm() + 1e-3 * change.norm()
    sketch = layer.ledger.sketch(change)
    for _ in layer.ledger.readings():
        if (factor := _factor(layer.ledger, sketch, rounding)) is not None:
            return -float(f"{factor:.{_DIGITS}g}")
    refuse(
        layer,
        "this hand-written update, which is not a learning rate times the gradient",
        "Leave out momentum, weight decay and gradient clipping",
    )


def _factor(ledger: Ledger, sketch: Tensor, tolerance: Tensor) -> float | None:
    """By which the ledger's gradient was multiplied to give this sketch, if it was."""
    expected, sketch = ledger.expected_sketch().double(), sketch.double()
    factor = (sketch @ expected / (expected @ expected)).nan_to_num(0.0, 0.0, 0.0)
    return float(factor) if (sketch - factor * expected).norm() <= tolerance else None
