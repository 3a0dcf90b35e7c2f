"""Reading the conductances of a network's crossbars, and putting measured ones in their place."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analognn._wording import suggest
from analognn.graph import GraphError
from analognn.graph.introspect import display
from analognn.hardware.conductances.files import Conductances, read_measured
from analognn.hardware.crossbar.circuit.measured import Measured, purpose
from analognn.hardware.crossbar.layer import CrossbarLayer
from analognn.hardware.crossbar.programming import array_columns, present, targets_of
from analognn.hardware.targets import layers_by_name, matrix_for_the_chip
from analognn.hardware.tiles import Tiles, cut

_OTHER_UNIT = 30  # measured values whose mean is this many times more, or less, than the targets'


def read_conductances(net: nn.Module, only: Any = None) -> Conductances:
    """Read what the devices of each crossbar should hold, and what they hold at the chip's present seed and age.

    They are for the trained weights, after `adapt` and before `param` splices.

    Args:
        net: A network with layers on a `Crossbar`, or a module that contains one.
        only: Modules with their descendants, as for `ann.before`, or the name of a layer. None means all layers.

    Returns:
        A dict from each layer's name to a list of its tiles, with a method `save`. A tile is a dict. Its "target" and
        "present" are `[planes, rows, columns]` in µS. A plane holds one device of each weight: the positive and then
        the negative one of each slice, lowest slice first. "scale" is each column's largest weight, "range" the layer's
        input range or None, and "first_row" and "first_column" place the tile in the layer's matrix.

    Raises:
        GraphError: No layer on a crossbar is selected.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.read_conductances(net)["0"][0]["target"].shape
        torch.Size([2, 4, 8])
    """
    layers = crossbar_layers(net, "read_conductances", only)
    for layer in layers.values():
        if layer.module.measured is not None:
            layer.module.measured.check(layer.name, layer.module.hardware, matrix_for_the_chip(layer))
    return Conductances({name: _tiles_of(layer) for name, layer in layers.items()})


def write_conductances(
    net: nn.Module, values: Mapping[str, Sequence[Any]] | str | os.PathLike[str], *, decimal: str | None = None
) -> None:
    """Put measured conductances in the place of the simulated ones. If any is refused, nothing changes.

    Evaluation then uses them, with the chip's wires, noise and converters. They are in the `state_dict`, and last until
    `program`. If the weights or their mapping change meanwhile, evaluation raises. They count as measured at the chip's
    present age. For those of an old chip, call `drift` first, or there is no drift compensation.

    Args:
        net: A network with layers on a `Crossbar`, or a module that contains one.
        values: What `read_conductances` gave, with each tile's "present" replaced; or the path of what its `save`
            wrote, with those entries or files replaced. A layer that is left out, a tile that is None, a missing file
            and a device that is NaN all stay as they are.
        decimal: The decimal mark of CSV files, "." or ",". It is needed only where a file does not show which it uses.

    Raises:
        ValueError: A layer is unknown; a shape is wrong; a value is negative, infinite or plainly in another unit; the
            tile's "target" is that of other weights; or a file cannot be understood.
        TypeError: `values` is no dict and no path.
        OSError: A file cannot be opened.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> values = ann.hardware.read_conductances(net)
        >>> values["0"][0]["present"][:, 3, 5] = 0.0  # a pair that turned out to be open
        >>> ann.hardware.write_conductances(net, values)
    """
    layers = crossbar_layers(net, "write_conductances", None)
    if isinstance(values, str | os.PathLike):
        values = read_measured(values, {name: _shapes(layer) for name, layer in layers.items()}, decimal)
    if not isinstance(values, Mapping):
        raise TypeError(
            f"write_conductances got a {type(values).__name__}. Give what read_conductances gave, or a path."
        )
    changes = []
    for name, tiles in values.items():
        if name not in layers:
            raise GraphError(f"write_conductances found no crossbar {name!r}. {suggest(name, list(layers))}")
        changes.append((layers[name], _measured(layers[name], tiles)))
    for layer, measured in changes:
        layer.module.hold(measured, layer.product)


def crossbar_layers(net: nn.Module, caller: str, only: Any) -> dict[str, Any]:
    found = {n: one for n, one in layers_by_name(net, caller, only).items() if isinstance(one.module, CrossbarLayer)}
    if not found:
        among = "" if only is None else f" among {only!r}"
        raise GraphError(
            f"{caller} found no layer on a Crossbar{among}. For a photonic core, use read_phases. What a "
            "PulsedCrossbar holds is in the model's own weights."
        )
    return found


def _tiling(layer: Any) -> tuple[Tiles, tuple[int, ...]]:
    tiles = Tiles(layer.product, cut(layer.product.rows, layer.module.hardware.rows))
    return tiles, array_columns(layer.module.hardware, layer.product)


def _shapes(layer: Any) -> list[tuple[int, int, int]]:
    module, (tiles, columns) = layer.module, _tiling(layer)
    planes = len(module.mapping.to_conductances(torch.zeros(1, 1), *module.hardware.window))
    return [(planes, *sides) for sides in itertools.product(tiles.sizes, columns)]


@torch.no_grad()
def _tiles_of(layer: Any, with_present: bool = True) -> list[dict[str, Any]]:
    module, matrix, (tiles, columns), found = layer.module, matrix_for_the_chip(layer), _tiling(layer), []
    scales, age, limit = (
        module.mapping.scales(matrix, tiles),
        module.present_age(layer.product),
        module.read_input_range(),
    )
    for index, (tile, start) in enumerate(tiles.placed(matrix)):
        planes = {"target": targets_of(module, tile / scales[:, index, None], columns)}
        if with_present:
            planes["present"] = present(module, planes["target"], index, start, age)
        for first, size in zip(itertools.accumulate(columns, initial=0), columns, strict=False):
            parts = {key: one.narrow(1, first, size).mT * module.hardware.microsiemens for key, one in planes.items()}
            parts["scale"] = scales[first : first + size, index].clone()
            tensors = {key: one.cpu().contiguous() for key, one in parts.items()}
            found.append(tensors | {"range": limit, "first_row": start, "first_column": first})
    return found


def _measured(layer: Any, given: Sequence[Any]) -> Measured:
    own, module, name = _tiles_of(layer, with_present=False), layer.module, display(layer.name)
    if not isinstance(given, list | tuple) or len(given) != len(own):
        found = f"{len(given)} tiles" if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise ValueError(f'"{name}" got {found}. Give a list of its {len(own)}, with None for those that stay.')
    now, like = purpose(module.hardware, matrix_for_the_chip(layer)), own[0]["target"]
    if module.measured is not None and module.measured.written_for == now:
        planes = module.measured.planes.clone()
    else:
        planes = like.new_full((len(like), layer.product.outputs, layer.product.rows), torch.nan)
    top = module.hardware.window[1] * module.hardware.microsiemens
    for number, (tile, ours) in enumerate(zip(given, own, strict=True)):
        if tile is not None:
            values = _checked(f'Tile {number} of "{name}"', tile, ours["target"], top).mT
            part = planes.narrow(1, ours["first_column"], values.shape[1]).narrow(2, ours["first_row"], values.shape[2])
            part.copy_(torch.where(values.isnan(), part, values))
    return Measured(planes, now)


def _checked(label: str, tile: Any, target: Tensor, top: float) -> Tensor:
    if not isinstance(tile, Mapping) or "present" not in tile:
        raise ValueError(f'{label} has no entry "present". Give a dict with the measured conductances under that name.')
    given = {key: torch.as_tensor(tile[key]).detach().to(target) for key in ("present", "target") if key in tile}
    for key, one in given.items():
        if one.shape != target.shape:
            raise ValueError(
                f'{label} got a "{key}" of shape {tuple(one.shape)}. Give {tuple(target.shape)}: planes, rows, columns.'
            )
    if "target" in given and ((given["target"] - target).abs() > 0.002 * top).any():
        raise ValueError(
            f'{label} has another "target" than the one that came with these values, so they were measured for other '
            "weights or settings. Load the network that they were read from."
        )
    values = given["present"]
    if len(wrong := ((values < 0) | values.isinf()).nonzero()):
        plane, row, column = wrong[0].tolist()
        raise ValueError(
            f"{label} got {values[plane, row, column]:g} µS in plane {plane}, row {row}, column {column}. "
            "A conductance is finite and at least 0. Write 0 for one that is below the noise."
        )
    mean, wanted = (float(one[~values.isnan()].mean()) for one in (values, target))
    if (0 < mean < wanted / _OTHER_UNIT and float(values.nan_to_num().max()) < top / 300) or mean > _OTHER_UNIT * top:
        raise ValueError(f"{label} got a mean of {mean:.3g}, where its targets have {wanted:.3g} µS. Give µS.")
    return values
