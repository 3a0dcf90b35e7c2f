"""Running batches through a network only to measure its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph import Network
from analognn.graph.introspect import (
    Conversion,
    LayerCall,
    copy_tree,
    flatten,
    key_in_force,
    layers_computed_by,
    planner_of,
    sandboxed,
    unflatten,
)
from analognn.hardware.batches import call_with, named_arguments
from analognn.hardware.deployment.divergence import Outputs, outputs_of
from analognn.hardware.deployment.padding import Padding
from analognn.hardware.layer import Calibration
from analognn.hardware.targets import chip_layers, evaluating
from analognn.kernels import derive, stream_id

Compute = Callable[[LayerCall, Padding], Tensor]


def digitally(call: LayerCall, padding: Padding) -> Tensor:
    return call.digital()


def on_chip(call: LayerCall, padding: Padding) -> Tensor:
    return call.on_chip()


@contextmanager
def only_looking(net: nn.Module, seed: int = 0, *, at_edits: bool = False) -> Iterator[None]:
    """Evaluation, with noise that follows from `seed`. It leaves no mark on the model, a generator or a `History`.

    With `at_edits`, it leaves none on the chips and splices either, which then forget what they programmed inside.
    """
    networks = [one for one in net.modules() if isinstance(one, Network)]
    with ExitStack() as stack, evaluating(net), key_in_force(None):
        for planner in map(planner_of, networks):
            stack.callback(setattr, planner, "call_wrapper", planner.call_wrapper)
            planner.call_wrapper = None
        roots = [one.source for one in networks] + ([net] if at_edits else [])
        modules = dict.fromkeys(module for root in roots for module in root.modules() if module not in networks)
        with sandboxed(list(modules), through_code=True):
            torch.default_generator.manual_seed(derive(seed, stream_id("deployment")))
            yield


def run(net: nn.Module, batch: Any, compute: Compute, seed: int = 0) -> Callable[..., Outputs]:
    """One call, on a copy of `batch`, in which `compute` gives each layer's result. Returns a way to its outputs."""
    padding = Padding(named_arguments(net, batch))
    with only_looking(net, seed), layers_computed_by(lambda call: compute(call, padding)):
        result = call_with(net, copy_of(batch))
    return partial(outputs_of, result, padding, net)


@contextmanager
def calibration(conversions: list[Conversion], asked: Calibration) -> Iterator[None]:
    """The layers that run inside gather statistics, and set their ranges at the end unless something fails."""
    with ExitStack() as stack:
        for state in (conversion.state for conversion in conversions):
            state.calibration, state.calibrating = stack, asked  # for the layers that are met for the first time
            stack.callback(setattr, state, "calibration", None)
        for layer in chip_layers(conversions):
            stack.enter_context(layer.module.calibrated_with(asked))
        yield
    for conversion in conversions:
        conversion.state.calibrated = True
        conversion.expect_ranges()


def each_batch(batches: Iterable[Any], caller: str, use: Callable[[Any], object]) -> None:
    """Call `use` with each batch, and say what is wrong if there is none or one does not fit the model."""
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(f"{caller} takes a list of batches, not one {type(batches).__name__}. Pass [batch].")
    count = 0
    for count, batch in enumerate(batches, 1):
        try:
            use(batch)
        except TypeError as error:
            error.add_note(
                f"{caller} passed all of batch {count} to the network. "
                f"If it holds labels, leave them out: {caller}(net, (x for x, y in loader)). "
                f"If the model takes it as one argument, wrap it in a tuple: {caller}(net, [(batch,)])."
            )
            raise
    if not count:
        raise ValueError(f"{caller} got no batches. Pass at least one; an iterator can be used only once.")


def copy_of(batch: Any, samples: slice | None = None) -> Any:
    """A batch, or some of its samples, in memory of its own. Of a view, only what it shows is copied."""
    tensors, spec = flatten(dict(batch) if isinstance(batch, Mapping) else batch)
    copies = {id(one): (one if samples is None else one[samples]).detach().clone() for one in tensors}
    return copy_tree(unflatten(spec, [copies[id(one)] for one in tensors]))


def samples_in(batch: Any) -> int:
    """The length of the first axis, if all tensors of the batch agree on it. Otherwise 1."""
    tensors = flatten(batch)[0]
    sizes = {len(one) if one.ndim and one.layout == torch.strided and not one.is_nested else 1 for one in tensors}
    return sizes.pop() if len(sizes) == 1 else 1
