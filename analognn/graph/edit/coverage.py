"""Telling the user of each weight that a conversion covers, and that has stayed digital or is lost on the chip."""

from __future__ import annotations

from collections.abc import Iterable

from analognn._torch_private import children_by_name
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import EditList
from analognn.graph.errors import GraphError, display, warn
from analognn.graph.model.index import ModelIndex, within
from analognn.graph.recording.op_mode import layer_name
from analognn.graph.recording.trace import DigitalUse

LOST_WEIGHTS = "Most weights round to zero"  # how that warning starts
_MOST = 0.9  # PyTorch's start for 784 inputs loses 87% on the default signal chain, and trains well


def report_lost_weights(conversion: Conversion) -> None:
    layers = (layer for layer in conversion.layers.values() if hasattr(layer.module, "share_lost"))
    shares = {layer.name: layer.module.share_lost(layer.product) for layer in layers}  # type: ignore[operator]
    if lost := [f'{share:.0%} in "{display(name)}"' for name, share in shares.items() if share > _MOST]:
        more = f", and over {_MOST:.0%} in {len(lost) - 3} more layers" if len(lost) > 3 else ""
        warn(
            f"{LOST_WEIGHTS} on this {type(conversion.hardware).__name__}: {', '.join(lost[:3])}{more}. The network "
            "may stay at chance. Start from larger weights, as ann.experiment.fit does by itself, or use a chip with "
            "gains (autorange=True) or a higher precision."
        )


def report_digital_uses(edit_list: EditList, index: ModelIndex, uses: Iterable[DigitalUse]) -> None:
    """Warn once of each, or raise every time for a strict conversion."""
    for use in uses:
        for conversion in edit_list.of(Conversion):
            key = use.parameter or f"{use.operation.path}/"
            if key in conversion.warned or not _is_wanted(conversion, use):
                continue
            if use.kind == "exported" and _feeds_a_chip(edit_list, index, use.parameter):
                continue
            message = _message(use, _advice(edit_list, index, use))
            if conversion.strict:
                raise GraphError(message)
            conversion.warned.add(key)
            warn(message)


def _is_wanted(conversion: Conversion, use: DigitalUse) -> bool:
    frame, parameter = use.operation, use.parameter or ""
    covered = conversion.covers(frame.parent.path if frame.parent else "", frame) or bool(
        parameter and conversion.covers(parameter, frame)
    )
    return (
        covered
        and not conversion.skips(frame.parent.path if frame.parent else "", frame)
        and not (parameter and conversion.skips(parameter))
    )


def _feeds_a_chip(edit_list: EditList, index: ModelIndex, parameter: str | None) -> bool:
    owners = {owner for held in index.held if parameter in held.names for owner in held.owners}
    return any(owners.intersection(layer.product.storage.sources) for layer in edit_list.layers())


def _advice(edit_list: EditList, index: ModelIndex, use: DigitalUse) -> str:
    """The widest name for `skip` that takes nothing else off the chip."""
    if use.parameter is None or _feeds_a_chip(edit_list, index, use.parameter):
        return f"{use.operation.path}#*"
    path = layer_name(use.parameter)[1]
    is_alone = path in index.modules and not children_by_name(index.modules[path])
    return (
        path
        if path and is_alone and not any(within(layer.path, path) for layer in edit_list.layers())
        else use.parameter
    )


def _message(use: DigitalUse, skip: str) -> str:
    where = display(use.operation.parent.path if use.operation.parent else "")
    otherwise = f'or pass skip="{skip}" if digital is what you mean.'
    match use.kind:
        case "unregistered":
            return (
                f'"{where}" uses a weight matrix that is not registered with the model, so it stays digital. Keep '
                f"layers in an nn.ModuleList, and not in a plain list, {otherwise}"
            )
        case "argument":
            return (
                f'The weight of {use.label} in "{where}" stays digital: it is an argument, and no parameter. To run '
                f"other weights on the chip, call torch.func.functional_call(net, weights, x), {otherwise}"
            )
        case "activation":
            return (
                f'The weight of {use.label} in "{where}" stays digital: it is computed from the data, so no chip can '
                f"be programmed with it. Make it a parameter, {otherwise}"
            )
        case "late":
            return (
                f'The product of "{use.parameter}" with a buffer in "{where}" ran digitally in this call, and is on '
                "the chip from the next. Give convert an example that takes this path."
            )
    return (
        f'The weight "{use.parameter}" stays digital: it is used in {use.label}, where convert finds no plain matrix '
        f"product. Write that as F.linear or a convolution, {otherwise}"
    )
