"""The base of a crossbar's parts."""

from __future__ import annotations

from typing import Any

from torch import nn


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
