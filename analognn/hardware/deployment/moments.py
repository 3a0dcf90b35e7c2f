"""Running statistics of each channel of a signal."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from analognn.hardware.statistics import wide


class Moments:
    """The mean, the variance and the extremes of each column of some `[vectors, channels]`.

    Parts are joined by the formula of Chan, Golub and LeVeque, which stays exact where the mean is far from 0.
    """

    mean: Tensor
    variance: Tensor
    low: Tensor
    high: Tensor

    def __init__(self) -> None:
        self.count = 0

    @classmethod
    def of(cls, vectors: Tensor) -> Self:
        """Vectors that are not finite are left out."""
        moments, vectors = cls(), wide(vectors)
        if not vectors.sum().isfinite():
            vectors = vectors[vectors.isfinite().all(1)]
        if len(vectors):
            moments.count, moments.mean = len(vectors), vectors.mean(0)
            moments.variance = (vectors - moments.mean).square_().mean(0)
            moments.low, moments.high = vectors.amin(0), vectors.amax(0)
        return moments

    def add(self, other: Moments) -> None:
        if not (self.count and other.count):
            vars(self).update(vars(other) if other.count else {})
            return
        self.count += other.count
        share, step = other.count / self.count, other.mean - self.mean
        self.variance = self.variance.lerp(other.variance, share) + share * (1 - share) * step.square()
        self.mean = self.mean + share * step
        self.low, self.high = torch.minimum(self.low, other.low), torch.maximum(self.high, other.high)
