"""The candidates that a search tries before it lets the sampler choose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from analognn.hardware.searching.scoring import Score
from analognn.hardware.searching.space import Candidate

T = TypeVar("T")


def spread(things: Sequence[T], count: int) -> list[T]:
    """At most so many, evenly spaced, with the last and then the first among them."""
    if len(things) <= count:
        return list(things)
    return [things[len(things) - 1 - round(at * (len(things) - 1) / max(count - 1, 1))] for at in range(count)][::-1]


def digital_first(best: Candidate, losses: Sequence[float]) -> list[Candidate]:
    """The best uniform candidate with its most sensitive layer digital, then its two most sensitive, and then all."""
    order = sorted(range(len(best)), key=lambda place: -losses[place])
    counts = dict.fromkeys((1, 2, len(best)))
    return [tuple(None if place in order[:count] else one for place, one in enumerate(best)) for count in counts]


def upgrades(
    uniform: Sequence[Candidate], scores: Mapping[Candidate, Score], losses: Sequence[float]
) -> list[Candidate]:
    """Ways from each candidate of the uniform front to the best, which come last in `uniform`.

    Layers get the best settings one after another. The first is the one that loses most on its chip, for each joule
    that the better settings would add. So a small layer is soon exact, and a large and tolerant one stays coarse.
    """
    best, found = uniform[-1], list[Candidate]()
    # A layer that seems to lose nothing may only be lost in the metric's noise. It is still worth a cheap upgrade.
    floor = 0.01 * max(*losses, 0) or 1.0
    for start in uniform[:-1]:
        extra = [max(high - low, 1e-30) for high, low in zip(scores[best].layers, scores[start].layers, strict=True)]
        order = sorted(range(len(best)), key=lambda place: -max(losses[place], floor) / extra[place])
        ways = [
            tuple((best if place in order[:count] else start)[place] for place in range(len(best)))
            for count in range(1, len(best))
        ]
        # Of steps that together add under a tenth of the energy, only the last is worth a trial.
        spent = 0.0
        for count, way in enumerate(ways, 1):
            spent += extra[order[count]]
            if spent > 0.1 * sum(extra):
                found.append(way)
                spent = 0.0
    return list(dict.fromkeys(found))
