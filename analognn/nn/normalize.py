"""Ways to bring a signal into the hardware's range."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise, straight_through

_NORM_FLOOR = 1e-4
_SOFT_REACH = 1.5  # in half-widths of the range: where a soft gradient has fallen to half


def clip(x: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    """`torch.clamp`, but a value on a bound keeps its gradient: it was not clipped, and rounding puts many there."""
    x = torch.where(x < low, low, x)
    return torch.where(x > high, high, x)


class Clamp(Checked, Elementwise):
    """Saturate a signal, as an amplifier does at its rails.

    The result is the input, limited to the range from `low` to `high`. No gradient reaches an element that was clipped.
    One that lies exactly on a bound keeps its gradient.

    Args:
        low: The lowest output, in the units of the input. `-math.inf` leaves that side open.
        high: The highest output. Each bound may be a number, a tensor that broadcasts against the input, or an
            `nn.Parameter`, which is then learned.
        soft_gradient: Pass the gradient on with the factor 1 / (1 + (u / 1.5)²), where u is -1 at `low` and 1 at
            `high`. The result stays the same, but an element that is clipped can still learn. The bounds must be
            finite, and get no gradient.

    Raises:
        ValueError: `low` is above `high`, or one of them is NaN.
        TypeError: A bound is not a number.

    Example:
        >>> ann.nn.Clamp(-1, 1)(torch.tensor([-3.0, 0.5, 2.0])).tolist()
        [-1.0, 0.5, 1.0]
    """

    on_complex = "parts"
    checks: ClassVar[dict[str, Check]] = {
        "low": _settings.real,
        "high": _settings.real,
        "soft_gradient": _settings.flag,
    }

    def __init__(self, low: float | Tensor = -1.0, high: float | Tensor = 1.0, *, soft_gradient: bool = False) -> None:
        super().__init__()
        self.low = low
        self.high = high
        self.soft_gradient = soft_gradient

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"soft_gradient": False} | state)

    def check_together(self, name: str, value: Any) -> None:
        low, high, soft = (value if key == name else getattr(self, key, None) for key in Clamp.checks)
        if low is None or high is None:
            return
        if soft and not ((span := torch.as_tensor(high - low)).isfinite() & (span > 0)).all():
            raise ValueError(
                f"Clamp's soft_gradient needs finite bounds with low below high, but they would be {low} and {high}. "
                "Give such bounds, or soft_gradient=False."
            )
        if torch.as_tensor(low > high).any():
            raise ValueError(
                f"Clamp's low must not be above its high, but they would be {low} and {high}. "
                "Swap them, or to move both, set the one that widens the range first."
            )

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        if not self.soft_gradient:
            return clip(x, self.low, self.high)
        distance = (2 * x - self.low - self.high) / (self.high - self.low) / _SOFT_REACH
        return straight_through(clip(x, self.low, self.high), x * (1 / (1 + distance * distance)).detach())

    def clipped(self, x: Tensor, **operands: Any) -> Tensor:
        return (x < self.low) | (x > self.high)


class LpNorm(Checked, Elementwise):
    """Divide a signal by its p-norm, which brings it into the range from -1 to 1.

    The result has the input's shape. A norm below 1e-4 counts as 1e-4, so zeros stay zeros.

    Args:
        p: The order of the norm, above 0: 1 sums the magnitudes, 2 is the length, and `math.inf` is the largest
            magnitude.
        per: "sample" gives each sample its own norm, and "tensor" takes one for the whole input. Samples lie along the
            first axis, and a vector is one sample.
        unit_max: Afterwards, also divide by the largest magnitude in the whole tensor, so that it becomes 1.

    Raises:
        ValueError: A setting is outside its range or its choices.
        TypeError: `p` is not a number.

    Example:
        >>> ann.nn.LpNorm(2)(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """

    checks: ClassVar[dict[str, Check]] = {
        "p": _settings.number("a number above 0, such as 1, 2 or math.inf", tensors=False, above=0, finite=False),
        "per": _settings.one_of("sample", "tensor"),
        "unit_max": _settings.flag,
    }

    def __init__(self, p: float, per: Literal["sample", "tensor"] = "sample", unit_max: bool = False) -> None:
        super().__init__()
        self.p = p
        self.per = per
        self.unit_max = unit_max

    def operands(self, x: Tensor) -> dict[str, Tensor | float]:
        if not x.numel():
            return {"norm": 1.0}
        dim = tuple(range(1, x.dim())) if self.per == "sample" and x.dim() > 1 else None
        norm = torch.linalg.vector_norm(x, self.p, dim, keepdim=True).clamp(min=_NORM_FLOOR)
        if self.unit_max:
            peak = (x / norm).abs().max()
            norm = norm * torch.where(peak == 0, 1, peak)
        return {"norm": norm}

    def formula(self, x: Tensor, noise: Noise, norm: Tensor) -> Tensor:
        return x / norm
