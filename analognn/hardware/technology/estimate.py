"""What a chip's layer is asked for its cost, and what it answers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from analognn.graph import Product
from analognn.hardware.technology import Technology

DIGITAL = "digital"


class Attempt(NamedTuple):
    """One application of a layer's input."""

    x: Tensor  # after the DAC, in the model's units
    limit: Tensor
    repeated: dict[int, Tensor] | None = None  # by tile, the outputs that it was made for. None for the first
    array: int = 0  # where each array is given its input apart, the number of this one


_attempts: ContextVar[list[Attempt] | None] = ContextVar("attempts", default=None)


@contextmanager
def noting_attempts() -> Iterator[list[Attempt]]:
    attempts: list[Attempt] = []
    token = _attempts.set(attempts)
    try:
        yield attempts
    finally:
        _attempts.reset(token)


def note_attempt(x: Tensor, limit: Tensor, repeated: dict[int, Tensor] | None = None, array: int = 0) -> None:
    if (attempts := _attempts.get()) is not None:
        attempts.append(Attempt(x, limit, repeated and dict(repeated), array))


class LayerUse(NamedTuple):
    """One use of a layer, as its `forward` has just seen it. For a layer that the call does not reach, `x` is empty."""

    x: Tensor
    matrix: Tensor
    product: Product
    vectors: int  # one for each sample or token, and in a convolution for each output position
    attempts: Sequence[Attempt] = ()  # those that `forward` has noted


@dataclass(frozen=True)
class Estimate:
    """What some work costs on a chip. The `cost` method of a chip's layer, or of a crossbar's part, returns one.

    `a + b` is both, one after the other and on separate hardware.

    Args:
        energy: In J, by the name of the component that takes it.
        time: In s.
        area: In m².
        tiles: The number of tiles or cores.
        capacity: The number of weights that they could hold. 0 if that is not known.
        notes: Sentences for the reader, such as what was assumed.

    Raises:
        TypeError: `energy` is no dict, or a value is no number.
        ValueError: A value is negative.

    Example:
        >>> Estimate = ann.hardware.Estimate
        >>> (Estimate({"ADC": 2e-12}, time=1e-9) + Estimate({"array": 1e-12}, time=1e-9)).time
        2e-09
    """

    energy: Mapping[str, float] = field(default_factory=dict)
    time: float = 0.0
    area: float = 0.0
    tiles: int = 0
    capacity: int = 0
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.energy, Mapping):
            raise TypeError(f'Estimate(energy={self.energy!r}): give joules by component, as in {{"array": 1e-12}}.')
        vars(self).update(
            energy={str(name): _amount(f"energy[{name!r}]", value) for name, value in self.energy.items()},
            time=_amount("time", self.time),
            area=_amount("area", self.area),
            notes=(self.notes,) if isinstance(self.notes, str) else tuple(dict.fromkeys(self.notes)),
        )

    def __add__(self, other: Estimate) -> Estimate:
        names = {**self.energy, **other.energy}
        energy = {name: self.energy.get(name, 0.0) + other.energy.get(name, 0.0) for name in names}
        sizes = self.area + other.area, self.tiles + other.tiles, self.capacity + other.capacity
        return Estimate(energy, self.time + other.time, *sizes, self.notes + other.notes)

    def beside(self, other: Estimate) -> Estimate:
        """Combine this work with other work that runs at the same time, on separate hardware."""
        return replace(self + other, time=max(self.time, other.time))

    def copies(self, count: int) -> Estimate:
        """Give the estimate for so many copies of this work, side by side."""
        energy = {name: count * value for name, value in self.energy.items()}
        return Estimate(energy, self.time, count * self.area, count * self.tiles, count * self.capacity, self.notes)

    def then(self, other: Estimate) -> Estimate:
        """Combine this work with other work that runs after it, on the same hardware."""
        return self + Estimate(other.energy, other.time, notes=other.notes)

    def with_overhead(self, technology: Technology) -> Estimate:
        """Add the power that one tile draws beside its components."""
        return self + Estimate({"overhead": technology.overhead_power * self.time} if technology.overhead_power else {})


class StepUse(NamedTuple):
    """All uses of a layer in one call, if that call is the forward pass of a training step."""

    forward: Estimate
    product: Product
    vectors: int
    vectors_back: int  # those whose gradient an earlier layer needs


def digital_work(multiply_adds: float, technology: Technology) -> Estimate:
    energy = {DIGITAL: multiply_adds * technology.digital_energy} if multiply_adds else {}
    return Estimate(energy, multiply_adds / (technology.digital_rate or math.inf))


def converter_bits(bits: int | None, name: str, technology: Technology) -> tuple[int, tuple[str, ...]]:
    """The bits to count for the chip's setting `name`, with a note if they are assumed."""
    if bits is not None:
        return bits, ()
    return technology.assumed_bits, (f"{name} is off, and is counted as {technology.assumed_bits}",)


def _amount(name: str, value: object) -> float:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"Estimate: {name} must be one number, not {value!r:.100}.")
    if not math.isnan(value) and float(value) < 0:
        raise ValueError(f"Estimate: {name} is {value}. It must be at least 0.")
    return float(value)
