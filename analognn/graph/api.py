"""Making networks from models, and asking about them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from analognn.graph import apply_edits
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.coverage import report_lost_weights
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Replace, parts_of
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import LayerSelection, Selection, Selector, Site, select, select_layers, show
from analognn.graph.engines.planner import Planner
from analognn.graph.errors import GraphError
from analognn.graph.model.child_view import without_views
from analognn.graph.model.pytree import copy_tree
from analognn.graph.model.sandbox import sandboxed
from analognn.graph.network import Network, planner_of
from analognn.graph.product import Hardware
from analognn.graph.recording.example_call import ExampleCall, training_flags
from analognn.graph.recording.tracer import recording_only


def record(model: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> Network:
    """Run a model once, and return it as a network whose edges can be edited.

    The network shares its parameters and buffers with `model`, so training one trains the other. Until it is edited,
    it computes what the model does.

    Args:
        model: Any `nn.Module`. Its code is not changed.
        args: An example input: one tensor, or a tuple of positional arguments. Later calls may have other shapes.
        kwargs: The keyword arguments of that example call.

    Returns:
        A `Network`, which is called like the model.

    Raises:
        TypeError: `model` is no module, or `kwargs` is no dict.
        GraphError: The model is or contains a `Network`, or a wrapper for data parallelism.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> torch.equal(net(x), model(x))
        True
    """
    if isinstance(model, Network):
        raise GraphError("This is a Network already. Edit it as it is, or record net.source for one without edits.")
    return _recorded(model, EditList(), args, kwargs)


def _recorded(model: nn.Module, edit_list: EditList, args: Any, kwargs: dict[str, Any] | None) -> Network:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module instance, not {show(model)}.")
    model = without_views(model)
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
    strict: bool = False,
) -> Network:
    """Put a model's layers on a simulated chip.

    Every multiplication of data by a weight matrix moves to the chip, as in linear, convolution, attention and
    recurrent layers. The manual calls each one a product. The rest stays digital, and `net.summary()` lists both.

    The weights are shared with the model, and not copied. So training the network changes `model` too, as does a
    crossbar's clipping. Convert `copy.deepcopy(model)` to keep the original.

    Args:
        model: Any `nn.Module`. Given a `Network`, the result is a new one with a copy of its edits, so that different
            layers can go on different chips.
        hardware: The chip, such as `ann.hardware.Crossbar()`.
        args: An example input: one tensor, or a tuple of positional arguments. The model runs on it to show its layers.
            It sets no range, and later calls may have other shapes.
        kwargs: The keyword arguments of that example call.
        only: Convert only these modules, with their descendants. It is a selector, as for `before`.
        skip: Leave these modules digital, with their descendants. Text may also name a parameter.
        strict: Raise instead of warning when a weight that is not excluded stays digital, now or in a later call.

    Returns:
        A `Network`, which is called like the model. Give its `parameters()` to the optimiser, as a chip may add some.

    Raises:
        TypeError: `hardware` is no description of a chip, or `model` is no module.
        GraphError: A selector matches nothing, no product is found, a layer is on a chip already, or `strict` is
            set and a weight stays digital.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(adc_bits=6), x, skip="2")
        >>> net(x).shape, net.source is model
        (torch.Size([16, 2]), True)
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
    included = None if only is None else select(only, planner.index, f"only={show(only)}", parameters=True)
    excluded = Selection() if skip is None else select(skip, planner.index, f"skip={show(skip)}", parameters=True)
    for name, selector, selection in ("only", only, included), ("skip", skip, excluded):
        for glob in selection.calls if selection is not None else ():
            trace, calls = planner.example_recording().trace, Selection(calls=(glob,))
            # An operation that keeps a weight digital may be named wherever it is, and before it has run.
            if not glob.endswith("#*") and not any(map(calls.includes, trace.root.walk())):
                apply_edits.matching_calls(planner, calls, f"{name}={show(selector)}", glob)
    planner.edit_list.add(conversion := Conversion(hardware, included, excluded, strict))
    planner.replan()
    plan = planner.example_plan()
    if not conversion.layers and not conversion.warned and not (plan.obstacle or plan.program.opacity.guards):
        where = "".join(f" with {k}={show(v)}" for k, v in (("only", only), ("skip", skip)) if v is not None)
        raise GraphError(
            f"convert{where} finds no product with a weight matrix. record(...).summary() lists the layers."
        )
    _finish(net, conversion)
    report_lost_weights(conversion)
    return net


def with_edit_list(model: nn.Module, edit_list: EditList, args: Any, kwargs: dict[str, Any] | None) -> Network:
    """A network with edits that were made for another instance of the model, and whose chips have no layers yet."""
    net = _recorded(model, edit_list, args, kwargs)
    planner_of(net).example_plan()
    for conversion in edit_list.of(Conversion):
        _finish(net, conversion)
    for layer in edit_list.layers():
        layer.late = True  # this example may reach layers that the other network never did
    planner_of(net).follow_training_flags()
    return net


def _finish(net: Network, conversion: Conversion) -> None:
    planner_of(net).follow_training_flags()
    if any(layer.product.parameter is None for layer in conversion.layers.values()):
        _compute_weights(net, conversion)
    conversion.is_made = True


def _compute_weights(net: Network, conversion: Conversion) -> None:
    """Run once without the chips, so that they can read the weights that the model computes."""
    planner = planner_of(net)
    assert planner.example is not None
    bare = EditList()
    bare.add(conversion)
    bare.recurrent = planner.edit_list.recurrent
    for edit in planner.edit_list.of(Replace):
        bare.add(edit)
    layers = conversion.layers.values()
    try:
        for layer in layers:
            layer.enabled = False
        with sandboxed(list(net.source.modules()), through_code=True), torch.no_grad(), recording_only():
            args, kwargs = copy_tree(planner.example.arguments(net.source))
            Network(net.source, bare, planner.example)(*args, **kwargs)
    finally:
        for layer in layers:
            layer.enabled = True


def converted_layers(net: nn.Module, only: Selector | None = None) -> list[MappedLayer]:
    """The layers on chips, in `net` or in the networks that it contains."""
    chosen = chosen_conversions(net, only)
    return [layer for _, conversion, selection in chosen for layer in conversion.chosen(selection, stand_ins=False)]


def chosen_conversions(
    net: nn.Module, only: Selector | None
) -> list[tuple[Planner, Conversion, LayerSelection | None]]:
    """The conversions in `net` or in the networks that it contains, with `only` as each network resolves it."""
    found = []
    for planner in (planner_of(module) for module in net.modules() if isinstance(module, Network)):
        what = f"only={show(only)}"
        planner.follow_model()
        chosen = None if only is None else select_layers(only, planner.current_index(), planner.known_layers(), what)
        found += [(planner, conversion, chosen) for conversion in planner.edit_list.of(Conversion)]
    return found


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
    matches = apply_edits.matching_edges(planner, planner.resolve(site), site)
    return {edge.node: value.shape for value, edge in matches if value.shape is not None}
