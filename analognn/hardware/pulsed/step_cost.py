"""What a pulsed layer costs: its forward product, and what a training step adds. Its tiles have a crossbar's parts."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch

from analognn.hardware.crossbar import Crossbar
from analognn.hardware.crossbar.circuit.tile_cost import power_shares, tile_estimate
from analognn.hardware.crossbar.devices import PCM
from analognn.hardware.crossbar.part import TileWork
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse, StepUse, digital_work


def forward_cost(layer: Any, use: LayerUse, technology: Technology) -> Estimate:
    """Each weight is a pair of conductances, with the top of their window at the device's bound."""
    chip, wiring, (groups, outputs, rows) = layer.hardware, layer.wiring, layer.shape
    low, high = (chip.ageing or PCM()).window
    totals = torch.zeros(groups, len(wiring.rows), 2, dtype=torch.float64, device="cpu")  # vectors, and load in µS
    if use.attempts:
        held, gain = layer.programmed(use.matrix, use.product)
        sizes = held.abs().reshape(groups, outputs, rows) / (gain * max(map(abs, chip.device.bounds)))
    for x, limit, repeated, array in use.attempts:
        pairs = 2 * low + (high - low) * sizes.narrow(1, *wiring.outputs[array]).narrow(2, *wiring.rows[array])
        shares = power_shares([x / limit], technology).reshape(groups, -1, x.shape[-1])
        given = torch.ones_like(shares[..., 0]) if repeated is None else repeated[array].reshape(groups, -1)
        load = (shares * pairs.sum(1, keepdim=True)).sum(2) * given
        totals[:, array] += torch.stack([one.sum(1, dtype=torch.float64) for one in (given, load)], 1).cpu()
    works = [
        TileWork(block.rows, block.outputs, 2, vectors, 1, 1e-6 * load)
        for block, (vectors, load) in zip(layer.memory.blocks, totals.flatten(0, 1).tolist(), strict=True)
    ]
    notes = [
        f"a weight is counted as a pair of devices of {low:g} to {high:g} µS",
        "finding each vector's range is left out",
    ]
    if getattr(chip.update, "gamma", 0):
        notes.append("the fast array's share in the products is counted as if the weights' own devices held it")
    if not layer.memory.counters.steps:
        notes.append("no training step has been made, so the cost of one is not known")
    return _tiles(chip, False, works, technology) + Estimate(notes=tuple(notes))


def step_cost(layer: Any, use: StepUse, technology: Technology) -> Estimate | None:
    """The backward product and the update. The pulses are the mean of those that the layer has counted so far."""
    chip, counters, blocks = layer.hardware, layer.memory.counters, layer.memory.blocks
    if not counters.steps and any(one.requires_grad for one in use.product.sources):
        return None
    backward = Estimate()
    if use.vectors_back:
        works = [TileWork(block.outputs, block.rows, 0, use.vectors_back, 1, 0.0) for block in blocks]
        heat = use.forward.energy["array"] * use.vectors_back / use.vectors
        note = "the backward product is counted as heating the array as much as the forward one"
        backward = _tiles(chip, True, works, technology) + Estimate({"array": heat}, notes=(note,))
    update = Estimate()
    if counters.steps and any(one.requires_grad for one in use.product.sources):
        update = (_by_trains if counters.samples else _by_counts)(layer, use, technology)
    return _named("backward", backward) + update


def _by_trains(layer: Any, use: StepUse, technology: Technology) -> Estimate:
    """Each vector fires its trains at all tiles at once. A transfer reads one line of the fast array, and fires too."""
    chip, counters, blocks = layer.hardware, layer.memory.counters, layer.memory.blocks
    share = use.vectors / counters.samples
    transfers, train = share * counters.transfers, chip.update.max_pulses * technology.pulse_time
    pulses = _pulses(
        share * (counters.pulses + counters.fast_pulses), (use.vectors + transfers) * train, layer, technology
    )
    if "fast" not in chip.update.hidden:
        return pulses
    reads = _tiles(chip, False, [TileWork(1, block.outputs, 0, transfers, 1, 0.0) for block in blocks], technology)
    cells = 2 * sum(block.rows * block.outputs for block in blocks) * technology.cell_size
    buffered = transfers * sum(block.outputs for block in blocks) * (len(chip.update.hidden) - 1)
    note = "the fast array shares the weights' converters, and its heat in a transfer is left out"
    transfer = _named("transfer", Estimate(reads.energy, reads.time, cells, notes=(note,)))
    return pulses + transfer + digital_work(buffered, technology)


def _by_counts(layer: Any, use: StepUse, technology: Technology) -> Estimate:
    """Mixed precision computes the gradient digitally, and sends its pulses one after another."""
    counters, product = layer.memory.counters, use.product
    count = counters.pulses / counters.steps
    gradient = digital_work(use.vectors * product.rows * product.outputs, technology)
    note = "a step has the mean number of pulses so far, whatever its batch, so a smaller one has more for each sample"
    return _pulses(count, count * technology.pulse_time, layer, technology) + gradient + Estimate(notes=(note,))


def _pulses(count: float, time: float, layer: Any, technology: Technology) -> Estimate:
    note = (
        f"a pulse is counted as {technology.pulse_energy:g} J and {technology.pulse_time:g} s, which are assumptions "
        "and no published figures"
    )
    idle = Estimate(time=time).with_overhead(technology).copies(len(layer.memory.blocks))
    return idle + Estimate({"pulses": count * technology.pulse_energy}, notes=(note,))


def _tiles(chip: Any, backward: bool, works: list[TileWork], technology: Technology) -> Estimate:
    periphery = chip.periphery(backward)
    like = Crossbar.ideal(dac_bits=periphery.dac_bits, adc_bits=periphery.adc_bits)
    applying, read_out = (like.build_coding(), like.build_array()), like.build_read_out()
    estimates = (tile_estimate(applying, read_out, work, (chip.rows, chip.cols), technology) for work in works)
    return reduce(Estimate.beside, estimates)


def _named(name: str, estimate: Estimate) -> Estimate:
    """As one component, on tiles that are counted already."""
    own = {key: value for key, value in estimate.energy.items() if key != "overhead"}
    energy = ({name: sum(own.values())} if own else {}) | {
        key: estimate.energy[key] for key in estimate.energy.keys() - own
    }
    return Estimate(energy, estimate.time, estimate.area, notes=estimate.notes)
