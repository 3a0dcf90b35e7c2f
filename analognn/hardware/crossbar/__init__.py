"""The description of a crossbar chip."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any, Literal, Self

from torch import nn

from analognn.graph import Product
from analognn.hardware.crossbar.array import CrossbarArray
from analognn.hardware.crossbar.circuit.adc_tables import TableADC
from analognn.hardware.crossbar.circuit.combinations import check_circuit
from analognn.hardware.crossbar.circuit.wires import Wires
from analognn.hardware.crossbar.devices import PCM, Device
from analognn.hardware.crossbar.input_coding import InputCoding
from analognn.hardware.crossbar.input_range import InputRange
from analognn.hardware.crossbar.layer import CrossbarLayer
from analognn.hardware.crossbar.mapping import WeightMapping
from analognn.hardware.crossbar.read_out import ReadOut, without_saturation
from analognn.hardware.crossbar.update_rule import UpdateRule
from analognn.hardware.description import Description, setting


@dataclass(frozen=True)
class Crossbar(Description):
    """A chip that multiplies in arrays of memory devices, to give to `ann.convert`.

    A weight matrix is cut into tiles, and each weight is held as the conductance of devices. A DAC (digital-to-analog
    converter) turns each input into the voltage on a row, the currents add up along each column, and an ADC
    (analog-to-digital converter) reads each sum. The defaults are the standard tile of Rasch et al. (Nat. Commun.,
    2023), with aihwkit's constants.

    Bounds and noises are in a tile's units, where the input range and each output's largest weight are 1. None, or 0
    for the size of a noise, turns an effect off. To swap a part, subclass it and override one of the `build_*` methods.

    Args:
        rows: The most inputs of a tile. None is no limit.
        cols: The most outputs of a tile. They share their rows' wires, and a drift compensation.
        dac_bits: Inputs are clipped to their range, and rounded to 2**dac_bits - 1 levels.
        adc_bits: A tile's sums are rounded to 2**adc_bits - 1 levels within `out_bound`.
        out_bound: A tile's sums saturate here, in the tile's units.
        out_noise: Standard deviation of the noise on each sum, in the tile's units.
        read_noise: Standard deviation of each device's short-term noise at full scale, in the tile's units.
        ir_drop: The wires' resistance, as a multiple of 0.35 Ω between rows. The voltage that is lost along them
            weakens each sum.
        train_noise: Standard deviation of the noise on the weights in training, in the tile's units.
        clip_sigma: How weights are bounded after each training step. "auto" keeps a step from pushing them past about
            3.5 standard deviations, and cuts none that were larger already. A number clips all to that many standard
            deviations of their layer.
        device: What the weights are written to in evaluation, such as `PCM()`.
        drift_compensation: Whether each tile's output is rescaled to the strength that it had when new.
        stuck_off: The share of devices that stay at the lowest conductance.
        stuck_on: The share of devices that stay at the highest.
        learn_range: Whether the optimiser adjusts each layer's input range.
        train_age: Training prepares for every age up to this many seconds, if the device drifts.
        input_range: "static" gives each layer one range, which training or `calibrate` sets. With "per_vector", each
            input vector is scaled by its own largest magnitude, which the chip must then find as it runs.
        wires: The exact resistor network of each array, such as `Wires()`. It takes the place of `ir_drop`.
        weight_bits: Weights are rounded to 2**weight_bits - 1 levels, which the devices hold as conductance levels.
        slices: The number of parts into which a weight's bits are cut. Each has its own arrays and ADCs.
        mapping: "differential" writes a weight to a pair of devices. "offset" writes it to one, with zero in the middle
            of its window, and subtracts that offset digitally.
        on_off_ratio: The highest conductance over the lowest that is written. None is the device's whole window.
        pass_bits: An input is applied so many bits at a time. None applies it whole.
        accumulate: With "analog", the passes are added up before the ADC. With "digital", each is converted.
        bound_management: Whether an input vector that saturates an array's ADC is halved and applied again.
        adc: An ADC with uneven thresholds, such as `SARADC()` or a `MeasuredADC`. None has even ones.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits, or needs another that is off.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(rows=256, adc_bits=6, device=ann.hardware.ReRAM()), x)
        >>> torch.equal(ann.convert(model, ann.hardware.Crossbar.ideal(), x)(x), model(x))
        True
    """

    rows: int | None = setting(512, at_least=1)
    cols: int | None = setting(None, at_least=1)
    dac_bits: int | None = setting(8, off=None, at_least=1, at_most=24)
    adc_bits: int | None = setting(8, off=None, at_least=1, at_most=24, needs=("out_bound",))
    out_bound: float | None = setting(10.0, off=None, above=0)
    out_noise: float = setting(0.04, off=0.0, at_least=0)
    read_noise: float = setting(0.0175, off=0.0, at_least=0)
    ir_drop: float = setting(1.0, off=0.0, at_least=0)
    train_noise: float = setting(0.05, off=0.0, at_least=0, role="recipe")
    clip_sigma: float | Literal["auto"] | None = setting("auto", off=None, above=0, role="recipe")
    device: Device | None = setting(PCM(), off=None)  # noqa: RUF009
    drift_compensation: bool = setting(True, off=False, brings=("device",), role="remedy")
    stuck_off: float = setting(0.0, off=0.0, at_least=0, at_most=1)
    stuck_on: float = setting(0.0, off=0.0, at_least=0, at_most=1)
    learn_range: bool = setting(True, idle=(False,), acts_through=("dac_bits",), role="recipe")
    train_age: float | None = setting(31_536_000.0, off=None, above=0, brings=("device",), role="recipe")
    input_range: Literal["static", "per_vector"] = setting(
        "static", idle=("static",), acts_through=("dac_bits", "adc_bits", "out_bound", "out_noise", "ir_drop")
    )
    wires: Wires | None = setting(None, off=None)  # noqa: RUF009
    weight_bits: int | None = setting(None, off=None, at_least=2, at_most=24)
    slices: int = setting(1, off=1, at_least=1, needs=("weight_bits",), role="remedy")
    mapping: Literal["differential", "offset"] = setting("differential", off="differential", role="remedy")
    on_off_ratio: float | None = setting(None, off=None, above=1)
    pass_bits: int | None = setting(None, off=None, at_least=1, needs=("dac_bits",), role="remedy")
    accumulate: Literal["analog", "digital"] = setting("analog", off="analog", needs=("pass_bits",), role="remedy")
    bound_management: bool = setting(False, off=False, needs=("out_bound",), role="remedy")
    adc: TableADC | None = setting(None, off=None, needs=("adc_bits",))  # noqa: RUF009

    @classmethod
    def standard(cls, **settings: Any) -> Self:
        """Make the standard tile of Rasch et al. (Nat. Commun., 2023), which is the default `Crossbar()`.

        Its size, converters, noises, IR drop and PCM devices are sourced: they are the paper's, as aihwkit has them.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        return cls().replace(**settings)

    @classmethod
    def isaac(cls, **settings: Any) -> Self:
        """Make a chip like ISAAC (Shafiee et al., ISCA 2016).

        Sourced, from CrossSim's configuration of it: arrays of 128 x 128, 16-bit weights with 2 bits to a cell and an
        offset, an on/off ratio of 1,000, 16-bit inputs with one bit to a pass, and a conversion of each pass. Ours: a
        signed ADC of 10 bits in place of an unsigned one of 9, with a step of one cell level; a digital subtraction in
        place of its reference column; and no noise, device error or wire resistance.

        The ADC rounds away the current of the cells that are off, which is still subtracted. That leaves an error of 2
        to 3% with positive inputs, which a reference column would cancel, and `on_off_ratio=None` removes. The preset
        has no conductance of its own: for its cells of 2 kΩ, give `wires=Wires(g_max=500)`.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        cells = {"weight_bits": 16, "slices": 8, "mapping": "offset", "on_off_ratio": 1000.0}
        converters = {"dac_bits": 16, "pass_bits": 1, "accumulate": "digital", "adc_bits": 10, "out_bound": 511 / 3}
        return cls.ideal(rows=128, cols=128, **cells, **converters).replace(**settings)

    @classmethod
    def prime(cls, **settings: Any) -> Self:
        """Make a chip like PRIME (Chi et al., ISCA 2016). Fit its ADCs with `calibrate(net, batches, adc=True)`.

        Sourced, from CrossSim's configuration of it: arrays of 256 x 256, 8-bit weights with 4 bits to a cell in pairs,
        an on/off ratio of 20, 6-bit inputs with 3 bits to a pass, and a calibrated 6-bit conversion of each pass.
        Ours: one ADC for a pair in place of one for each side, the ADC's range until it is fitted, and no noise, device
        error or wire resistance. It has no conductance of its own: for its cells of 1 kΩ, give
        `wires=Wires(g_max=1000)`.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        cells = {"weight_bits": 8, "slices": 2, "on_off_ratio": 20.0}
        converters = {"dac_bits": 6, "pass_bits": 3, "accumulate": "digital", "adc_bits": 6}
        return cls.ideal(rows=256, cols=256, **cells, **converters).replace(**settings)

    @classmethod
    def hermes(cls, **settings: Any) -> Self:
        """Make a core like that of HERMES (Le Gallo et al., Nature Electronics 6, 680, 2023).

        Sourced: 256 x 256 weights on PCM, and 8-bit inputs and outputs. Ours: two devices to a weight in place of four,
        exact wires of 0.35 Ω with programming through them, and the standard tile's noises, ADC range and PCM model.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        return cls(rows=256, cols=256, wires=Wires(programming="through")).replace(**settings)

    @property
    def window(self) -> tuple[float, float]:
        """The lowest and the highest conductance of the device, in its own µS. Without a device, 0 and 1."""
        return (0.0, 1.0) if self.device is None else self.device.window

    @property
    def microsiemens(self) -> float:
        """What one unit of `window` is in the array, in µS."""
        top = self.wires.g_max if self.wires and self.wires.g_max else self.window[1] if self.device else PCM.G_MAX
        return top / self.window[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {"train_age": None, "input_range": "static"} | state
        )  # a chip that was stored without it keeps its recipe

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        earlier = takewhile("train_age".__ne__, (field.name for field in fields(Crossbar)))
        if isinstance(values, Mapping) and all(name in values for name in earlier):  # written out before it existed
            values = {"train_age": None, **values}
        return super().from_dict(values)

    def check(self) -> None:
        if self.stuck_off + self.stuck_on > 1:
            raise ValueError(
                f"Crossbar(stuck_off={self.stuck_off}, stuck_on={self.stuck_on}): these are shares of the same "
                "devices, so their sum must be at most 1."
            )
        check_circuit(self)

    def imperfections(self) -> list[str]:
        """Name the faults that are on in evaluation.

        An ADC from a table has no other bits and no other bound, so `adc`, `adc_bits` and `out_bound` are then one
        fault.
        """
        replaced = {"ir_drop": self.wires, "adc_bits": self.adc, "out_bound": self.adc}
        return [name for name in super().imperfections() if replaced.get(name) is None]

    def without(self, names: Collection[str]) -> Self:
        names = {*names, "ir_drop"} if self.wires and "wires" in names else names  # or the formula would come back
        names = {*names, "adc_bits", "out_bound"} if self.adc and "adc" in names else names
        if self.adc or (wider := without_saturation(self, names)) is None:
            return super().without(names)
        return super().without(set(names) - {"out_bound"}).replace(**wider)

    def build(self, product: Product) -> nn.Module:
        return CrossbarLayer(self, product)

    def build_range(self) -> InputRange:
        """Make the `InputRange`, which scales inputs into the DAC's span."""
        return InputRange(self)

    def build_mapping(self) -> WeightMapping:
        """Make the `WeightMapping`, which turns weights into conductances."""
        return WeightMapping(self)

    def build_coding(self) -> InputCoding:
        """Make the `InputCoding`, which applies an input to the rows."""
        return InputCoding(self)

    def build_array(self) -> CrossbarArray:
        """Make the `CrossbarArray`, which multiplies."""
        return CrossbarArray(self)

    def build_read_out(self) -> ReadOut:
        """Make the `ReadOut`, which reads a tile's sums."""
        return ReadOut(self)

    def build_update_rule(self) -> UpdateRule:
        """Make the `UpdateRule`, which acts on the weights after a training step."""
        return UpdateRule(self)

    def input_effects(self) -> list[nn.Module]:
        """What happens to an input after it was divided by its range."""
        return self.build_coding().effects()

    def output_effects(self) -> list[nn.Module]:
        """What happens to the sums of a tile before they are scaled back and added up."""
        return self.build_array().effects() + self.build_read_out().effects()
