"""The effects of a crossbar tile. They work in the tile's own units, where inputs and weights are at most 1.

The model of Rasch et al. (Nat. Commun., 2023), with the constants that aihwkit uses.
"""

from __future__ import annotations

import torch
from torch import Tensor

from analognn.kernels import Elementwise, Noise, straight_through

WIRE_LOSS = 0.35 * 5e-6  # the resistance of the wire between two rows in Ω, times a device's conductance in S


class ReadNoise(Elementwise):
    """The short-term noise of the devices, summed down a column, which `Crossbar(read_noise=...)` uses.

    It is called with a tile's sums and the operand `power`, which is `Σ |w|·x²` in a tile's units.

    Args:
        std: Standard deviation of one device's noise at full scale, in a tile's units.

    Example:
        >>> ann.hardware.ReadNoise(0.0175)(torch.ones(2), power=torch.zeros(2))
        tensor([1., 1.])
    """

    on_complex = "refuse"

    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def extra_repr(self) -> str:
        return f"std={self.std}"

    def formula(self, x: Tensor, noise: Noise, power: Tensor) -> Tensor:
        # Fast convolution algorithms can round a sum of non-negative terms to just below zero.
        return x + self.std * torch.sqrt(power.clamp(min=0)) * noise.normal()


class IRDrop(Elementwise):
    """The signal that is lost along a column's wire, by the formula that `Crossbar(ir_drop=...)` uses.

    It is called with a tile's sums and three operands. `rows` is the tile's number of rows, `load` is `Σ |w|·|x|`, and
    `exposed` is `Σ w·x·exposure(rows)`.

    Args:
        scale: The wire's resistance, as a multiple of 0.35 Ω between rows.

    Example:
        >>> sums = torch.tensor([512.0])  # every weight and input is 1
        >>> exposed = ann.hardware.IRDrop.exposure(512, sums).sum()
        >>> ann.hardware.IRDrop()(sums, load=sums, exposed=exposed, rows=512).round()
        tensor([447.])
    """

    on_complex = "refuse"

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def extra_repr(self) -> str:
        return f"scale={self.scale}"

    def formula(self, x: Tensor, noise: Noise, load: Tensor, exposed: Tensor, rows: float) -> Tensor:
        a = load * (WIRE_LOSS * rows)
        return x - self.scale * a * (0.5 + a * (0.05 * a - 0.2)) * exposed

    @staticmethod
    def exposure(rows: int, like: Tensor) -> Tensor:
        """The share of the full drop that each row sees. Row 0 is next to the converter."""
        wide = torch.promote_types(like.dtype, torch.float32)
        return 1 - (torch.arange(rows, 0, -1, dtype=wide, device=like.device) / rows).square()


class Normalize(Elementwise):
    """Into the tile's units. With `Rescale` after it the two factors cancel, so the gradient is spared both."""

    only_scales = True

    def formula(self, x: Tensor, noise: Noise, unit: Tensor) -> Tensor:
        return straight_through(x / unit, x)


class Rescale(Elementwise):
    """Back into the model's units, and on to the digital sum `total` if there is one."""

    only_scales = True

    def formula(self, x: Tensor, noise: Noise, unit: Tensor, total: Tensor | None = None) -> Tensor:
        y = straight_through(x * unit, x)
        return y if total is None else y + total


class Magnitude(Elementwise):
    """|x| in the tile's units. Only pickles of format 1 hold one."""

    def formula(self, x: Tensor, noise: Noise, unit: Tensor) -> Tensor:
        return torch.abs(x / unit)
