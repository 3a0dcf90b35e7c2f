"""The cost of one use of a crossbar's layer: its parts are asked for each of its tiles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from analognn.hardware.crossbar.circuit.tile_cost import loads, power_shares, tile_estimate
from analognn.hardware.crossbar.part import Part, TileWork
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse
from analognn.hardware.tiles import Tiles, cut


def layer_cost(layer: Any, use: LayerUse, columns: Sequence[int], technology: Technology) -> Estimate:
    """`columns` are the outputs of each array. All tiles work side by side."""
    chip, product = layer.hardware, use.product
    tiles = Tiles(product, cut(product.rows, chip.rows))
    totals, conversions = torch.zeros(2, len(tiles.sizes), len(columns), dtype=torch.float64, device="cpu"), 1
    for x, limit, repeated, _ in use.attempts:
        conductances = layer.programmed(layer.weights_to_map(use.matrix, product), product).row_conductances
        passes = layer.coding.passes(x, limit)
        shares = power_shares([drive for one in passes for drive in layer.coding.drives(*one)], technology)
        totals, conversions = totals + loads(shares, conductances, tiles, columns, repeated), len(passes)
    devices = len(layer.mapping.to_conductances(torch.zeros(1, 1), *chip.window))
    estimates, applying = [], (layer.range, layer.coding, layer.mapping, layer.array)
    for (rows, outputs), (vectors, load) in zip(
        itertools.product(tiles.sizes, columns), totals.flatten(1).T.tolist(), strict=True
    ):
        work = TileWork(rows, outputs, devices, vectors, conversions, 1e-6 * load)
        estimates.append(tile_estimate(applying, layer.read_out, work, (chip.rows, chip.cols), technology))
    return reduce(Estimate.beside, estimates) + Estimate(notes=_notes(layer))


def _notes(layer: Any) -> tuple[str, ...]:
    parts = layer.range, layer.coding, layer.mapping, layer.array, layer.read_out
    notes = [f"{type(part).__name__} has no cost of its own, and is counted as the standard part" for part in parts]
    notes = [note for note, part in zip(notes, parts, strict=True) if _inherits_its_cost(part)]
    if layer.has_input_range is False:
        notes.append("the input range is unset, so each input is counted as scaled to fit; call calibrate")
    if layer.takes_headroom:
        notes.append("finding the range of each input vector is left out")
    if layer.hardware.wires is not None:
        notes.append("the array's energy is that with perfect wires, and so an upper bound")
    if layer.hardware.mapping == "offset":
        notes.append("the digital subtraction of the offset is left out")
    return tuple(notes)


def _inherits_its_cost(part: Part) -> bool:
    return type(part).__module__.partition(".")[0] != "analognn" and type(part).cost.__module__.startswith("analognn.")
