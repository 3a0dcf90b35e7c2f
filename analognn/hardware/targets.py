"""Finding the chips in a network, and putting them back as they were."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from analognn import graph
from analognn._wording import quoted
from analognn.graph.introspect import Conversion, chosen_conversions, display, is_fsdp, warn
from analognn.hardware.description import Description
from analognn.hardware.layer import ChipLayer
from analognn.kernels.runtime.sparse import dense


def conversions_of(net: nn.Module, caller: str) -> list[Conversion]:
    return [conversion for _, conversion, _ in targets_of(net, caller, None)]


def targets_of(net: nn.Module, caller: str, only: Any) -> list[tuple[Any, Conversion, Any]]:
    """Each conversion in which `only` selects a layer, built or not, with its planner and the selection."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"{caller} takes a converted network first, not {type(net).__name__}.")
    found = [one for one in chosen_conversions(net, only) if one[1].chosen(one[2]) or waiting_layers(*one)]
    if not found:
        among = "" if only is None else f" among {only!r}"
        raise graph.GraphError(f"{caller} found no converted layer{among}. Pass the network that ann.convert returned.")
    return found


def waiting_layers(planner: Any, conversion: Conversion, chosen: Any) -> dict[str, str]:
    """The names and paths of the chosen layers that may yet be built."""
    possible = conversion.possible_layers(planner.current_index()).items()
    return {n: p for n, (p, _) in possible if n not in conversion.added and (chosen is None or chosen.includes(n, p))}


def chip_layers(conversions: list[Conversion], chosen: Any = None) -> list[Any]:
    """A chip may build plain modules, if it has nothing to calibrate, configure, program or age."""
    return [layer for one in conversions for layer in one.chosen(chosen) if isinstance(layer.module, ChipLayer)]


def chip_names(conversions: Iterable[Conversion]) -> str:
    return " or ".join(sorted({type(conversion.hardware).__name__ for conversion in conversions}))


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module has the training flag that it had."""
    flags = [(module, module.training) for module in net.modules()]
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, flag in flags:  # parents come first, so a child that differed from its parent differs again
            if module.training != flag:
                module.train(flag)
            # After a call without a backward pass, an optimiser would be given FSDP's whole copies of the parameters.
            for unit in filter(is_fsdp, (module, vars(module).get("source"))):
                unit.reshard()  # type: ignore[union-attr, operator]


@contextmanager
def noticing_other_chips(conversions: list[Conversion], caller: str) -> Iterator[None]:
    """Where the settings change inside, what `adapt` has measured is for a chip that is gone."""
    before = {layer: layer.module.hardware for layer in chip_layers(conversions)}
    yield
    stale = []
    for layer, old in before.items():
        new, corrections = layer.module.hardware, layer.module.digital_corrections
        is_same = old.evaluates_like(new) if isinstance(old, Description) else old is new or old == new
        if corrections is not None and not is_same and corrections.forget_measured():
            stale.append(display(layer.name))
    if stale:
        warn(
            f"{caller} has changed the chip of {quoted(stale, limit=3)}, so the output gains that adapt measured there "
            "are taken off. The remedies for the inputs stay. Call adapt again for the new settings."
        )


class SavedChips:
    """The state of a network's chips at one moment."""

    def __init__(self, net: nn.Module, caller: str) -> None:
        self._saved = []
        for planner, one, _ in targets_of(net, caller, None):
            layers = {layer.name: copy.deepcopy(layer.module.state_dict()) for layer in one.layers.values()}
            chips = {layer.name: layer.hardware for layer in one.layers.values()}
            self._saved.append((planner, one, copy.copy(one.state), layers, chips))

    def restore(self) -> None:
        """Make each layer the chip that it was. One that was built meanwhile becomes the same chip as the others."""
        for planner, conversion, state, layers, chips in self._saved:
            if conversion.state.settings is not state.settings:  # `configure` was called
                for layer in chip_layers([conversion]):
                    layer.configure(
                        chips.get(layer.name) or conversion.hardware_for(layer.name, layer.path, state.settings)
                    )
                planner.reconfigured(conversion)
            vars(conversion.state).update(vars(state))
            for layer in conversion.layers.values():
                layer.module.load_state_dict(layers.get(layer.name, conversion.added[layer.name][0].initial))
                if layer.name not in layers:
                    layer.take_state(state)


@contextmanager
def restoring(net: nn.Module, caller: str) -> Iterator[None]:
    saved = SavedChips(net, caller)
    try:
        yield
    finally:
        saved.restore()


def one_number(value: Any) -> float:
    """What a user's metric returned."""
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        raise TypeError(f"The metric returned a {type(value).__name__}. It must return one number.")
    return float(value)


def layers_by_name(net: nn.Module, caller: str, only: Any) -> dict[str, Any]:
    """Where a module contains several networks, a layer's name starts with the path of its network."""
    targets = targets_of(net, caller, only)
    paths = {id(module.source): path for path, module in net.named_modules() if isinstance(module, graph.Network)}
    return {
        f"{paths[id(planner.source)]}.{layer.name}" if len(paths) > 1 else layer.name: layer
        for planner, conversion, chosen in targets
        for layer in chip_layers([conversion], chosen)
    }


def matrix_for_the_chip(layer: Any) -> torch.Tensor:
    """The trained weights, as `adapt` has changed them for the chip."""
    matrix, adapted = dense(layer.product.read()), layer.module.digital_corrections
    with torch.no_grad():
        matrix = matrix if adapted is None else adapted.for_the_chip(matrix, layer.product)[0]
        return layer.module.weights_to_map(matrix, layer.product)
