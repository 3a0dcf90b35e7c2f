"""The description of a crossbar that trains its own weights."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from torch import nn

from analognn.graph import Product
from analognn.hardware.crossbar.devices import PCM, Device
from analognn.hardware.crossbar.input_coding import InputCoding
from analognn.hardware.crossbar.read_out import ReadOut, without_saturation
from analognn.hardware.description import Description, setting
from analognn.hardware.pulsed.devices import ConstantStep, PulsedDevice
from analognn.hardware.pulsed.layer import PulsedLayer
from analognn.hardware.pulsed.updates import PulsedSGD, PulsedUpdate


class Periphery(NamedTuple):
    """The converters of one direction, as a crossbar's parts read them."""

    dac_bits: int | None
    adc_bits: int | None
    out_bound: float | None
    out_noise: float
    adc: None = None


@dataclass(frozen=True)
class PulsedCrossbar(Description):
    """A crossbar that is trained in place: both passes are analog, and pulses move the weights.

    The weights are the devices' states themselves, with no scale, and biases are digital. Each input vector and each
    gradient is scaled by its own largest magnitude, which is the unit of `out_bound` and `out_noise`. Train it with a
    plain `torch.optim.SGD`. After each step, the model's parameters show what the devices hold.

    Args:
        device: What holds each weight: a `ConstantStep`, a `SoftBounds`, a `MeasuredPulses` or your own `PulsedDevice`.
            The default has 100 states, and every update trains it.
        update: How a step becomes pulses: `PulsedSGD()`, `MixedPrecision()`, `TikiTaka()`, `TTv2()` or `AGAD()`.
        rows: The most inputs of a tile. None is no limit.
        cols: The most outputs of a tile. None is no limit.
        dac_bits: Inputs are rounded to 2**dac_bits - 1 levels.
        adc_bits: A tile's sums are rounded to 2**adc_bits - 1 levels within `out_bound`.
        out_bound: A tile's sums saturate here.
        out_noise: Standard deviation of the noise on each sum.
        bound_management: Whether an input vector that saturates the ADC is halved and applied again.
        backward_dac_bits: `dac_bits` for the backward product. "same" follows the forward product, here and below.
        backward_adc_bits: `adc_bits` for the backward product.
        backward_out_bound: `out_bound` for the backward product.
        backward_out_noise: `out_noise` for the backward product.
        ageing: The memory device whose change with time `drift` applies to the trained weights.
        drift_compensation: Whether an aged layer's output is rescaled to the strength that it had when new.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits, or needs another that is off.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.PulsedCrossbar(update=ann.hardware.TTv2()), x)
        >>> optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        >>> net(x).square().mean().backward()
        >>> optimizer.step()
    """

    device: PulsedDevice = setting(ConstantStep(step=0.02, bound=1.0), role="recipe")  # noqa: RUF009
    update: PulsedUpdate = setting(PulsedSGD(), role="recipe")  # noqa: RUF009
    rows: int | None = setting(None, at_least=1)
    cols: int | None = setting(None, at_least=1)
    dac_bits: int | None = setting(7, off=None, at_least=1, at_most=24)
    adc_bits: int | None = setting(9, off=None, at_least=1, at_most=24, needs=("out_bound",))
    out_bound: float | None = setting(12.0, off=None, above=0)
    out_noise: float = setting(0.06, off=0.0, at_least=0)
    bound_management: bool = setting(True, off=False, needs=("out_bound",), role="remedy")
    backward_dac_bits: int | Literal["same"] | None = setting("same", at_least=1, at_most=24, role="recipe")
    backward_adc_bits: int | Literal["same"] | None = setting("same", at_least=1, at_most=24, role="recipe")
    backward_out_bound: float | Literal["same"] | None = setting("same", above=0, role="recipe")
    backward_out_noise: float | Literal["same"] = setting("same", at_least=0, role="recipe")
    ageing: Device | None = setting(PCM(programming_noise=0, flicker_noise=0), off=None)  # noqa: RUF009
    drift_compensation: bool = setting(True, off=False, brings=("ageing",), role="remedy")

    @classmethod
    def ideal(cls, **settings: Any) -> Self:
        """Make a chip with exact passes but for the settings given. Unless one is given, its device has no spreads.

        Args:
            **settings: The settings to keep on, with their values.

        Returns:
            The description. Its weights still move in steps, between bounds.
        """
        if settings.get("backward_adc_bits") not in (None, "same") and not settings.keys() & {"adc_bits", "out_bound"}:
            settings.setdefault("backward_out_bound", cls().out_bound)
        device = cls().device
        return super().ideal(**{"device": device.ideal(step=device.step, bound=device.bound)} | settings)

    def periphery(self, backward: bool = False) -> Periphery:
        """The converters and the noise of one direction."""
        names = Periphery._fields[:-1]
        own = {name: getattr(self, f"backward_{name}") if backward else "same" for name in names}
        values: dict[str, Any] = {name: getattr(self, name) if own[name] == "same" else own[name] for name in names}
        return Periphery(**values)

    def check(self) -> None:
        back = self.periphery(backward=True)
        if back.adc_bits is not None and back.out_bound is None:
            raise ValueError(
                f"PulsedCrossbar: the backward ADC has {back.adc_bits} bits, but no bound. Give backward_out_bound a "
                "value, or backward_adc_bits=None."
            )

    def without(self, names: Collection[str]) -> Self:
        chip = self.replace(backward_adc_bits="same", backward_out_bound="same") if "out_bound" in names else self
        if (wider := without_saturation(chip, names)) is None:
            return Description.without(chip, names)
        return Description.without(chip, set(names) - {"out_bound"}).replace(**wider)

    def build(self, product: Product) -> nn.Module:
        return PulsedLayer(self, product)

    def input_effects(self, backward: bool = False) -> list[nn.Module]:
        """What happens to an input, or to a gradient, after it was divided by its largest magnitude."""
        return InputCoding(self.periphery(backward)).effects()

    def output_effects(self, backward: bool = False) -> list[nn.Module]:
        """What happens to a tile's sums in one direction. A fast array is read through those of the forward one."""
        return ReadOut(self.periphery(backward)).effects()
