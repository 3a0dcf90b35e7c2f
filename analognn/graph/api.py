"""Making networks from models, and asking about them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from analognn.graph import apply_edits
from analognn.graph.edit.conversion import Conversion, MappedLayer
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Replace, parts_of
from analognn.graph.edit.sites import Selection, Selector, Site, resolve, select, show
from analognn.graph.errors import GraphError
from analognn.graph.model.index import within
from analognn.graph.model.pytree import copy_tree
from analognn.graph.model.sandbox import sandboxed
from analognn.graph.network import Network, planner_of
from analognn.graph.product import Hardware
from analognn.graph.recording.example_call import ExampleCall, training_flags
from analognn.graph.recording.tracer import recording_only


def record(model: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> Network:
    """Run `model` once on `args` (a tensor or a tuple), and return it as a network that can be edited."""
    if isinstance(model, Network):
        raise GraphError("This is a Network already. Edit it as it is, or record net.source for one without edits.")
    return _recorded(model, EditList(), args, kwargs)


def _recorded(model: nn.Module, edit_list: EditList, args: Any, kwargs: dict[str, Any] | None) -> Network:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module instance, not {show(model)}.")
    for path, module in model.named_modules():
        if isinstance(module, Network):
            raise GraphError(f'"{path}" is a Network. Put net.source there and edit the whole, or use it unrecorded.')
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise GraphError(f"Record the model inside {type(module).__name__} first, and then wrap the network.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}. Give several inputs as one tuple.")
    args, kwargs = args if type(args) is tuple else (args,), dict(kwargs or {})
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        with torch.no_grad(), training_flags(model, dict.fromkeys(dict(model.named_modules()), False)):
            lazy_args, lazy_kwargs = copy_tree((args, kwargs))
            model(*lazy_args, **lazy_kwargs)
    net = Network(model, edit_list, ExampleCall(model, args, kwargs))
    planner_of(net).example_recording()
    return net


def convert(
    model: nn.Module,
    hardware: Hardware,
    args: Any,
    kwargs: dict[str, Any] | None = None,
    *,
    only: Selector | None = None,
    skip: Selector | None = None,
) -> Network:
    """Record `model`, and put each product with a weight matrix on `hardware`.

    `only` and `skip` select modules, with their descendants. Given a `Network`, this returns a new one with a copy of
    its edits, so that different layers can go on different chips.
    """
    if isinstance(hardware, type) or not isinstance(hardware, Hardware):
        raise TypeError(f"{show(hardware)} is no hardware description. Pass one such as ann.hardware.SignalChain().")
    if isinstance(model, Network):
        edit_list = copy.deepcopy(planner_of(model).edit_list, parts_of(model.source))
        net = _recorded(model.source, edit_list, args, kwargs)
        net.engine = model.engine
    else:
        net = _recorded(model, EditList(), args, kwargs)
    planner = planner_of(net)
    included = None if only is None else select(only, planner.index, f"only={show(only)}")
    excluded = Selection() if skip is None else select(skip, planner.index, f"skip={show(skip)}")
    for name, selector, selection in ("only", only, included), ("skip", skip, excluded):
        for glob in selection.calls if selection is not None else ():
            apply_edits.matching_calls(planner, Selection(calls=(glob,)), f"{name}={show(selector)}", glob)
    planner.edit_list.add(conversion := Conversion(hardware, included, excluded))
    planner.replan()
    program = planner.example_plan().program
    if not conversion.layers and not conversion.warned and not (program.opacity.reasons or program.opacity.guards):
        where = "".join(f" with {k}={show(v)}" for k, v in (("only", only), ("skip", skip)) if v is not None)
        raise GraphError(
            f"convert{where} finds no product with a weight matrix. record(...).summary() lists the layers."
        )
    planner.follow_training_flags()
    if any(layer.product.parameter is None for layer in conversion.layers.values()):
        _compute_weights(net, conversion)
    return net


def _compute_weights(net: Network, conversion: Conversion) -> None:
    """Run once without the chips, so that they can read the weights that the model computes."""
    planner = planner_of(net)
    assert planner.example is not None
    bare = EditList()
    bare.add(conversion)
    for edit in planner.edit_list.of(Replace):
        bare.add(edit)
    layers = conversion.layers.values()
    try:
        for layer in layers:
            layer.enabled = False
        with sandboxed(list(net.source.modules())), torch.no_grad(), recording_only():
            args, kwargs = copy_tree(planner.example.arguments(net.source))
            Network(net.source, bare, planner.example)(*args, **kwargs)
    finally:
        for layer in layers:
            layer.enabled = True


def converted_layers(net: nn.Module, only: Selector | None = None) -> list[MappedLayer]:
    """The layers on chips, in `net` or in the networks that it contains."""
    layers: list[MappedLayer] = []
    for module in net.modules():
        if isinstance(module, Network):
            planner = planner_of(module)
            found = planner.edit_list.layers()
            if only is not None:
                names = {layer.name for layer in found}
                by_name = {only} & names if isinstance(only, str) else set()
                paths = frozenset() if by_name else select(only, planner.current_index(), f"only={show(only)}").paths
                found = [one for one in found if one.name in by_name or any(within(one.path, path) for path in paths)]
            layers += found
    return layers


def matching_modules(net: Network, selector: Selector) -> list[str]:
    """The paths of the modules that `selector` matches, in running order."""
    planner, text = planner_of(net), show(selector)
    events = apply_edits.matching_calls(planner, select(selector, planner.current_index(), text), text, selector)
    return list(dict.fromkeys(event.path for event in events if not event.is_operation))


def site_shapes(net: Network, site: Site) -> dict[str, torch.Size]:
    """The shape of each tensor at `site` for the recorded input, by node name."""
    planner = planner_of(net)
    if planner.example is None:
        raise GraphError(f"The shapes at {site} are not known before the network has run. Call it once first.")
    matches = apply_edits.matching_edges(planner, resolve(site, planner.current_index()), site)
    return {edge.node: value.shape for value, edge in matches if value.shape is not None}
