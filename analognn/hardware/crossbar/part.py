"""The base of a crossbar's parts."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate


class TileWork(NamedTuple):
    """The work of one tile, as the `cost` method of a crossbar's part is told it."""

    rows: int  # in use
    columns: int
    devices: int  # for each weight
    vectors: float  # the input vectors that it was given, with the repeats of bound management
    conversions: int  # of each column for each vector, before the technology's sign phases
    load: float  # in S: over all vectors, passes and devices, the sum of conductance times the share of full power


class Part(nn.Module):
    """One job of a crossbar's layer. Each layer has its own parts, which `Crossbar.build_*` make.

    `configure` builds them again, so a part reads its settings from `self.chip` and need not watch for changes. The
    new part takes over the parameters and buffers that do not follow from the settings.

    Args:
        chip: The `Crossbar` whose settings the part follows.
    """

    def __init__(self, chip: Any) -> None:
        super().__init__()
        self.chip = chip

    def cost(self, work: TileWork, technology: Technology) -> Estimate:
        """This part's energy, time and area for all the `work` of one tile."""
        return Estimate()
