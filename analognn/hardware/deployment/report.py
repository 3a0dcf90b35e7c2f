"""What `adapt` tried, and what it kept."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from analognn._display import Part, Table, Tabular


class RemedyTrial(NamedTuple):
    remedy: str
    without: float
    with_it: float
    kept: bool


@dataclass(frozen=True, repr=False)
class AdaptReport(Tabular):
    """What `adapt` tried, and what it kept. It prints as a table.

    Attributes:
        measure: What the figures are. It is "KL divergence" or "relative error" from the digital model's output, or
            "metric" for your own.
        before: That figure with calibration alone.
        after: That figure at the end.
        remedies: A row for each remedy, in the order in which they were judged. It has the `remedy`, the figure
            `without` it and `with_it`, and whether it was `kept`. Both trials of a row have all the other remedies that
            were on at that time.
        analog_share: The fraction of the multiply-accumulates that are on chips. It is None for a module that contains
            several networks.
    """

    measure: str  # "KL divergence", "relative error" or "metric"
    before: float  # with calibration alone
    after: float
    remedies: tuple[RemedyTrial, ...]  # in the order in which they were judged
    analog_share: float | None  # None for a module that contains several networks

    def to_dict(self) -> dict[str, Any]:
        """Give the attributes as a dict of plain values."""
        return asdict(self) | {"remedies": [trial._asdict() for trial in self.remedies]}

    def _parts(self) -> list[Part]:
        rows = [(*trial[:3], "yes" if trial.kept else "no") for trial in self.remedies]
        table = Table(("remedy", "without it", "with it", "kept"), rows, ("", ".4g", ".4g", ""))
        what = "The metric" if self.measure == "metric" else f"The {self.measure} from the digital model's output"
        lines = [f"{what} is {self.after:.4g}. With calibration alone it was {self.before:.4g}."]
        if self.analog_share is not None:
            lines.append(f"Analog multiply-accumulates: {self.analog_share:.1%}.")
        return [table, "\n".join(lines)] if rows else ["\n".join(lines)]
