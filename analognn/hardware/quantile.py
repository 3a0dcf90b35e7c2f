"""A quantile of a stream of magnitudes, in memory that does not grow with the stream."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, distributed

from analognn.graph.introspect import active_replicas

KEPT = 2**16  # of the largest values: enough for an exact 0.99995 quantile of 1.3e9 inputs
_DROPPED = 15  # of a float32's bits. Those that are left name its bin, which is at most 0.4% wide


class Quantile:
    """Exact if it lies among the largest values, which are kept. Otherwise it is read from a histogram of the rest."""

    def __init__(self, share: float) -> None:
        self.share, self.count = share, 0
        self._largest = torch.empty(0, dtype=torch.float64, device="cpu")
        self._bins = torch.zeros(2 ** (31 - _DROPPED), dtype=torch.int64, device="cpu")
        self._replicas: Any = None

    def add(self, x: Tensor) -> None:
        """Values that are not finite are left out."""
        magnitudes = x.detach().abs().flatten()
        if not magnitudes.sum().isfinite():
            magnitudes = magnitudes[magnitudes.isfinite()]
        self.count += len(magnitudes)
        bins = torch.bincount(magnitudes.float().view(torch.int32) >> _DROPPED, minlength=len(self._bins))
        self._bins += bins.cpu()
        floor = self._value_of(self._bin_at(min(KEPT, self.count - 1))) if self.count else 0.0
        candidates = magnitudes[magnitudes >= 0.99 * floor].to("cpu", torch.float64)
        values = torch.cat([self._largest, candidates])
        self._largest = values.topk(min(KEPT, len(values)), sorted=False).values
        self._replicas = active_replicas()

    def value(self, device: torch.device) -> float:
        """0 if there was no signal. With several ranks it is the largest of theirs, exchanged on `device`."""
        if self._replicas is None:
            return self._own_value()
        shared = torch.tensor(self._own_value(), device=device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._replicas.process_group)
        return float(shared)

    def _own_value(self) -> float:
        if not self.count:
            return 0.0
        rank, largest = (1 - self.share) * (self.count - 1), self._largest.sort(descending=True).values
        if rank <= len(largest) - 1:
            value = float(torch.lerp(largest[math.floor(rank)], largest[math.ceil(rank)], rank % 1))
        else:
            index = self._bin_at(round(rank))
            value = index and (self._value_of(index) + self._value_of(index + 1)) / 2
        return value or float(largest[0])  # a signal so sparse that the quantile is 0 still needs a range

    def _bin_at(self, rank: int) -> int:
        """The bin of the value that has `rank` larger ones."""
        return int(torch.searchsorted(self._bins.cumsum(0), self.count - rank))

    @staticmethod
    def _value_of(index: int) -> float:
        return float(torch.tensor(index << _DROPPED, dtype=torch.int32, device="cpu").view(torch.float32))
