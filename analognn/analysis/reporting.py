"""Several records on one web page."""

from __future__ import annotations

from typing import Any

from analognn.analysis.explanation.record import Explanation
from analognn.analysis.layers.diagnose import Diagnosis
from analognn.analysis.layers.sensitivity import Ranking
from analognn.hardware import Cost, Front

_PLACES = {Explanation: "step", Diagnosis: "layers", Ranking: "ranking", Cost: "cost", Front: "front"}


def report(*records: Explanation | Diagnosis | Ranking | Cost | Front, title: str = "Report") -> str:
    """Put several records on one web page that needs no other file.

    Args:
        *records: At most one result each of `explain`, `diagnose`, `sensitivity`, `cost` and `search`.
        title: The page's heading.

    Returns:
        The page, as HTML text.

    Raises:
        TypeError: No record is given, two of one kind, or something else.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> page = ann.analysis.report(ann.analysis.diagnose(net, None, x), title="Layers")
    """
    from analognn.analysis.drawing.page import render

    kinds = [type(record) for record in records]
    if not kinds or len(set(kinds)) < len(kinds) or not set(kinds) <= _PLACES.keys():
        raise TypeError(
            f"report() got {', '.join(kind.__name__ for kind in kinds) or 'nothing'}. "
            "Pass a result of explain(), diagnose(), sensitivity(), cost() or search(), or one of each."
        )
    parts: dict[str, Any] = {
        _PLACES[type(one)]: one if isinstance(one, Cost | Front) else one.to_dict() for one in records
    }
    return render(title, **parts)
