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
    """A comparator, whose result is 1 from `threshold` up and 0 below it.

    A step has no useful derivative, so training uses a stand-in: `slope` near the threshold, and 0 further out. Each
    setting may be a number, a tensor that broadcasts against the input, or an `nn.Parameter`.

    Args:
        threshold: Where the output switches, in the units of the input.
        slope: The stand-in derivative, per unit of the input.
        width: How far to each side of the threshold that derivative applies, in the units of the input. `math.inf`
            applies it everywhere.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> ann.nn.BinaryStep(threshold=0.5)(torch.tensor([0.2, 0.5, 0.9])).tolist()
        [0.0, 1.0, 1.0]
    """

    on_complex = "refuse"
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
    """A bell-shaped activation, whose result is `exp(-(x / width) ** 2)`. It draws no noise.

    Args:
        width: The input at which the output has fallen from 1 to 1/e. It must be above 0. It may be a number, a tensor
            that broadcasts against the input, or an `nn.Parameter`, which is then learned.

    Raises:
        ValueError: A setting is outside its range.
        TypeError: A setting is not a number.

    Example:
        >>> ann.nn.GaussianActivation(width=2)(torch.tensor([0.0, 2.0]))
        tensor([1.0000, 0.3679])
    """

    checks: ClassVar[dict[str, Check]] = {"width": _settings.positive}

    def __init__(self, width: float | Tensor = 1.0) -> None:
        super().__init__()
        self.width = width

    def formula(self, x: Tensor, noise: Noise) -> Tensor:
        z = x / self.width
        return torch.exp(-z * z)


class MeasuredCurve(Elementwise):
    """A transfer curve from measurements: straight lines between the points, and flat beyond the first and the last.

    The result has the input's shape, and the gradient is the slope of the line. The points are saved in the
    `state_dict`. `from_csv` reads them from a file.

    Args:
        inputs: The input at each point, in the units of the signal that the effect will get. Any order will do.
        outputs: The output that was measured at each of them, in the units that the result should have.
        learn: Make the outputs a parameter, so that training changes the curve.

    Raises:
        ValueError: The lists differ in length, hold fewer than two points or a value that is not finite, or repeat an
            input.

    Example:
        >>> curve = ann.nn.MeasuredCurve([0.0, 1.0, 2.0], [0.0, 0.5, 0.75])
        >>> curve(torch.tensor([0.5, 1.5, 9.0])).tolist()
        [0.25, 0.625, 0.75]
    """

    on_complex = "refuse"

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
        """Read the points from a file, as instruments and spreadsheets save it.

        Args:
            path: A text file of at most 16 MiB with two columns: the input, and then the output. The rows may be in any
                order. A title and a header are skipped, so it is the columns' order that counts.
            decimal: The decimal mark, "." or ",". It is needed only where the file does not show which it uses.
            learn: Make the outputs a parameter, so that training changes the curve.

        Returns:
            The curve.

        Raises:
            ValueError: A line is not two finite numbers, can be read in two ways, or gives a second output for an
                input. The message names the line.
            OSError: The file cannot be opened.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("curve.csv").write_text("volts,transmission\\n0,0.1\\n1,0.9\\n")
            >>> ann.nn.MeasuredCurve.from_csv("curve.csv")(torch.tensor([0.5]))
            tensor([0.5000])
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
