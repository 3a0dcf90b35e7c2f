"""Shot and thermal noise of a photodetector, in physical units."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.hardware.description import Description, setting
from analognn.kernels import Elementwise, Noise

CHARGE = 1.602176634e-19  # C
BOLTZMANN = 1.380649e-23  # J/K
PLANCK = 6.62607015e-34  # J·s
LIGHT_SPEED = 299792458.0  # m/s
IDEAL_RESPONSIVITY = CHARGE * 1550e-9 / (PLANCK * LIGHT_SPEED)  # A/W: one electron for each photon, at 1550 nm


@dataclasses.dataclass(frozen=True, kw_only=True)
class Receiver(Description):
    """The detector settings that both cores have. `power=None` turns detector noise off; see `DetectorNoise`."""

    power: float | None = setting(1e-4, off=None, above=0)
    bandwidth: float = setting(10e9, above=0, acts_through=("power",))
    load: float = setting(50.0, above=0, acts_through=("power",))
    temperature: float = setting(300.0, at_least=0, acts_through=("power",))
    responsivity: float = setting(IDEAL_RESPONSIVITY, above=0, acts_through=("power",))
    dark_current: float = setting(0.0, at_least=0, acts_through=("power",))

    def detector(self) -> DetectorNoise | None:
        return None if self.power is None else DetectorNoise(**{name: getattr(self, name) for name in _SETTINGS})


_SETTINGS = tuple(field.name for field in dataclasses.fields(Receiver))


class DetectorNoise(Checked, Elementwise):
    """Add the shot and thermal noise of a photodetector on which a value of 1 is `power` watts of light.

    The current I has the shot variance 2q·(I + dark_current)·bandwidth and the thermal variance
    4k·temperature·bandwidth / load (Ghatak and Thyagarajan, An Introduction to Fiber Optics, ch. 13). Both are drawn as
    Gaussians, which needs many photons in each reading; `PoissonNoise` counts single ones. The result is in the units
    of the input, and the gradient passes through unchanged.

    A call takes two optional operands that describe other receivers. `light` is the power that makes the shot noise, in
    the units of the input and `|x|` if left out: a balanced pair reads a difference but sees the sum. `readings` counts
    the detector readings that were added up in `x`. A reading that was multiplied by g counts g² times in both.

    Args:
        power: The light that an input of 1 stands for, in W.
        bandwidth: The detector's bandwidth, in Hz.
        load: The load resistance, in Ω. A higher one makes less thermal noise.
        temperature: The temperature of the load, in K. 0 turns the thermal noise off.
        responsivity: The current for each watt of light, in A/W. The default is one electron for each photon at 1550
            nm.
        dark_current: The current that flows without light, in A.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting has the wrong type.

    Example:
        >>> y = ann.hardware.DetectorNoise(power=1e-4, bandwidth=10e9)(torch.ones(1_000_000))
        >>> round(y.std().item(), 3)
        0.015
    """

    on_complex = "parts"
    checks: ClassVar[dict[str, Check]] = {
        name: _settings.non_negative if name in ("temperature", "dark_current") else _settings.positive
        for name in _SETTINGS
    }

    def __init__(
        self,
        power: float = 1e-4,
        bandwidth: float = Receiver.bandwidth,
        load: float = Receiver.load,
        temperature: float = Receiver.temperature,
        responsivity: float = Receiver.responsivity,
        dark_current: float = Receiver.dark_current,
    ) -> None:
        super().__init__()
        self.power, self.bandwidth, self.load = power, bandwidth, load
        self.temperature, self.responsivity, self.dark_current = temperature, responsivity, dark_current

    def formula(self, x: Tensor, noise: Noise, light: Tensor | None = None, readings: Tensor | float = 1.0) -> Tensor:
        # The factors are grouped so that nothing as small as q·I meets a float32 tensor.
        current = self.responsivity * self.power
        shot = 2 * CHARGE * self.bandwidth / current
        thermal = 4 * BOLTZMANN * self.bandwidth * self.temperature / self.load / current**2
        floor = thermal + shot * self.dark_current / current
        variance = shot * (x.abs() if light is None else light) + floor * readings
        return x + torch.sqrt(variance).detach() * noise.normal()
