"""Noise. Its gradient passes straight through, and a learned size gets the gradient of the draw that was made.

Leakage is the chance that noise moves a value to another multiple of `1 / precision` (Shah and Youngblood, APL Machine
Learning 1(2), 2023).
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, distributions

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise, normal, straight_through
from analognn.nn._seeded import Seeded


def half_step(precision: int) -> float:
    _settings.precision("precision", precision)
    return 1 / (2 * precision)


class _Additive(Checked, Elementwise):
    """Zero-mean noise whose one setting, its size, scales a fixed distribution."""

    on_complex = "parts"

    @staticmethod
    def _reach(leakage: float) -> float:
        """The magnitude that a draw of size 1 exceeds with probability `leakage`."""
        raise NotImplementedError

    @staticmethod
    def _tail(reach: Tensor) -> Tensor:
        """The inverse of `_reach`."""
        raise NotImplementedError

    @property
    def _size(self) -> Any:
        (name,) = self.checks
        return abs(getattr(self, name))  # a learned one may have crossed zero

    @classmethod
    def from_leakage(cls, leakage: float, precision: int) -> Self:
        """Make the noise that moves a given share of values to another level.

        Args:
            leakage: The chance that the noise moves a value to another level, from 0 to below 1.
            precision: The number of steps between 0 and 1, so that the levels are the multiples of `1 / precision`.

        Returns:
            A new effect with the size that gives this leakage.

        Raises:
            ValueError: A setting is outside its range.
            TypeError: A setting is not a number.
        """
        _settings.leakage("leakage", leakage)
        return cls(half_step(precision) / cls._reach(float(leakage)))

    def leakage(self, precision: int) -> float | Tensor:
        """The chance that this noise moves a value to another multiple of `1 / precision`.

        Args:
            precision: The number of steps between 0 and 1.

        Returns:
            A probability, which is a tensor if the noise's size is one. This is the inverse of `from_leakage`.

        Raises:
            ValueError: `precision` is not a whole number of at least 1.
        """
        size = self._size
        if isinstance(size, Tensor):
            return self._tail(half_step(precision) / size)
        return self._tail(half_step(precision) / torch.tensor(size, dtype=torch.float64)).item()


class GaussianNoise(_Additive):
    """Add normal noise, drawn afresh for each element at each call, also in evaluation mode.

    The result has the input's shape, and the gradient passes through unchanged. `from_leakage` makes the noise from the
    chance that it changes a rounded value.

    Args:
        std: The standard deviation, in the units of the input. 0 turns the noise off. It may be a number, a tensor that
            broadcasts against the input, or an `nn.Parameter`, which is then learned.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> y = ann.nn.GaussianNoise(0.1)(torch.zeros(10_000))
        >>> round(y.std().item(), 2)
        0.1
    """

    checks: ClassVar[dict[str, Check]] = {"std": _settings.non_negative}

    def __init__(self, std: float | Tensor) -> None:
        super().__init__()
        self.std = std

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        return x + self.std * noise.normal()

    @property
    def distribution(self) -> distributions.Normal:
        """The distribution of the noise, from `torch.distributions`."""
        return distributions.Normal(0.0, self._size, validate_args=False)

    @staticmethod
    def _reach(leakage: float) -> float:
        return -NormalDist().inv_cdf(leakage / 2) if leakage else math.inf

    @staticmethod
    def _tail(reach: Tensor) -> Tensor:
        return torch.erfc(reach / math.sqrt(2))


class LaplaceNoise(_Additive):
    """Add noise whose density falls as `exp(-|n| / scale)`, so that large errors are likelier than with normal noise.

    It is drawn afresh for each element at each call, also in evaluation mode. The result has the input's shape, and the
    gradient passes through unchanged.

    Args:
        scale: The mean magnitude of the noise, in the units of the input. 0 turns it off. It may be a number, a tensor
            that broadcasts against the input, or an `nn.Parameter`, which is then learned.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> y = ann.nn.LaplaceNoise(0.1)(torch.zeros(10_000))
        >>> round(y.abs().mean().item(), 2)
        0.1
    """

    checks: ClassVar[dict[str, Check]] = {"scale": _settings.non_negative}

    def __init__(self, scale: float | Tensor) -> None:
        super().__init__()
        self.scale = scale

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        u = noise.uniform()
        size = torch.log(2 * torch.minimum(u, 1 - u))
        return x + self.scale * torch.where(u < 0.5, size, -size)

    @property
    def distribution(self) -> distributions.Laplace:
        """The distribution of the noise, from `torch.distributions`."""
        return distributions.Laplace(0.0, self._size, validate_args=False)

    @staticmethod
    def _reach(leakage: float) -> float:
        return -math.log(leakage) if leakage else math.inf

    @staticmethod
    def _tail(reach: Tensor) -> Tensor:
        return torch.exp(-reach)


class UniformNoise(_Additive):
    """Add noise that is uniform between `-half_width` and `half_width`.

    It is drawn afresh for each element at each call, also in evaluation mode. The result has the input's shape, and the
    gradient passes through unchanged. `from_leakage(0, precision)` reaches half a step each way: it is the widest noise
    that never changes a level.

    Args:
        half_width: The largest error, in the units of the input. 0 turns the noise off. It may be a number, a tensor
            that broadcasts against the input, or an `nn.Parameter`, which is then learned.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> y = ann.nn.UniformNoise(0.25)(torch.zeros(1000))
        >>> bool(y.abs().max() <= 0.25)
        True
    """

    checks: ClassVar[dict[str, Check]] = {"half_width": _settings.non_negative}

    def __init__(self, half_width: float | Tensor) -> None:
        super().__init__()
        self.half_width = half_width

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        return x + self.half_width * (2 * noise.uniform() - 1)

    @property
    def distribution(self) -> distributions.Uniform:
        """The distribution of the noise, from `torch.distributions`."""
        return distributions.Uniform(-self._size, self._size, validate_args=False)

    @staticmethod
    def _reach(leakage: float) -> float:
        return 1 - leakage

    @staticmethod
    def _tail(reach: Tensor) -> Tensor:
        return (1 - reach).clamp(min=0)


class MultiplicativeNoise(Checked, Elementwise):
    """Multiply each element by a normal draw with mean 1, so that the error grows with the signal.

    It is drawn afresh at each call, also in evaluation mode. The result has the input's shape, and the gradient passes
    through unchanged.

    Args:
        std: The standard deviation as a share of the value, so 0.05 is 5%. 0 turns the noise off. It may be a number, a
            tensor that broadcasts against the input, or an `nn.Parameter`, which is then learned.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> y = ann.nn.MultiplicativeNoise(0.05)(torch.full((10_000,), 2.0))
        >>> round(y.std().item(), 2)
        0.1
    """

    checks: ClassVar[dict[str, Check]] = {"std": _settings.non_negative}

    def __init__(self, std: float | Tensor) -> None:
        super().__init__()
        self.std = std

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        error = self.std * noise.normal()
        return straight_through(x * (1 + error), x + x.detach() * error)


class FixedMismatch(Checked, Seeded, Elementwise):
    """Give each device its own gain and offset, which are drawn once and are then the same at every call.

    The result is `x * gain + offset`. The gain is a property of the device, so it scales the gradient too.

    Args:
        gain_std: The standard deviation of the gains, whose mean is 1. So 0.05 is 5%.
        offset_std: The standard deviation of the offsets, whose mean is 0, in the units of the input.
        axis: The axis, or tuple of axes, along which the devices differ: -1 for the features of a linear layer, 1 for
            the channels of a convolution, or "all" for a weight.
        seed: Picks the draw, and is saved in the `state_dict`. None takes one from torch's generator. Each spliced copy
            mixes its place into the seed, so that no two share a draw.

    Raises:
        ValueError: A setting is outside its range, or the input has no such axis.
        TypeError: A setting has the wrong type.

    Example:
        >>> mismatch = ann.nn.FixedMismatch(gain_std=0.05, axis=-1, seed=1)
        >>> y = mismatch(torch.ones(2, 3))
        >>> torch.equal(y[0], y[1])  # both samples pass through the same three devices
        True
    """

    on_complex = "refuse"
    checks: ClassVar[dict[str, Check]] = {
        "gain_std": _settings.non_negative,
        "offset_std": _settings.non_negative,
        "axis": _settings.also("all", _settings.axes),
    }

    def __init__(
        self,
        gain_std: float | Tensor = 0.0,
        offset_std: float | Tensor = 0.0,
        *,
        axis: int | tuple[int, ...] | Literal["all"],
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.gain_std = gain_std
        self.offset_std = offset_std
        self.axis = axis
        self._start_seed(seed)

    def operands(self, x: Tensor) -> dict[str, Tensor | float]:
        varying = range(x.dim()) if isinstance(self.axis, str) else _settings.axes_of(x, self.axis, self)
        shape = [size if axis in varying else 1 for axis, size in enumerate(x.shape)]
        dtype = torch.promote_types(x.dtype, torch.float32)
        return {
            name: normal(shape, self._key(name), dtype=dtype, device=x.device) for name in ("gain_draw", "offset_draw")
        }

    def formula(self, x: Tensor, noise: Noise, gain_draw: Tensor, offset_draw: Tensor) -> Tensor:
        return x * (1 + self.gain_std * gain_draw) + self.offset_std * offset_draw
