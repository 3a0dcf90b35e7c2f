"""Small floating-point formats."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from analognn import _settings
from analognn._settings import Check, Checked
from analognn.kernels import Elementwise, Noise, straight_through
from analognn.nn.normalize import clip


class SmallFloat(Checked, Elementwise):
    """Round to a small floating-point format, with a sign bit and subnormal numbers.

    The result keeps the input's dtype, and ties go to the even number. The gradient passes unchanged through the
    rounding, and is zero where a value was clipped.

    Args:
        exponent_bits: The bits of the exponent, from 2 to 8.
        mantissa_bits: The stored bits of the mantissa, from 0 to 23.
        reserved: Which codes stand for no number: the whole "top_exponent", as in IEEE 754; only the "top_code", as in
            `torch.float8_e4m3fn`; or None.
        saturate: Clip a value beyond `largest`. With False, one that rounds to more than that becomes infinite.

    Raises:
        ValueError: A setting is outside its range or its choices.
        TypeError: A number of bits is not a number.

    Example:
        >>> fp8 = ann.precision.SmallFloat(4, 3, reserved="top_code")
        >>> fp8(torch.tensor([0.3, 1000.0])).tolist()
        [0.3125, 448.0]
    """

    on_complex = "parts"
    checks: ClassVar[dict[str, Check]] = {
        "exponent_bits": _settings.whole(2, 8),
        "mantissa_bits": _settings.whole(0, 23),
        "reserved": _settings.one_of("top_exponent", "top_code", None),
        "saturate": _settings.flag,
    }

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        reserved: Literal["top_exponent", "top_code"] | None = "top_exponent",
        saturate: bool = True,
    ) -> None:
        super().__init__()
        self.exponent_bits = exponent_bits
        self.mantissa_bits = mantissa_bits
        self.reserved = reserved
        self.saturate = saturate

    @property
    def largest(self) -> float:
        """The largest number of the format that float32 also holds."""
        per_exponent, bias = 2**self.mantissa_bits, 2 ** (self.exponent_bits - 1) - 1
        lost = {"top_exponent": per_exponent, "top_code": 1, None: 0}[self.reserved]
        exponent, mantissa = divmod(
            min(2**self.exponent_bits * per_exponent - lost, 255 * per_exponent) - 1, per_exponent
        )
        return 2.0 ** (exponent - bias) * (1 + mantissa / per_exponent)

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        largest, steps = self.largest, 2.0**self.mantissa_bits
        if self.saturate:
            x = clip(x, -largest, largest)
        smallest_normal = 2.0 ** (2 - 2 ** (self.exponent_bits - 1))
        size = x.detach().abs().clamp(smallest_normal, largest)
        # The power of two at or below it. A logarithm can be wrong just beside one, so take the nearest and compare.
        power = torch.exp2(torch.log2(size).round().clamp(max=127))
        power = torch.where(power > size, power / 2, power)
        y = (x / power * steps).round() / steps * power
        return straight_through(torch.where(y.abs() > largest, y * torch.inf, y), x)

    def clipped(self, x: Tensor, **operands: Any) -> Tensor:
        return x.abs() > self.largest
