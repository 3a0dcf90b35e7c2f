"""The result of a search: the designs that no other beats in both metric and energy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from analognn._display import Part, Table, Tabular
from analognn._wording import in_units
from analognn.hardware.costs.record import allowance_remark, overhead_remark
from analognn.hardware.searching.point import DesignPoint
from analognn.hardware.searching.ranking import LayerCost
from analognn.hardware.technology import Technology

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Front(Tabular, Sequence[DesignPoint]):
    """The designs from `search` that no other beats in both metric and energy, as a list with the cheapest first.

    It prints as a table, and `ann.analysis.report` draws it. All figures are those of the final scoring.

    Attributes:
        points: The designs.
        uniform: The front of those in which all layers have the same settings.
        original: The network as it was given, with its own ranges.
        ranking: The layers, the most sensitive first, as `sensitivity` gives them.
        trials: The number of candidates that were tried.
        chips: The seeds of the chips of the final scoring.
        technology: The constants of the energies.
        notes: What was assumed.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> def metric(net):
        ...     return -(net(x) - model(x)).norm()
        >>> front = ann.hardware.search(net, metric, x, {"adc_bits": [4, 8]}, trials=2, progress=False)
        >>> front.cheapest(at_least=front[-1].metric) is front[-1]
        True
    """

    points: tuple[DesignPoint, ...]
    uniform: tuple[DesignPoint, ...]
    original: DesignPoint
    ranking: tuple[LayerCost, ...]
    trials: int
    chips: tuple[int, ...]
    technology: Technology
    notes: tuple[str, ...] = ()

    def __getitem__(self, index: Any) -> Any:
        return self.points[index]

    def __iter__(self) -> Iterator[DesignPoint]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    def cheapest(self, at_least: float) -> DesignPoint:
        """Pick the design with the least energy that is good enough.

        Args:
            at_least: The lowest metric that will do.

        Returns:
            The point.

        Raises:
            ValueError: No point reaches that.
        """
        for point in self.points:
            if point.metric >= at_least:
                return point
        raise ValueError(f"No point reaches a metric of {at_least}. The best has {self.points[-1].metric:.6g}.")

    def table(self) -> list[list[str]]:
        """Give the table of the designs as text, with its header."""
        rows = [["point", "metric", "std", "energy", "settings"]]
        for label, point in (*enumerate(self.points), ("as given", self.original)):
            spread = "" if point.std is None else f"{point.std:.2g}"
            rows.append([str(label), f"{point.metric:.4g}", spread, in_units(point.energy, "J"), point.in_words()])
        return rows

    @property
    def remarks(self) -> list[str]:
        """What a reader must know of these figures."""
        chips = f"{len(self.chips)} other chip{'s' if len(self.chips) > 1 else ''}"
        scored = f"The best of {self.trials} candidates, scored again on {chips} with fresh noise."
        scored += " An energy is that of the whole call, with all its samples."
        if self.points and all(own is None for own in self.points[0].settings.values()):
            scored += " The cheapest design is all digital. To compare analog ones, search with digital=False."
        return [scored, *self.notes, allowance_remark(self.technology), overhead_remark(self.technology)]

    def to_dict(self) -> dict[str, Any]:
        """Give it as values that JSON can hold."""
        points = {name: [point.to_dict() for point in getattr(self, name)] for name in ("points", "uniform")}
        others = {"trials": self.trials, "chips": list(self.chips), "remarks": self.remarks}
        return points | {"original": self.original.to_dict(), "technology": self.technology.to_dict()} | others

    def _parts(self) -> list[Part]:
        headers, *rows = self.table()
        return [Table(headers, rows), "\n".join(self.remarks)]


def unbeaten(things: Iterable[T], figures: Callable[[T], Any]) -> list[T]:
    """Those whose `figures` have a higher `metric` than all of less `energy`, the cheapest first."""
    scored = [(figures(thing), thing) for thing in things]
    known = [pair for pair in scored if math.isfinite(pair[0].metric) and math.isfinite(pair[0].energy)]
    front, best = [], -math.inf
    for one, thing in sorted(known, key=lambda pair: (pair[0].energy, -pair[0].metric)):
        if one.metric > best:
            front.append(thing)
            best = one.metric
    return front
