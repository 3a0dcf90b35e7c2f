"""A picture of how one layer lies on its crossbars, and of what they make of its weights."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import torch
from torch import nn

from analognn._wording import suggest
from analognn.graph import GraphError
from analognn.graph.introspect import display
from analognn.hardware.conductances.exchange import crossbar_layers
from analognn.hardware.crossbar.slices import unit_of_each_weight
from analognn.hardware.targets import matrix_for_the_chip
from analognn.hardware.tiles import Tiles, cut

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_BORDERS = 64  # more would hide the picture


def draw_tiles(net: nn.Module, layer: str) -> Figure:
    """Draw a layer's weights on their tiles, and the error with which the chip holds them at its seed and age.

    The error is that of the mapping, the devices, the wires and the drift compensation, without noise or converters.
    It is drawn along each weight's sign, so that a weight that has become weaker is negative.

    Args:
        net: A network with layers on a `Crossbar`, or a module that contains one.
        layer: The name of one, as in `net.summary()`.

    Returns:
        A matplotlib figure with two panels. It shows itself in a notebook, and has `savefig`.

    Raises:
        GraphError: There is no such layer.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(rows=2), x)
        >>> ann.analysis.draw_tiles(net, "0").savefig("tiles.png")
    """
    from analognn.analysis.drawing.figure import NotebookFigure

    layers = crossbar_layers(net, "draw_tiles", None)
    if layer not in layers:
        raise GraphError(f"draw_tiles found no crossbar {layer!r}. {suggest(layer, list(layers))}")
    module, product, matrix = layers[layer].module, layers[layer].product, matrix_for_the_chip(layers[layer])
    tiles = Tiles(product, cut(product.rows, module.hardware.rows))
    with torch.no_grad():
        (unit,) = unit_of_each_weight(module.mapping.scales(matrix, tiles), tiles)
        held = sum(part for part, _ in module.programmed(matrix, product).slices) / unit
        weights = matrix / unit
        error = held + module.mapping.recombination(*module.hardware.window)[1] - weights
        error = torch.where(weights < 0, -error, error).float().cpu()

    figure = NotebookFigure(figsize=(11, 5), layout="constrained")
    size = error.norm() / weights.norm().cpu()
    panels = {
        "Weight": (weights.float().cpu(), 1.0),
        f"Error along the weight's sign, {size:.1%} in all": (error, 3 * float(error.square().mean().sqrt()) or 1.0),
    }
    for axes, (title, (values, limit)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        image = axes.imshow(values.T.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        figure.colorbar(image, label="share of the column's largest weight")
        for draw, sizes in (axes.axhline, tiles.sizes), (axes.axvline, module.columns_of_tiles(product)):
            for edge in itertools.accumulate(sizes[:-1]) if len(sizes) <= _MAX_BORDERS else ():
                draw(edge - 0.5, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="column (each tile's drivers are on its left)")
    figure.axes[0].set_ylabel("row (each tile's ADCs are at its top)")
    figure.suptitle(f"{display(layer)}: {module.describe_tiles(product)}", parse_math=False)
    return figure
