"""Several records on one web page."""

from __future__ import annotations

from analognn.analysis.explanation.record import Explanation
from analognn.analysis.layers.diagnose import Diagnosis
from analognn.analysis.layers.sensitivity import Ranking

_PLACES = {Explanation: "step", Diagnosis: "layers", Ranking: "ranking"}


def report(*records: Explanation | Diagnosis | Ranking, title: str = "Report") -> str:
    """One self-contained page, with at most one record of each kind."""
    from analognn.analysis.drawing.page import render

    kinds = [type(record) for record in records]
    if not kinds or len(set(kinds)) < len(kinds) or not set(kinds) <= _PLACES.keys():
        raise TypeError(
            f"report() got {', '.join(kind.__name__ for kind in kinds) or 'nothing'}. "
            "Pass a result of explain(), diagnose() or sensitivity(), or one of each."
        )
    parts = {_PLACES[type(record)]: record.to_dict() for record in records}
    return render(title, step=parts.get("step"), layers=parts.get("layers"), ranking=parts.get("ranking"))
