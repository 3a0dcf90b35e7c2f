"""A pulsed device that is fitted to a lab's table of conductance against pulse number."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from analognn._tables import read_points
from analognn.graph.introspect import warn
from analognn.hardware.description import setting
from analognn.hardware.pulsed.devices import PulsedDevice
from analognn.hardware.pulsed.fitting import Curve, fit_curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POOR_FIT = 0.1  # of the window


@dataclass(frozen=True)
class MeasuredPulses(PulsedDevice):
    """A device whose step in each direction is a straight line in its weight. `from_csv` and `fit` make it from data.

    One table says nothing of how devices differ, so `step_spread`, `bound_spread` and `asymmetry_spread` start at 0.
    Give them if you know them. `step`, `asymmetry`, `pulse_noise` (with `additive_noise`) and `write_noise` are fitted.
    These and `bound`, `stuck`, `reference`, `reference_offset`, `reference_spread`, `lower_bound` and `lower_spread`
    are described in `PulsedDevice`.

    Args:
        up_saturation: The share of its size that the up step loses between the middle and the upper bound. 0 is a
            constant step, and 1 is a soft bound.
        down_saturation: The same for the down step.
        pulses: The table's pulse numbers, for `plot`.
        conductances: Its conductances.
        turns: The pulse numbers after which the direction changed.

    Example:
        >>> rise = [50 - 40 * 0.95**n for n in range(60)]
        >>> fall = [10 + (rise[-1] - 10) * 0.9**n for n in range(1, 60)]
        >>> device = ann.hardware.MeasuredPulses.fit(range(119), rise + fall)
        >>> device.turns, round(device.down_saturation, 2)
        ((59,), 1.0)
        >>> device.plot().savefig("fit.png")
    """

    step_spread: float = setting(0.0, off=0.0, at_least=0)
    bound_spread: float = setting(0.0, off=0.0, at_least=0)
    asymmetry_spread: float = setting(0.0, off=0.0, at_least=0)
    up_saturation: float = setting(0.0)
    down_saturation: float = setting(0.0)
    pulses: tuple[int, ...] = field(default=(), repr=False)
    conductances: tuple[float, ...] = field(default=(), repr=False)
    turns: tuple[int, ...] = field(default=(), repr=False)

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str], *, decimal: str | None = None, **options: Any) -> Self:
        """Fit the device to a file, as instruments and spreadsheets save it.

        Args:
            path: A text file of at most 16 MiB with two columns: the pulse number, and then the conductance after that
                pulse, in any unit. A title and a header are skipped, so it is the columns' order that counts.
            decimal: The decimal mark, "." or ",". It is needed only where the file does not show which it uses.
            **options: As for `fit`.

        Returns:
            The device.

        Raises:
            ValueError: A line is not two finite numbers, a pulse number comes twice, or `fit` refuses the table.
            OSError: The file cannot be opened.
        """
        pulses, conductances = read_points(path, ("pulse number", "conductance"), decimal)
        try:
            return cls.fit(pulses, conductances, **options)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def fit(
        cls,
        pulses: Sequence[float],
        conductances: Sequence[float],
        *,
        turns: Sequence[int] | None = None,
        bound: float = 1.0,
        **settings: Any,
    ) -> Self:
        """Fit the device to runs of equal pulses, at least one up and one down. It warns if the fit is poor.

        Args:
            pulses: Whole numbers that rise through all the runs. Not every pulse needs a reading.
            conductances: After each of these pulses, in any unit.
            turns: The pulse numbers after which the direction changed. None finds them in the data.
            bound: The weight that the top of the fitted window stands for. Its bottom stands for `-bound`.
            **settings: Others, such as `step_spread`. They also take the place of fitted ones.

        Returns:
            The device.

        Raises:
            ValueError: The table lacks a direction, a run has fewer than 4 points, or the pulse numbers are not whole.
        """
        curve = fit_curve(pulses, conductances, turns)
        (low, high), (rise, fall) = curve.window, curve.laws
        if curve.strays:
            warn(
                f"MeasuredPulses has left out {len(curve.strays)} reading(s) that jump away from their neighbours and "
                f"back, the first at pulse {curve.strays[0]}. Remove them from the table to do without this warning."
            )
        if curve.error > _POOR_FIT * (high - low):
            warn(
                f"The fit of MeasuredPulses misses the table by {curve.error / (high - low):.0%} of its window (rms). "
                "Look at its plot(). Give turns= if it has found the wrong ones, or write a PulsedDevice of your own."
            )
        middle, half = (low + high) / 2, (high - low) / 2
        up, down = rise.change(middle), -fall.change(middle)
        if min(up, down) <= 0:
            raise ValueError("The runs do not pass through a common middle. Measure whole cycles, up and down.")
        step = max(up, down)
        fitted: dict[str, Any] = {
            "step": step / half * bound,
            "asymmetry": (up - down) / step,
            "up_saturation": (1 - rise.ratio) * half / up,
            "down_saturation": (1 - fall.ratio) * half / down,
            "pulse_noise": curve.pulse_noise / np.sqrt((up**2 + down**2) / 2),
            "write_noise": curve.read_noise / step,
        }
        fitted |= {"pulses": curve.pulses, "conductances": curve.conductances, "turns": curve.turns}
        return cls(bound=bound, additive_noise=True, **fitted).replace(**settings)

    def response(self, position: Tensor, up: Tensor) -> Tensor:
        size = torch.where(up, 1 - self.up_saturation * position, 1 - self.down_saturation * position)
        return size.clamp(min=0)

    def plot(self) -> Figure:
        """Draw the table, and over it what this device does without noise when it is given the same pulses.

        Returns:
            A Matplotlib figure.

        Raises:
            ValueError: The device was not made from a table.
        """
        from matplotlib.figure import Figure

        if not self.pulses:
            raise ValueError("This MeasuredPulses has no table to plot. Make it with from_csv or fit.")
        curve = fit_curve(self.pulses, self.conductances, self.turns)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(self.pulses, self.conductances, ".", color="grey", markersize=4, label="Measured")
        axes.plot(*self._course(curve), label="Fitted device")
        states = 2 * self.bound / self.step
        title = f"About {states:.0f} states; the fit is off by {curve.error / np.ptp(curve.window):.1%} of the window"
        axes.set(xlabel="Pulse number", ylabel="Conductance", title=title)
        axes.legend()
        return figure

    def _course(self, curve: Curve) -> tuple[np.ndarray, np.ndarray]:
        """The conductance after each pulse, or after each of several where there are very many."""
        (low, high), (least, most) = curve.window, self.bounds
        stride = 1 + (self.pulses[-1] - self.pulses[0]) // 20_000
        numbers = np.arange(self.pulses[0], self.pulses[-1] + 1, stride)
        weights = [least + (curve.start - low) / (high - low) * (most - least)]
        for earlier_turns in np.searchsorted(self.turns, numbers[1:]):
            up = curve.starts_up == (earlier_turns % 2 == 0)
            size = 1 + min(self.asymmetry, 0) if up else max(self.asymmetry, 0) - 1
            position = torch.tensor(weights[-1] / (most if up else least), device="cpu")
            change = stride * self.step * size * float(self.response(position, torch.tensor(up, device="cpu")))
            weights.append(min(max(weights[-1] + change, least), most))
        return numbers, low + (np.array(weights) - least) / (most - least) * (high - low)
