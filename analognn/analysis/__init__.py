"""Looking inside a network. The records here know nothing of `drawing`, which only reads them."""

from analognn.analysis.drawing.picture import Picture, draw
from analognn.analysis.drawing.tensorboard_graphs import write_tensorboard
from analognn.analysis.drawing.tile_errors import draw_tiles
from analognn.analysis.explanation.record import Explanation
from analognn.analysis.explanation.run import explain
from analognn.analysis.history.history import History, StepNotKept
from analognn.analysis.layers.diagnose import Diagnosis, diagnose
from analognn.analysis.layers.sensitivity import Ranking, sensitivity
from analognn.analysis.reporting import report

__all__ = [
    "Diagnosis",
    "Explanation",
    "History",
    "Picture",
    "Ranking",
    "StepNotKept",
    "diagnose",
    "draw",
    "draw_tiles",
    "explain",
    "report",
    "sensitivity",
    "write_tensorboard",
]
