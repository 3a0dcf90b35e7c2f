"""The description of a crossbar chip."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from analognn.graph import Product
from analognn.hardware.crossbar.devices import PCM, Device
from analognn.hardware.crossbar.effects import IRDrop, ReadNoise
from analognn.hardware.crossbar.layer import CrossbarLayer
from analognn.hardware.description import Description, setting
from analognn.nn import Clamp, GaussianNoise
from analognn.precision import Quantize


@dataclass(frozen=True)
class Crossbar(Description):
    """Tiled in-memory computing: the standard tile of Rasch et al. (Nat. Commun., 2023), with aihwkit's constants.

    Bounds and noises are in a tile's units, where the input range and each output's largest weight are 1.
    To swap a part, subclass it and override `input_effects` or `output_effects`.
    """

    rows: int | None = setting(512, at_least=1)
    cols: int | None = setting(None, at_least=1)
    dac_bits: int | None = setting(8, off=None, at_least=1, at_most=24)
    adc_bits: int | None = setting(8, off=None, at_least=1, at_most=24, needs=("out_bound",))
    out_bound: float | None = setting(10.0, off=None, above=0)
    out_noise: float = setting(0.04, off=0.0, at_least=0)
    read_noise: float = setting(0.0175, off=0.0, at_least=0)
    ir_drop: float = setting(1.0, off=0.0, at_least=0)
    train_noise: float = setting(0.05, off=0.0, at_least=0)
    clip_sigma: float | None = setting(2.5, off=None, above=0)
    device: Device | None = setting(PCM(), off=None)  # noqa: RUF009
    drift_compensation: bool = setting(True, off=False, brings=("device",))
    stuck_off: float = setting(0.0, off=0.0, at_least=0, at_most=1)
    stuck_on: float = setting(0.0, off=0.0, at_least=0, at_most=1)
    learn_range: bool = True

    def check(self) -> None:
        if self.stuck_off + self.stuck_on > 1:
            raise ValueError(
                f"Crossbar(stuck_off={self.stuck_off}, stuck_on={self.stuck_on}): these are shares of the same "
                "devices, so their sum must be at most 1."
            )

    def build(self, product: Product) -> nn.Module:
        return CrossbarLayer(self, product)

    def input_effects(self) -> list[nn.Module]:
        """What happens to an input after it was divided by its range."""
        return [] if self.dac_bits is None else [Quantize(self.dac_bits)]

    def output_effects(self) -> list[nn.Module]:
        """What happens to the sums of a tile before they are scaled back and added up."""
        effects: list[nn.Module] = []
        if self.ir_drop:
            effects.append(IRDrop(self.ir_drop))
        if self.read_noise:
            effects.append(ReadNoise(self.read_noise))
        if self.out_noise:
            effects.append(GaussianNoise(self.out_noise))
        if self.out_bound is not None:
            bound = self.out_bound
            effects.append(Clamp(-bound, bound) if self.adc_bits is None else Quantize(self.adc_bits, bound))
        return effects
