"""One row of `evaluate_chips`, while its metric runs."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any


class ChipRow:
    """The chip and the age that the row names. While it is open, layers keep them whatever their weights do.

    Layers also note here how they last ran, so that a row which was measured on something else can be refused. A copy
    of the network that the metric makes belongs to the same row, and a pickled one to none.
    """

    def __init__(self, seed: int, age: float | None) -> None:
        self.seed, self.age, self.is_open = seed, age, True
        self.mismatches: dict[object, str | None] = {}  # by layer, how its last run differed from the row
        self.programmed: set[object] = set()  # the layers whose last run used their programmed devices
        self.afterwards = ExitStack()  # takes off what was fitted to this row's chip, before the next row

    def close(self) -> dict[object, str | None]:
        """Let go of the layers, and return their mismatches."""
        mismatches, self.mismatches, self.programmed, self.is_open = self.mismatches, {}, set(), False
        return mismatches

    def __deepcopy__(self, memo: dict[int, Any]) -> ChipRow:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
