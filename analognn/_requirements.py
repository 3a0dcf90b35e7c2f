"""What a setting may be: a number's limits, or a few choices.

Effects, the descriptions of hardware and experiment files all state their settings with these, and word their
errors from them. Importing this costs nothing, so a bad experiment file is refused without waiting for torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import and_, ge, gt, le, lt
from typing import Any

_TESTS = {"at_least": ge, "above": gt, "at_most": le, "below": lt}
_WORDS = {"at_least": "at least", "above": "greater than", "at_most": "at most", "below": "below"}


@dataclass(frozen=True)
class Requirement:
    """`holds(value)` says whether a value is allowed. `wanted` describes the allowed ones, to follow "must be"."""

    wanted: str
    holds: Callable[[Any], Any]

    def __call__(self, label: str, value: Any) -> None:
        if not self.holds(value):
            raise ValueError(f"{label} must be {self.wanted}, not {value!r}.")


def within(*, finite: bool = True, **sides: float | None) -> Requirement:
    """A number's limits: `at_least`, `above`, `at_most` and `below`. NaN is never within them.

    For a tensor, `holds` gives a mask.
    """
    limits = {side: limit for side, limit in sides.items() if limit is not None}

    def holds(value: Any) -> Any:
        usable = abs(value) < math.inf if finite else value == value
        return reduce(and_, (_TESTS[side](value, limit) for side, limit in limits.items()), usable)

    return Requirement(" and ".join(f"{_WORDS[side]} {limit:.10g}" for side, limit in limits.items()), holds)


def one_of(*options: Any) -> Requirement:
    """A few choices. The type counts too, so that 1 is not taken for True."""
    typed = [(type(option), option) for option in options]
    return Requirement(" or ".join(map(repr, options)), lambda value: (type(value), value) in typed)
