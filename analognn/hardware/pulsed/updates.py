"""The ways in which a gradient becomes pulses. All but mixed precision are settings of one algorithm, `PulsePlan`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from analognn.hardware.description import Description, setting
from analognn.hardware.pulsed.devices import PulsedDevice
from analognn.hardware.pulsed.pulsing.job import PulsePlan

_LONGEST = 1023  # of a pulse train
_AVERAGING = 0.01  # the share by which a batch moves the running means


@dataclass(frozen=True)
class PulsedUpdate(Description):
    """The base of the updates."""

    def check(self) -> None:
        if not isinstance(self, PulsedSGD | MixedPrecision | TikiTaka | TTv2 | AGAD):
            raise ValueError(
                f"{type(self).__name__} is no update. Use PulsedSGD, MixedPrecision, TikiTaka, TTv2 or AGAD."
            )

    @property
    def hidden(self) -> tuple[str, ...]:
        """What it keeps for each weight, beside the weight's own device."""
        return ()

    def plan(self, lr: float, samples: int, device: PulsedDevice) -> PulsePlan:
        """For one step, of so many `samples`, at the optimiser's rate `lr`."""
        raise NotImplementedError


@dataclass(frozen=True)
class PulsedSGD(PulsedUpdate):
    """Gradient descent by coincidences of pulse trains (Gokmen and Vlasov, Front. Neurosci. 10, 333, 2016).

    For each sample, every input line and every output line fires a random train, whose density follows its signal. A
    device moves one step wherever both of its lines fire at once. On average, that is the step of plain SGD.

    Args:
        max_pulses: The most slots in a train. A sample that would need more is cut short.

    Raises:
        ValueError: It is not from 1 to 1,023.

    Example:
        >>> chip = ann.hardware.PulsedCrossbar(ann.hardware.ConstantStep(), ann.hardware.PulsedSGD())
    """

    max_pulses: int = setting(31, at_least=1, at_most=_LONGEST)

    def plan(self, lr: float, samples: int, device: PulsedDevice) -> PulsePlan:
        return PulsePlan(rate=lr, longest=self.max_pulses)


@dataclass(frozen=True)
class MixedPrecision(PulsedUpdate):
    """Adds the optimiser's changes up digitally, and sends a pulse for each whole step of the device that they reach.

    It is the method of Nandakumar et al. (Front. Neurosci. 14, 406, 2020). The passes are analog, and nothing is read
    back from the devices. It takes any optimiser, with momentum, weight decay and gradient clipping.

    Example:
        >>> chip = ann.hardware.PulsedCrossbar(update=ann.hardware.MixedPrecision())
    """

    @property
    def hidden(self) -> tuple[str, ...]:
        return ("buffer",)


@dataclass(frozen=True)
class TransferUpdate(PulsedUpdate):
    """The base of updates that pulse the gradient into a fast array, and move it to the weights a column at a time."""

    fast_lr: float = setting(2.0, above=0)
    transfer_lr: float = setting(0.1, above=0)
    transfer_every: int | Literal["batch"] = setting(1, at_least=1, kw_only=True)
    max_pulses: int = setting(31, at_least=1, at_most=_LONGEST, kw_only=True)
    fast_device: PulsedDevice | None = setting(None, kw_only=True)  # noqa: RUF009

    @property
    def hidden(self) -> tuple[str, ...]:
        return ("fast",)

    def plan(self, lr: float, samples: int, device: PulsedDevice) -> PulsePlan:
        every = samples if self.transfer_every == "batch" else self.transfer_every
        return PulsePlan(self.fast_lr, self.max_pulses, every=every, transfer_rate=lr * self.transfer_lr)


@dataclass(frozen=True)
class TikiTaka(TransferUpdate):
    """Training with two arrays, for asymmetric devices (Gokmen and Haensch, Front. Neurosci. 14, 103, 2020).

    The gradient is pulsed into a hidden, fast array, which its own asymmetry pulls back to zero. One of that array's
    columns after another is read through the ADC, and pulsed into the weights.

    Args:
        fast_lr: The learning rate of the fast array. The optimiser's rate does not multiply it.
        transfer_lr: A reading is added to the weights times this and the optimiser's rate.
        gamma: The passes use the weights plus this many times the fast array.
        transfer_every: The number of samples after which the next column is read, or "batch" for once in each step.
        max_pulses: The most slots in a pulse train.
        fast_device: The devices of the fast array. None is the same kind as those of the weights.

    Raises:
        ValueError: A setting is out of its limits.

    Example:
        >>> device = ann.hardware.SoftBounds(step=0.02, bound=1.0)
        >>> chip = ann.hardware.PulsedCrossbar(device, ann.hardware.TikiTaka(fast_lr=2, transfer_lr=0.1))
    """

    gamma: float = setting(0.0, at_least=0)


@dataclass(frozen=True)
class BufferedUpdate(TransferUpdate):
    """The base of transfers that go through a digital buffer, which sends one pulse whenever it reaches 1."""

    fast_lr: float = setting(0.05, above=0)
    transfer_lr: float = setting(1.0, above=0)
    granularity: float | None = setting(5000.0, above=0)
    auto_scale: bool = setting(True, kw_only=True)
    kept: float = setting(0.0, at_least=0, below=1, kw_only=True)

    @property
    def hidden(self) -> tuple[str, ...]:
        return "fast", "buffer"

    def plan(self, lr: float, samples: int, device: PulsedDevice) -> PulsePlan:
        plan = super().plan(lr, samples, device)
        rate = plan.transfer_rate / (self.fast_device or device).step
        return plan._replace(
            averaging=_AVERAGING / samples if self.auto_scale else 0.0,
            transfer_rate=rate if self.granularity is None else rate * plan.every / self.granularity,
            per_input=self.granularity is not None,
            buffered=True,
            kept=self.kept,
        )


@dataclass(frozen=True)
class TTv2(BufferedUpdate):
    """Tiki-Taka with a digital buffer that averages the read noise (Gokmen, Front. Artif. Intell. 4, 699148, 2021).

    With `chopping`, it is the chopped TTv2 of Rasch et al. (Nat. Commun. 15, 7133, 2024). Each input's sign is then
    flipped from time to time, both on its way into the fast array and out of it, so that a wrong reference cancels.

    Args:
        fast_lr: With `auto_scale`, the share of `max_pulses` that a typical sample sends to its largest entry. Without,
            the learning rate of the fast array.
        transfer_lr: A factor on the optimiser's rate, at which readings enter the buffer.
        granularity: That rate is multiplied by the number of samples between two readings of a column, over this. So a
            larger value sends fewer pulses. None leaves the rate alone.
        chopping: The chance that an input's sign flips after its column was read.
        regular_chopping: Whether it flips after every `1 / chopping` readings instead, and at most every second.
        auto_scale: Whether the fast array's rate follows running means of the largest input and gradient.
        kept: The share of a buffer's entry that is left after its pulse.
        transfer_every: The number of samples after which the next column is read, or "batch" for once in each step.
        max_pulses: The most slots in a pulse train.
        fast_device: The devices of the fast array. None is the same kind as those of the weights.

    Raises:
        ValueError: A setting is out of its limits.

    Example:
        >>> device = ann.hardware.SoftBounds(step=0.02, bound=1.0)
        >>> chip = ann.hardware.PulsedCrossbar(device, ann.hardware.TTv2(chopping=0.1))
    """

    chopping: float = setting(0.0, off=0.0, at_least=0, at_most=1, role="remedy")
    regular_chopping: bool = setting(False, off=False, needs=("chopping",), role="remedy")

    def plan(self, lr: float, samples: int, device: PulsedDevice) -> PulsePlan:
        plan = super().plan(lr, samples, device)
        return (
            plan._replace(period=_period(self.chopping))
            if self.regular_chopping
            else plan._replace(chance=self.chopping)
        )


@dataclass(frozen=True)
class AGAD(BufferedUpdate):
    """Chopped TTv2 that finds the fast array's reference by itself (Rasch et al., Nat. Commun. 15, 7133, 2024).

    From each reading it subtracts the mean of the last readings before the input's sign flipped.

    `TTv2` explains the method, and the settings `fast_lr`, `transfer_lr`, `granularity`, `auto_scale`, `kept`,
    `transfer_every`, `max_pulses` and `fast_device`.

    Args:
        chopping: An input's sign flips after every `1 / chopping` readings of its column, and at most every second.
        tail: The mean gives a new reading the weight `tail` over that number of readings, and at most 1.

    Raises:
        ValueError: A setting is out of its limits.

    Example:
        >>> device = ann.hardware.SoftBounds(step=0.02, bound=1.0, reference_spread=0.3)
        >>> chip = ann.hardware.PulsedCrossbar(device, ann.hardware.AGAD())
    """

    chopping: float = setting(0.1, at_least=1e-9, at_most=1)
    tail: float = setting(5.0, above=0)

    @property
    def hidden(self) -> tuple[str, ...]:
        return "fast", "buffer", "mean", "past_mean"

    def plan(self, lr: float, samples: int, device: PulsedDevice) -> PulsePlan:
        period = _period(self.chopping)
        return super().plan(lr, samples, device)._replace(period=period, tail=min(self.tail / period, 1.0))


def _period(chopping: float) -> int:
    return max(math.ceil(round(min(1 / chopping, 2**31), 6)), 2)
