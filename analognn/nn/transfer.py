"""Transfer curves that torch's own activations do not cover."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from analognn import _settings
from analognn._settings import Check, Checked
from analognn._tables import read_points
from analognn.kernels import Elementwise, Noise, straight_through
from analognn.nn.normalize import clip


class BinaryStep(Checked, Elementwise):
    """A comparator: 1 from `threshold` up, and 0 below.

    Its derivative is taken to be `slope` within `width` of the threshold, and 0 further out.
    """

    checks: ClassVar[dict[str, Check]] = {
        "threshold": _settings.finite,
        "slope": _settings.non_negative,
        "width": _settings.number("a number above 0, or math.inf", above=0, finite=False),
    }

    def __init__(
        self, threshold: float | Tensor = 0.0, slope: float | Tensor = 1.0, width: float | Tensor = 1.0
    ) -> None:
        super().__init__()
        self.threshold = threshold
        self.slope = slope
        self.width = width

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        step = torch.where(x >= self.threshold, 1.0, torch.where(x < self.threshold, 0.0, x))  # NaN is neither
        return straight_through(step, self.slope * clip(x - self.threshold, -self.width, self.width))


class GaussianActivation(Checked, Elementwise):
    """`exp(-(x / width) ** 2)`."""

    checks: ClassVar[dict[str, Check]] = {"width": _settings.positive}

    def __init__(self, width: float | Tensor = 1.0) -> None:
        super().__init__()
        self.width = width

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        z = x / self.width
        return torch.exp(-z * z)


class MeasuredCurve(Elementwise):
    """Straight lines between measured points, given in any order, and flat beyond the first and the last.

    The points are saved in the `state_dict`. With `learn`, the outputs are a parameter.
    """

    inputs: Tensor
    outputs: Tensor

    def __init__(
        self, inputs: Sequence[float] | Tensor, outputs: Sequence[float] | Tensor, *, learn: bool = False
    ) -> None:
        super().__init__()
        xs, ys = (torch.as_tensor(values, dtype=torch.get_default_dtype()).detach() for values in (inputs, outputs))
        if xs.dim() != 1 or xs.shape != ys.shape or len(xs) < 2:
            raise ValueError(
                "MeasuredCurve needs two lists of equal length with at least 2 points, "
                f"not shapes {tuple(xs.shape)} and {tuple(ys.shape)}."
            )
        _settings.finite("Each of MeasuredCurve's inputs", xs)
        _settings.finite("Each of MeasuredCurve's outputs", ys)
        xs, order = xs.sort()
        if len(repeated := xs[1:][xs.diff() == 0]):
            raise ValueError(
                f"MeasuredCurve has two points at the input {repeated[0].item():g}, as far as {xs.dtype} can tell. "
                "Keep one, average them, or subtract a common offset from the inputs."
            )
        self.register_buffer("inputs", xs)
        if learn:
            self.outputs = nn.Parameter(ys[order])
        else:
            self.register_buffer("outputs", ys[order])

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str], *, decimal: str | None = None, learn: bool = False) -> Self:
        """Read two columns, input and output, as instruments and spreadsheets save them.

        `decimal` is "." or ",". It is needed only where the file does not show which it uses.
        """
        return cls(*read_points(path, ("input", "output"), decimal), learn=learn)

    def operands(self, x: Tensor) -> dict[str, Tensor | float]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        xs, ys = self.inputs.to(dtype), self.outputs.to(dtype)
        segment = torch.searchsorted(xs[1:-1], x.detach().to(dtype).contiguous(), right=True)
        run = xs.diff()
        slopes = ys.diff() / torch.where(run == 0, 1, run)  # `.half()` can merge close points
        return {"first": xs[0], "last": xs[-1], "start": xs[segment], "base": ys[segment], "slope": slopes[segment]}

    def formula(
        self, x: Tensor, noise: Noise, first: Tensor, last: Tensor, start: Tensor, base: Tensor, slope: Tensor
    ) -> Tensor:
        return base + slope * (clip(x, first, last) - start)

    def clipped(self, x: Tensor, **operands: Any) -> Tensor:
        return (x < self.inputs[0]) | (x > self.inputs[-1])

    def extra_repr(self) -> str:
        return f"{len(self.inputs)} points"
