"""Ways to bring a signal into the hardware's range."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise

_NORM_FLOOR = 1e-4


def clip(x: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    """`torch.clamp`, but a value on a bound keeps its gradient: it was not clipped, and rounding puts many there."""
    x = torch.where(x < low, low, x)
    return torch.where(x > high, high, x)


class Clamp(Checked, Elementwise):
    """Saturate at `low` and `high`. No gradient passes where it clipped."""

    checks: ClassVar[dict[str, Check]] = {"low": _settings.real, "high": _settings.real}

    def __init__(self, low: float | Tensor = -1.0, high: float | Tensor = 1.0) -> None:
        super().__init__()
        self.low = low
        self.high = high

    def check_together(self, name: str, value: Any) -> None:
        low, high = (value, getattr(self, "high", value)) if name == "low" else (self.low, value)
        if torch.as_tensor(low > high).any():
            raise ValueError(
                f"Clamp's low must not be above its high, but they would be {low} and {high}. "
                "Swap them, or to move both, set the one that widens the range first."
            )

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        return clip(x, self.low, self.high)

    def clipped(self, x: Tensor, **operands: Any) -> Tensor:
        return (x < self.low) | (x > self.high)


class LpNorm(Checked, Elementwise):
    """Divide by the p-norm, floored at 1e-4, of each sample or of the whole tensor.

    Samples lie along the first axis, and a vector is one sample. `unit_max` then divides by the largest magnitude in
    the whole tensor.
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
