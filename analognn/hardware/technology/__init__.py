"""The constants from which a chip's energy, time and area follow, and the formulas of its converters."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from analognn.hardware.description import Description, setting

_GPU_ENERGY = 2 * 400 / 624e12  # J for a multiply-add: an A100 at its peak gives 624 TOPS at 400 W


@dataclass(frozen=True)
class Technology(Description):
    """The circuits that a chip is built from, for `cost`. All values are in SI units: J, s, W, V, F, m and m².

    The defaults are bare components, and 3 to 19 times more efficient than measured chips. `hermes` and `neurram` add
    an overhead that was fitted to one. The converters and adders of a crossbar are ZigZag's, at 28 nm, and its cell and
    read pulse are NeuroSim's. The photonic devices are those of Lightening-Transformer and SimPhony. For another
    formula, subclass it and override a method such as `adc_energy`.

    Args:
        overhead_power: What each tile or photonic core draws beside its components, for as long as it works.
        supply: The supply voltage of a crossbar's converters and adders.
        feature_size: It sets the area of a memory cell, and is the process node for `adc_rate`.
        cell_area: That of one memory cell, in squares of the feature size.
        parallel_devices: The number of cells that share each simulated conductance. It acts on the area alone.
        read_voltage: The voltage on a row for a full-scale input.
        read_time: The length of one pass through an array.
        inputs: With "amplitude", a row's voltage follows its input. With "pulse_width", the length of its pulse does.
        clock_period: One step of a pulse's width.
        sign_phases: The number of reads into which each pass is split, by the signs of inputs and weights. Each has
            its own conversion.
        integration_time: For an array that weights the bits of an input by integrating longer: the time for each of
            the input's levels. It takes the place of the passes' time. None is an array that does not.
        columns_per_adc: The number of columns that one ADC converts in turn.
        sample_and_hold: Whether the array's next read overlaps the conversion of the last.
        dac_capacitance: What a DAC switches for each of its bits.
        adc_capacitance: What an ADC switches for each of its bits.
        adc_noise_capacitance: What it switches for each of 4**bits, to stay above thermal noise.
        adc_time_per_bit: An ADC's time for each bit.
        adc_time_per_row: What each row of the array adds to that.
        adc_setup_time: An ADC's time beside its bits.
        adc_rate: Conversions a second. If it is given, an ADC takes that time, and its energy and area follow the fit
            of Accelergy's ADC plug-in to published converters, at the node `feature_size`.
        adder_capacitance: What one bit of the digital sum switches.
        adder_area: The area of that bit.
        assumed_bits: What a converter is counted as if the chip gives it no bits.
        pulse_energy: That of one programming pulse to one device of a `PulsedCrossbar`, with its share of the lines.
            The default is our assumption, and no published figure: 1 V across 100 µS for 10 ns.
        pulse_time: The length of that pulse, which is our assumption too.
        symbol_rate: The input vectors that a photonic core takes in a second.
        assumed_light: What a photonic core's `power` is counted as if it is None.
        laser_efficiency: The light that a laser gives for each watt.
        modulator_energy: That of a Mach-Zehnder modulator for one symbol.
        modulator_loss_db: Its loss.
        mzi_loss_db: The loss of one MZI, in a mesh that has no `loss_db` of its own.
        heater_power: What holds a phase of π. 0 stands for MEMS shifters.
        ring_energy: What a ring modulator takes for one symbol.
        ring_power: What holds a ring at its resonance.
        ring_loss_db: A ring's loss on resonance.
        ring_passing_loss_db: Its loss for the other wavelengths.
        splitter_loss_db: The excess loss of one Y splitter.
        receiver_power: That of a balanced pair of detectors with their amplifier.
        digital_energy: The allowance for one digital multiply-add. The default is 8-bit arithmetic at 45 nm with no
            memory access, after Horowitz (ISSCC 2014), and was seen only second-hand.
        digital_rate: Digital multiply-adds a second. With None they take no time, and the result says so.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits.

    Example:
        >>> technology = ann.hardware.Technology(columns_per_adc=1, overhead_power=1e-3)
        >>> round(technology.adc_energy(8) / 1e-12, 4)  # in pJ
        0.7011
    """

    overhead_power: float = setting(0.0, at_least=0)
    supply: float = setting(0.9, above=0, below=50)
    feature_size: float = setting(28e-9, above=0, below=1e-4)
    cell_area: float = setting(48.0, above=0)
    parallel_devices: int = setting(1, at_least=1)
    read_voltage: float = setting(0.2, above=0, below=10)
    read_time: float = setting(10e-9, above=0, below=0.1)
    inputs: Literal["amplitude", "pulse_width"] = setting("amplitude")
    clock_period: float = setting(1e-9, above=0, below=0.1)
    sign_phases: int = setting(1, at_least=1)
    integration_time: float | None = setting(None, above=0, below=0.1)
    columns_per_adc: int = setting(8, at_least=1)
    sample_and_hold: bool = setting(False)
    dac_capacitance: float = setting(50e-15, at_least=0, below=1e-6)
    adc_capacitance: float = setting(100e-15, at_least=0, below=1e-6)
    adc_noise_capacitance: float = setting(1e-18, at_least=0, below=1e-6)
    adc_time_per_bit: float = setting(0.640e-9, at_least=0, below=0.1)
    adc_time_per_row: float = setting(0.00653e-9, at_least=0, below=1e-4)
    adc_setup_time: float = setting(0.0, at_least=0, below=0.1)
    adc_rate: float | None = setting(None, at_least=1000)
    adder_capacitance: float = setting(6.3e-15, at_least=0, below=1e-6)
    adder_area: float = setting(8.4732e-12, at_least=0, below=1e-6)
    assumed_bits: int = setting(8, at_least=1, at_most=24)
    pulse_energy: float = setting(1e-12, at_least=0, below=1e-3)
    pulse_time: float = setting(10e-9, at_least=0, below=0.1)
    symbol_rate: float = setting(5e9, at_least=1000)
    assumed_light: float = setting(1e-4, above=0)
    laser_efficiency: float = setting(0.2, above=0, at_most=1)
    modulator_energy: float = setting(0.45e-12, at_least=0, below=1e-6)
    modulator_loss_db: float = setting(1.2, at_least=0)
    mzi_loss_db: float = setting(0.99, at_least=0)
    heater_power: float = setting(30e-3, at_least=0, below=1)
    ring_energy: float = setting(0.042e-12, at_least=0, below=1e-6)
    ring_power: float = setting(1.2e-3, at_least=0, below=1)
    ring_loss_db: float = setting(0.95, at_least=0)
    ring_passing_loss_db: float = setting(0.1, at_least=0)
    splitter_loss_db: float = setting(0.1, at_least=0)
    receiver_power: float = setting(5.2e-3, at_least=0, below=1)
    digital_energy: float = setting(0.23e-12, above=0, below=1e-6)
    digital_rate: float | None = setting(None, at_least=1000)

    @classmethod
    def hermes(cls, **settings: Any) -> Self:
        """Make the circuits of HERMES (Le Gallo et al., Nature Electronics 6, 680, 2023), for `Crossbar.hermes()`.

        Its pulse-width inputs, four devices to a weight and an ADC for each column were seen only second-hand. The
        overhead is fitted to its 9.76 TOPS/W with one read phase, for tiles of 256 x 256. `sign_phases=4` is its other
        mode. Digital work is counted as on a whole GPU, an A100, whose figure is second-hand too.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        core = cls(feature_size=14e-9, parallel_devices=2, inputs="pulse_width", columns_per_adc=1)
        return core.replace(**{"overhead_power": 78.97e-3, "digital_energy": _GPU_ENERGY} | settings)

    @classmethod
    def neurram(cls, **settings: Any) -> Self:
        """Make the circuits of NeuRRAM (Wan et al., Nature 608, 504, 2022), as CiMLoop models them.

        They suit a `Crossbar(rows=128, cols=256, pass_bits=1)` with devices of 1 to 4 µS. The overhead is fitted to the
        chip's six measured modes. Digital work is counted as for `hermes`.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        core = cls(supply=1.8, feature_size=130e-9, read_voltage=0.5, columns_per_adc=1, integration_time=270e-9)
        core = core.replace(adc_time_per_bit=300e-9, adc_time_per_row=0.0, adc_setup_time=300e-9)
        return core.replace(**{"overhead_power": 0.642e-3, "digital_energy": _GPU_ENERGY} | settings)

    @property
    def cell_size(self) -> float:
        """The area of the cells that hold one simulated conductance."""
        return self.parallel_devices * self.cell_area * self.feature_size**2

    def dac_energy(self, bits: int) -> float:
        """The energy with which a crossbar's DAC drives one row in one pass. One bit needs only a switch."""
        return 0.0 if bits == 1 else self.dac_capacitance * bits * self.supply**2

    def adc_energy(self, bits: int) -> float:
        """The energy of one conversion in a crossbar's ADC."""
        if self.adc_rate is None:
            return (self.adc_capacitance * bits + self.adc_noise_capacitance * 4**bits) * self.supply**2
        bits = max(bits, 4)  # the fit begins here
        merit_db = min(213.780669 - 2.871903 * math.log(self.adc_rate), 128.306829 + 3.220512 * bits)
        scale = math.exp(24.579419) * (self.feature_size / 1e-9) ** 1.880037 * bits**-2.829126
        return 0.5e-12 * 10 ** ((6.0206 * bits + 1.7609 - merit_db) / 10) * scale

    def adc_time(self, bits: int, rows: int) -> float:
        """The time of that conversion, on a column of so many rows."""
        if self.adc_rate is not None:
            return 1 / self.adc_rate
        return bits * (self.adc_time_per_bit + self.adc_time_per_row * rows) + self.adc_setup_time

    def adc_area(self, bits: int) -> float:
        """The area of that ADC. Without `adc_rate`, it is for 28 nm whatever the `feature_size`."""
        if self.adc_rate is None:
            return 0.0 if bits == 1 else 1e-12 * 2**bits * 10 ** (1.206 - 0.0369 * bits)
        scale = math.exp(1.346192) * (self.feature_size / 1e-9) ** 0.993279 * self.adc_rate**0.180715
        return 1e-12 * scale * (self.adc_energy(bits) / 1e-12) ** 0.299124

    def fast_dac_energy(self, bits: int) -> float:
        """The energy of one sample from a photonic core's DAC, scaled from an 8-bit one of 50 mW at 14 GS/s."""
        return 50e-3 / 14e9 * (2**bits / bits) / 32

    def fast_adc_energy(self, bits: int) -> float:
        """The energy of one sample in a photonic core's ADC, scaled from an 8-bit one of 14.8 mW at 10 GS/s."""
        return 14.8e-3 / 10e9 * bits / 8
