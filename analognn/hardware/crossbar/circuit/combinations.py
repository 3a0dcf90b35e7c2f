"""The settings of a crossbar's circuit that do not fit together, and why."""

from __future__ import annotations

from typing import Any

from analognn.hardware.crossbar.circuit.adc_tables import MAX_BITS
from analognn.hardware.crossbar.circuit.bound_management import factors


def check_circuit(chip: Any) -> None:
    def refuse(names: str, reason: str) -> None:
        given = ", ".join(f"{name}={getattr(chip, name)!r:.200}" for name in names.split())
        raise ValueError(f"{type(chip).__name__}({given}): {reason}")

    bits, is_offset, (low, high) = chip.weight_bits, chip.mapping == "offset", chip.window
    if chip.wires and chip.ir_drop not in (0, 1):
        refuse("wires ir_drop", "wires take the place of the IR-drop formula. Leave ir_drop out, and set their ohms.")
    if chip.wires and chip.wires.topology == "B" and is_offset:
        refuse("wires mapping", 'topology B is about pairs of devices, and this mapping has none. Use topology="A".')
    if bits is not None and (each := cell_bits(bits, chip.slices, is_offset)) * (chip.slices - 1) >= bits:
        refuse("weight_bits slices", f"with {each} bits to a cell, a slice would be empty. Use {-(-bits // each)}.")
    if chip.on_off_ratio is not None and high / chip.on_off_ratio < low:
        refuse("on_off_ratio", f"the device's window allows at most {high / low:.6g}. Give that or less.")
    if chip.pass_bits is not None and chip.pass_bits >= chip.dac_bits:
        refuse(
            "dac_bits pass_bits", f"beside its sign, an input has {chip.dac_bits - 1} bits. A pass cannot have more."
        )
    if chip.bound_management and chip.accumulate == "digital":
        refuse(
            "bound_management accumulate",
            "halving an input only moves its bits to other passes, which clip as before. Raise out_bound instead.",
        )
    if chip.bound_management and len(factors(chip.dac_bits)) == 1:
        refuse("bound_management dac_bits", "so coarse an input cannot be halved. Give at least 4 bits.")
    if chip.bound_management and chip.adc_bits is not None and chip.adc_bits < 2:
        refuse("bound_management adc_bits", "every reading of this ADC is at one of its ends. Give at least 2 bits.")
    if chip.adc is not None:
        chip.adc.check_bits(chip.adc_bits)
        if chip.adc_bits > MAX_BITS:
            refuse("adc adc_bits", f"a table of thresholds has at most {MAX_BITS} bits. Give fewer, or adc=None.")


def cell_bits(weight_bits: int, slices: int, is_offset: bool) -> int:
    """As CrossSim has it. A pair keeps the sign in which of its devices is on, and so needs one bit less."""
    keeps_all = is_offset or (slices > 1 and weight_bits % slices == 0)
    return -(-(weight_bits if keeps_all else weight_bits - 1) // slices)
