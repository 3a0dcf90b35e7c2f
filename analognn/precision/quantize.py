"""Data converters."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise, straight_through
from analognn.nn.normalize import clip
from analognn.precision.reduce import round_stochastically

_NARROWEST = 1e-28  # what a range of 0 is divided by, so that it gives zeros and not NaN


class Quantize(Checked, Elementwise):
    """A data converter (a DAC or an ADC), which clips at `bound` and rounds to evenly spaced levels.

    The result is in the units of the input, and ties go to the even level. The gradient passes unchanged through the
    rounding, and is zero where a value was clipped.

    Args:
        bits: The resolution, from 1 to 32. There are `2**bits - 1` levels from `-bound` to `bound`, so that zero is one
            of them. With one bit there are only the two ends.
        bound: The full scale, in the units of the input. It is a number, a tensor, an `nn.Parameter`, which is then
            learned, or "max" for the input's largest magnitude at each call.
        signed: With False, there are `2**bits` levels from 0 to `bound`.
        axis: An axis, or a tuple of axes, along which each index has its own range: its own "max", or its entry of a
            tensor `bound`.
        stochastic: Round up or down at random, so that the mean is the clipped input.

    Raises:
        ValueError: A setting is outside its range, the input has no such axis, or `bound` has another number of entries
            than that axis.
        TypeError: A setting has the wrong type.

    Example:
        >>> adc = ann.precision.Quantize(bits=3, bound=3.0)
        >>> adc(torch.tensor([-5.0, 0.4, 1.6])).tolist()
        [-3.0, 0.0, 2.0]
    """

    on_complex = "parts"
    checks: ClassVar[dict[str, Check]] = {
        "bits": _settings.whole(1, 32),
        "bound": _settings.also("max", _settings.positive),
        "signed": _settings.flag,
        "axis": _settings.also(None, _settings.axes),
        "stochastic": _settings.flag,
    }

    def __init__(
        self,
        bits: int,
        bound: float | Tensor | Literal["max"] = 1.0,
        *,
        signed: bool = True,
        axis: int | tuple[int, ...] | None = None,
        stochastic: bool = False,
    ) -> None:
        super().__init__()
        self.bits = bits
        self.bound = bound
        self.signed = signed
        self.axis = axis
        self.stochastic = stochastic

    @property
    def draws_noise(self) -> bool:
        return self.stochastic

    def needs_input(self) -> bool:
        return isinstance(self.bound, str) or (self.axis is not None and isinstance(self.bound, Tensor))

    def operands(self, x: Tensor) -> dict[str, Tensor | float]:
        if not self.needs_input():
            return {}
        kept = set() if self.axis is None else _settings.axes_of(x, self.axis, self)
        if isinstance(self.bound, Tensor):
            shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape)]
            if self.bound.numel() not in (1, torch.Size(shape).numel()):
                raise ValueError(
                    f"Quantize has {self.bound.numel()} bounds, but along axis={self.axis} a tensor of shape "
                    f"{tuple(x.shape)} needs {torch.Size(shape).numel()}. Give one for each index, or another axis."
                )
            return {"full_scale": self.bound.reshape(shape if self.bound.numel() > 1 else ())}
        if not x.numel():
            return {"full_scale": 1.0}
        size = x.detach().abs() if self.signed else x.detach().clamp(min=0)
        others = [axis for axis in range(x.dim()) if axis not in kept]
        return {"full_scale": size.amax(others, keepdim=bool(kept)) if others else size}

    def formula(self, x: Tensor, noise: Noise, full_scale: Tensor | float | None = None) -> Tensor:
        low, high = self._range(full_scale)
        inside = clip(x, low, high)
        unit = high.clamp(min=_NARROWEST) if isinstance(high, Tensor) else high
        if self.signed and self.bits == 1:
            top, exact = 1, inside / unit
            edge = 2 * noise.uniform() - 1 if self.stochastic else 0.0
            level = torch.where(exact >= edge, 1.0, torch.where(exact < edge, -1.0, exact))  # NaN is neither
        else:
            top = 2 ** (self.bits - self.signed) - 1
            exact = inside / (unit / top)
            level = round_stochastically(exact, noise) if self.stochastic else exact.round()
        step = high / top
        y = clip(level * step, low, high)
        if isinstance(self.bound, Tensor):
            # A learned range also feels the rounding error, which grows with it. Clipping alone could only widen it.
            return straight_through(y, inside + (level - exact).detach() * step)
        return straight_through(y, inside)

    def clipped(self, x: Tensor, **operands: Any) -> Tensor:
        low, high = self._range((self.operands(x) | operands).get("full_scale"))
        return (x < low) | (x > high)

    def _range(self, full_scale: Any) -> tuple[Any, Any]:
        high: Any = self.bound if full_scale is None else full_scale
        if isinstance(self.bound, Tensor):
            high = high.abs()  # an optimiser may push it through zero
        return -high if self.signed else 0.0, high
