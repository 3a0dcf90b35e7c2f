"""The remedies that act on a layer's input channels. Each follows from the inputs' moments and the weights.

A device's error is about the same whatever weight it holds. So an output's error grows with the length of the input
vector times its largest weight, whereas the signal comes from matching pairs of the two. These four shorten the vector
and level the weights.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from analognn.graph import Product
from analognn.hardware.adaptation import Adaptation, by_channel, rotation_work
from analognn.hardware.deployment.moments import Moments
from analognn.hardware.statistics import TINY, wide
from analognn.kernels import stream_id, uniform

SCALE, CENTRE, ROTATE, OUTLIERS = "scaled channels", "centred channels", "rotated inputs", "digital outliers"
_DIGITAL_SHARE = 0.01  # of a layer's channels
_ROTATION_SHARE = 0.1  # a layer is not rotated if that would take more digital work than this share of its own
_FEWEST = 16  # channels that a rotation evens out. Of the three colours of an image, it may gather all in one
_FLOOR = 0.05  # a channel that was nearly silent may not stay so, and counts as this share of a typical one


class Channels:
    """What is known of one layer's input channels."""

    def __init__(self, matrix: Tensor, product: Product) -> None:
        self.product, self.inputs = product, Moments()
        # Each output has a scale of its own on the chip, so all count alike.
        shares = by_channel(wide(matrix).nan_to_num(0.0, 0.0, 0.0), product).square().sum(3)
        self._weights = _floored((shares / shares.sum(2, keepdim=True).clamp_min(TINY**2)).mean(1).sqrt())

    def remedies(self) -> set[str]:
        """Those that apply to this layer."""
        product = self.product
        if self.inputs.count < 2:
            return set()
        applies = {
            CENTRE: True,
            SCALE: product.channels > 1,
            ROTATE: product.channels >= _FEWEST * product.groups
            and rotation_work(product) <= _ROTATION_SHARE * product.rows * product.outputs,
            OUTLIERS: product.groups == 1 and round(_DIGITAL_SHARE * product.channels) > 0,
        }
        return {name for name, does in applies.items() if does}

    def adaptation(self, remedies: Collection[str]) -> Adaptation:
        chosen, inputs, product = self.remedies().intersection(remedies), self.inputs, self.product
        if not chosen:
            return Adaptation()
        centre = inputs.mean if CENTRE in chosen else torch.zeros_like(inputs.mean)
        sizes = (inputs.variance + (inputs.mean - centre).square()).sqrt()
        corrections = {"centre": centre.clone()} if CENTRE in chosen else {}
        if OUTLIERS in chosen:
            peaks = torch.maximum(inputs.high - centre, centre - inputs.low)
            outliers = (peaks * self._weights.flatten()).topk(round(_DIGITAL_SHARE * product.channels)).indices
            corrections["digital"] = outliers.sort().values
        if SCALE in chosen:
            corrections["scale"] = self._scale(_floored(sizes).view(product.groups, -1))
        if ROTATE in chosen:  # random signs, or a smooth input would gather in a few rows
            draws = uniform(centre.shape, stream_id("rotation"), dtype=centre.dtype, device=centre.device)
            corrections["signs"] = torch.where(draws < 0.5, -1, 1).to(centre.dtype)
        return Adaptation(**corrections)

    def _scale(self, sizes: Tensor) -> Tensor:
        """√(input / weight) makes the product of the two lengths least.

        NORA (Hou et al., DATE 2025) has this form, with largest magnitudes in place of root mean squares.
        """
        scale = (sizes / self._weights).sqrt()
        # The groups of a convolution share one range, which each should fill. The signal keeps its size.
        levels = (sizes / scale).square().mean(1, keepdim=True).sqrt()
        return (scale * levels / sizes.median()).flatten()


def _floored(sizes: Tensor) -> Tensor:
    present = sizes[sizes > 0]
    return sizes.clamp_min(_FLOOR * present.median()) if len(present) else torch.ones_like(sizes)
