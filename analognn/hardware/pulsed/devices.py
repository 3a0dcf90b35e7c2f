"""Devices that a pulse moves one step up or down. Their states are weights, in the model's units.

The models of Gokmen and Vlasov (Front. Neurosci. 10, 333, 2016), with the constants that aihwkit uses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from analognn.hardware.description import Description, setting
from analognn.kernels import normal, uniform

UP, DOWN, HIGH, LOW, REFERENCE = range(5)  # the columns of `PulsedDevice.constants`
_STUCK_WITHIN = 0.1
_LEAST_BOUND = 1e-6  # as a share of the nominal one. A state is divided by its bound
_BISECTIONS = 28


@dataclass(frozen=True)
class PulsedDevice(Description):
    """The base of devices that are trained by pulses. A subclass is a frozen dataclass with one formula, `response`.

    Each device of a chip has its own steps and bounds, which the chip's seed picks. A spread is a standard deviation.

    Args:
        step: The nominal change of a weight by one pulse.
        bound: The nominal largest weight.
        step_spread: The spread of the step from device to device, as a share of `step`.
        bound_spread: The spread of each bound from device to device, as a share of that bound.
        asymmetry: The share of `step` by which the down step is smaller. A negative value makes the up step smaller.
        asymmetry_spread: The spread of half the difference between a device's two steps, as a share of `step`.
        pulse_noise: The spread from pulse to pulse, as a share of that pulse's change.
        additive_noise: Whether `pulse_noise` is a share of the device's step instead, and so stays near the bounds.
        write_noise: The spread, in steps, of an error in what is read. Each pulse draws it afresh.
        stuck: The share of devices that do not move. Each holds a weight drawn evenly between -0.1 and 0.1.
        reference: Whether each device is read against its balance point, the state at which its up and down steps are
            equal. Random pulses then pull its weight to zero.
        reference_offset: An error that all references share.
        reference_spread: The spread of the references' errors, from device to device.
        lower_bound: The nominal smallest weight, which is negative. None is `-bound`.
        lower_spread: The `bound_spread` of the lower bound. None is the same as that of the upper one.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits, or `response` does not give finite numbers.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Exponential(ann.hardware.PulsedDevice):
        ...     steepness: float = 2.0
        ...     def response(self, position, up):
        ...         return torch.exp(-self.steepness * position)
        >>> chip = ann.hardware.PulsedCrossbar(device=Exponential(step=0.02, bound=1.0))
    """

    step: float = setting(0.001, above=0)
    bound: float = setting(0.6, above=0)
    step_spread: float = setting(0.3, off=0.0, at_least=0)
    bound_spread: float = setting(0.3, off=0.0, at_least=0)
    asymmetry: float = setting(0.0, off=0.0, at_least=-1, at_most=1)
    asymmetry_spread: float = setting(0.01, off=0.0, at_least=0)
    pulse_noise: float = setting(0.3, off=0.0, at_least=0)
    additive_noise: bool = False
    write_noise: float = setting(0.0, off=0.0, at_least=0)
    stuck: float = setting(0.0, off=0.0, at_least=0, at_most=1)
    reference: bool = True
    reference_offset: float = setting(0.0, off=0.0)
    reference_spread: float = setting(0.0, off=0.0, at_least=0)
    lower_bound: float | None = setting(None, below=0)
    lower_spread: float | None = setting(None, off=None, at_least=0)

    def response(self, position: Tensor, up: Tensor) -> Tensor | float:
        """Give the size of a pulse's change, as a multiple of the device's step in that direction.

        Write it with element-wise torch operations, and it is compiled into the CPU's loop.

        Args:
            position: The device's state over the bound that the pulse moves it towards. So it is 1 at that bound, 0 in
                the middle, and about -1 at the other bound.
            up: Whether the pulse raises the weight.

        Returns:
            A size for each device, or one number for all.
        """
        raise NotImplementedError

    @property
    def bounds(self) -> tuple[float, float]:
        """The nominal smallest and largest weight."""
        return -self.bound if self.lower_bound is None else self.lower_bound, self.bound

    def check(self) -> None:
        name, (low, high) = type(self).__name__, self.bounds
        if type(self).response is PulsedDevice.response:
            raise ValueError(f"{name} has no response. Use ConstantStep or SoftBounds, or define it in a subclass.")
        if self.step > high - low:
            raise ValueError(
                f"{name}(step={self.step}, bound={self.bound}): one step would cross the whole range. Are the two "
                "swapped? Give a step of at most the distance between the bounds."
            )
        position = torch.linspace(-1, 1, 41, device="cpu")
        for up in position > -2, position < -2:
            if not torch.as_tensor(self.response(position, up), device="cpu").isfinite().all():
                raise ValueError(f"{name}.response is NaN or infinite for a position from -1 to 1. It must be finite.")

    def constants(self, count: int, key: Callable[[str], int], device: torch.device) -> Tensor:
        """For each of `count` devices: its two steps with their signs, the bounds of its state, and its reference."""

        def draw(name: str, distribution: Callable[..., Tensor] = normal) -> Tensor:
            return distribution((count,), key(name), dtype=torch.float32, device=device)

        def bound(name: str, nominal: float, spread: float) -> Tensor:
            return nominal * (1 + spread * draw(name)).abs().clamp_min(_LEAST_BOUND)

        gain, split = 1 + self.step_spread * draw("step"), self.asymmetry_spread * draw("asymmetry")
        up = self.step * (gain + min(self.asymmetry, 0) + split).abs()
        down = self.step * (gain - max(self.asymmetry, 0) - split).abs()
        high = bound("upper bound", self.bound, self.bound_spread)
        low = bound(
            "lower bound", self.bounds[0], self.bound_spread if self.lower_spread is None else self.lower_spread
        )
        reference = self.reference_offset + self.reference_spread * draw("reference")
        if self.reference:
            reference += self._balance(up, down, high, low)
        table = torch.stack([up, -down, high, low, reference], 1)
        if self.stuck:
            value, zero = _STUCK_WITHIN * (2 * draw("stuck at", uniform) - 1), torch.zeros_like(up)
            is_stuck = draw("stuck", uniform) < self.stuck
            table = torch.where(is_stuck[:, None], torch.stack([zero, zero, value, value, zero], 1), table)
        return table

    def _balance(self, up: Tensor, down: Tensor, high: Tensor, low: Tensor) -> Tensor:
        """The state at which both steps are equal, or 0 for a device that has none between its bounds."""
        rising = torch.ones_like(up, dtype=torch.bool)

        def excess(state: Tensor) -> Tensor:
            return up * self.response(state / high, rising) - down * self.response(state / low, ~rising)

        if not (exists := (excess(low) > 0) & (excess(high) < 0)).any():
            return torch.zeros_like(up)
        below, above = low, high
        for _ in range(_BISECTIONS):
            rises = excess(middle := (below + above) / 2)
            below, above = torch.where(rises >= 0, middle, below), torch.where(rises <= 0, middle, above)
        return torch.where(exists, (below + above) / 2, 0)


@dataclass(frozen=True)
class ConstantStep(PulsedDevice):
    """A device whose step is the same at every weight, until it meets a bound.

    Its settings are those of `PulsedDevice`: `step`, `bound`, `step_spread`, `bound_spread`, `asymmetry`,
    `asymmetry_spread`, `pulse_noise`, `additive_noise`, `write_noise`, `stuck`, `reference`, `reference_offset`,
    `reference_spread`, `lower_bound` and `lower_spread`. It has no balance point, so `reference` changes nothing.

    Example:
        >>> coarse = ann.hardware.ConstantStep(step=0.02, bound=1.0)  # 100 states
        >>> ann.hardware.ConstantStep.ideal().pulse_noise
        0.0
    """

    def response(self, position: Tensor, up: Tensor) -> float:
        return 1.0


@dataclass(frozen=True)
class SoftBounds(PulsedDevice):
    """A device whose step shrinks to zero as it nears the bound that it moves towards.

    Away from the middle its two steps differ, so that random pulses pull it back. That is what spoils plain SGD.

    Its settings are those of `PulsedDevice`: `step`, `bound`, `step_spread`, `bound_spread`, `asymmetry`,
    `asymmetry_spread`, `pulse_noise`, `additive_noise`, `write_noise`, `stuck`, `reference`, `reference_offset`,
    `reference_spread`, `lower_bound` and `lower_spread`.

    Example:
        >>> ann.hardware.SoftBounds(step=0.02, bound=1.0).response(torch.tensor([0.5, -0.5]), torch.tensor(True))
        tensor([0.5000, 1.5000])
    """

    @classmethod
    def reram(cls, **settings: Any) -> Self:
        """Make the ReRAM of Gong et al. (Nat. Commun. 9, 2102, 2018), with the constants of aihwkit's fit to it.

        Args:
            **settings: Those to change.

        Returns:
            The description.
        """
        bounds = {"bound": 1.25, "lower_bound": -0.75, "bound_spread": 0.3 / 1.25, "lower_spread": 0.3 / 0.75}
        noise = {"pulse_noise": 3.75, "additive_noise": True, "write_noise": 56.0}
        return cls(step=0.002, reference=False).replace(**bounds | noise | settings)

    def response(self, position: Tensor, up: Tensor) -> Tensor:
        return 1 - position
