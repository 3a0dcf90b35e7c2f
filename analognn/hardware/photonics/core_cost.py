"""What the photonic cores cost. Nearly all of it is power, which flows for one symbol with each input vector.

The devices' figures are those of Lightening-Transformer and SimPhony.
"""

from __future__ import annotations

import math
from typing import Any

from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, converter_bits

# Areas, in m². A receiver is a pair of detectors, their amplifier and an ADC.
_LASER, _DAC, _RECEIVER = 120_000e-12, 11_000e-12, 2_980e-12
_MZI, _MODULATOR, _RING = 18_000e-12, 5_200e-12, 14.66e-6 * 9.66e-6
_FAST_BITS = 8  # the most that the converters' rules are meant for


def mesh_cost(chip: Any, phase: float, symbols: int, quadratures: int, technology: Technology) -> Estimate:
    """One block, whose shifters hold `phase` radians in all. A complex layer has two `quadratures`."""
    size, each = chip.size, chip.loss_db or technology.mzi_loss_db
    # The laser makes up for all the loss but that which the simulation lets reach the detectors.
    loss = technology.modulator_loss_db + each * (2 * size + 1) - chip.path_loss_db
    ports = size * quadratures
    powers = {
        "modulators": ports * technology.symbol_rate * technology.modulator_energy,
        "holding": technology.heater_power * phase / math.pi,
    }
    area = _MZI * size * (size - 1) + _MODULATOR * (size + ports)
    light = size * (_gain(loss) + 1)  # the 1 is the local oscillator
    return _core(chip, ports, ports, light, powers, symbols, technology) + Estimate(area=area, capacity=size**2)


def ring_cost(chip: Any, rows: int, outputs: int, symbols: int, technology: Technology) -> Estimate:
    """One set of `rows` wavelengths, which is split among the banks of all `outputs`."""
    passing = technology.ring_loss_db + technology.ring_passing_loss_db * (rows - 1)
    loss = 2 * passing + technology.splitter_loss_db * math.ceil(math.log2(outputs))
    powers = {
        "modulators": rows * (technology.symbol_rate * technology.ring_energy + technology.ring_power),
        "holding": rows * outputs * technology.ring_power,
    }
    core = _core(chip, rows, outputs, rows * outputs * _gain(loss), powers, symbols, technology)
    return core + Estimate(area=_RING * rows * (outputs + 1), capacity=chip.size * outputs)


def _core(
    chip: Any, inputs: int, outputs: int, light: float, own: dict[str, float], symbols: int, technology: Technology
) -> Estimate:
    """With the laser and the converters. `light` is in units of the chip's `power`."""
    dac_bits, dac_notes = converter_bits(chip.dac_bits, "dac_bits", technology)
    adc_bits, adc_notes = converter_bits(chip.adc_bits, "adc_bits", technology)
    notes = [*dac_notes, *adc_notes]
    if chip.power is None:
        notes.append(f"power is off, and is counted as {technology.assumed_light:g} W")
    if max(dac_bits, adc_bits) > _FAST_BITS:
        notes.append(f"the rules for fast converters are meant for at most {_FAST_BITS} bits")
    if technology.overhead_power:
        notes.append("each core has the overhead; those of the presets were fitted to crossbars, and not to such cores")
    rate = technology.symbol_rate
    powers = {
        "laser": light * (chip.power or technology.assumed_light) / technology.laser_efficiency,
        "DAC": inputs * rate * technology.fast_dac_energy(dac_bits),
        **own,
        "detectors": outputs * technology.receiver_power,
        "ADC": outputs * rate * technology.fast_adc_energy(adc_bits),
    }
    energy = {name: power * symbols / rate for name, power in powers.items()}
    area = _LASER + _DAC * inputs + _RECEIVER * outputs
    return Estimate(energy, symbols / rate, area, tiles=1, notes=tuple(notes)).with_overhead(technology)


def _gain(loss_db: float) -> float:
    """A large mesh needs more light than a float can hold."""
    return 10 ** (loss_db / 10) if loss_db < 3000 else math.inf
