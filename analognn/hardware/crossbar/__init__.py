"""The description of a crossbar chip."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any, Literal, Self

from torch import nn

from analognn.graph import Product
from analognn.hardware.crossbar.array import CrossbarArray
from analognn.hardware.crossbar.devices import PCM, Device
from analognn.hardware.crossbar.input_coding import InputCoding
from analognn.hardware.crossbar.input_range import InputRange
from analognn.hardware.crossbar.layer import CrossbarLayer
from analognn.hardware.crossbar.mapping import WeightMapping
from analognn.hardware.crossbar.read_out import ReadOut
from analognn.hardware.crossbar.update_rule import UpdateRule
from analognn.hardware.description import Description, setting


@dataclass(frozen=True)
class Crossbar(Description):
    """Tiled in-memory computing: the standard tile of Rasch et al. (Nat. Commun., 2023), with aihwkit's constants.

    Bounds and noises are in a tile's units, where the input range and each output's largest weight are 1. None, or 0
    for the size of a noise, turns an effect off. To swap a part, subclass it and override one of the `build_*` methods.

    Args:
        rows: The most inputs of a tile. None is no limit.
        cols: The most outputs of a tile. It decides which outputs share a drift compensation.
        dac_bits: Inputs are clipped to their range, and rounded to 2**dac_bits - 1 levels.
        adc_bits: A tile's sums are rounded to 2**adc_bits - 1 levels within `out_bound`.
        out_bound: A tile's sums saturate here, in the tile's units.
        out_noise: Standard deviation of the noise on each sum, in the tile's units.
        read_noise: Standard deviation of each device's short-term noise at full scale, in the tile's units.
        ir_drop: The wires' resistance, as a multiple of 0.35 Ω between rows.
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

    def without(self, names: Collection[str]) -> Self:
        """An ADC needs a bound. To lose only its saturation, it gets many more levels with the same step."""
        bits, bound = self.adc_bits, self.out_bound
        if "out_bound" not in names or "adc_bits" in names or bound is None or bits is None or not 1 < bits < 20:
            return super().without(names)
        wider = min(bits + 10, 24)
        chip = super().without(set(names) - {"out_bound"})
        return chip.replace(adc_bits=wider, out_bound=bound * (2 ** (wider - 1) - 1) / (2 ** (bits - 1) - 1))

    def build(self, product: Product) -> nn.Module:
        return CrossbarLayer(self, product)

    def build_range(self) -> InputRange:
        """The part that scales inputs into the DAC's span."""
        return InputRange(self)

    def build_mapping(self) -> WeightMapping:
        """The part that turns weights into conductances."""
        return WeightMapping(self)

    def build_coding(self) -> InputCoding:
        """The part that applies an input to the rows."""
        return InputCoding(self)

    def build_array(self) -> CrossbarArray:
        """The part that multiplies."""
        return CrossbarArray(self)

    def build_read_out(self) -> ReadOut:
        """The part that reads a tile's sums."""
        return ReadOut(self)

    def build_update_rule(self) -> UpdateRule:
        """The part that acts on the weights after a training step."""
        return UpdateRule(self)

    def input_effects(self) -> list[nn.Module]:
        """What happens to an input after it was divided by its range."""
        return self.build_coding().effects()

    def output_effects(self) -> list[nn.Module]:
        """What happens to the sums of a tile before they are scaled back and added up."""
        return self.build_array().effects() + self.build_read_out().effects()
