"""What each layer's hardware costs, or each of its effects, found by turning it on and off."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass
from typing import Any, Literal

from analognn._display import Part, Table, Tabular
from analognn._progress import tqdm
from analognn.analysis.isolation import untouched
from analognn.analysis.layers.switches import EffectSwitches, LayerSwitches
from analognn.analysis.to_json import to_plain
from analognn.graph import GraphError, Network
from analognn.hardware.searching.ranking import LayerCost, rank


@dataclass(frozen=True, repr=False)
class Ranking(Tabular):
    """What each layer's hardware costs, from `sensitivity`, in the units of its metric. It prints as a table.

    Attributes:
        digital: The metric with every layer digital.
        analog: The metric with every layer on its hardware.
        layers: A `LayerCost` for each layer or effect, the costliest first.
        by: "layer" or "effect", which is what was ranked.
        note: A remark that is printed under the table. It may be empty.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ranking = ann.analysis.sensitivity(net, lambda net: -(net(x) - model(x)).norm(), progress=False)
        >>> ranking.analog < ranking.digital
        True
    """

    digital: float
    analog: float
    layers: tuple[LayerCost, ...]  # the costliest first
    by: str = "layer"
    note: str = ""

    @property
    def verdict(self) -> str:
        """A sentence that names the costliest layer or effect, and gives the metric without it."""
        top = self.layers[0]
        if not top.cost > 0:
            return "No effect lowers the score." if self.by == "effect" else "No layer's hardware lowers the score."
        change = f"from {self.analog:.3g} to {top.without:.3g}"
        remedy = "turning only it off" if self.by == "effect" else "making only it digital"
        return f'"{top.layer}" costs most: {remedy} takes the score {change}.'

    def to_dict(self) -> dict[str, Any]:
        """Give the figures and the verdict as values that JSON can hold."""
        return to_plain(self) | {"verdict": self.verdict}

    def _parts(self) -> list[Part]:
        headers = "layer", "cost", "only it analog", "only it digital"
        if self.by == "effect":
            headers = "effect", "cost", "only it on", "only it off"
        marked = 0 if self.layers and self.layers[0].cost > 0 else None
        table = Table(headers, list(map(astuple, self.layers)), ("", ".4f", ".4f", ".4f"), marked)
        return [table, f"All digital: {self.digital:.4f}. All analog: {self.analog:.4f}. {self.note}".rstrip()]


def sensitivity(
    net: Network, metric: Callable[[Network], Any], by: Literal["layer", "effect"] = "layer", *, progress: bool = True
) -> Ranking:
    """Rank layers, or a chip's imperfections, by how much of a metric they cost. `net` is left as it was.

    Args:
        net: A converted or edited network.
        metric: A function from a network to one number, where higher is better. It must call the network that it is
            given, which is a copy. It runs twice for each row and twice more, in evaluation mode, without gradients,
            and each time with the same noise.
        by: "layer" turns each layer's chip, splices and replacement on and off. "effect" does that to each of the
            chip's imperfections in all layers, at the present seed and age, and to each splice or replacement.
        progress: Whether to show a progress bar.

    Returns:
        A `Ranking`, which prints as a table.

    Raises:
        GraphError: The network has no chip and no forward splice.
        TypeError: The metric does not return one number.
        ValueError: `by` is neither choice, or the metric calls the original network.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ranking = ann.analysis.sensitivity(net, lambda net: -(net(x) - model(x)).norm(), progress=False)
    """
    if by not in ("layer", "effect"):
        raise ValueError(f'by={by!r} is unknown. Give "layer" or "effect".')
    with untouched(net):
        switches = (LayerSwitches if by == "layer" else EffectSwitches)(net)
        if not (everything := switches.names()):
            raise GraphError("This network has no hardware and no forward splice to rank. Use convert() or splice().")
        with tqdm(total=2 * len(everything) + 2, desc="sensitivity", leave=False, disable=not progress) as bar:

            def score(analog: Collection[str]) -> float:
                bar.update()
                return switches.score(analog, metric)

            analog = score(everything)
            everything = switches.names()  # the metric may have reached layers that had never run
            bar.total = 2 * len(everything) + 2
            digital, rows = rank(everything, score, analog)
    return Ranking(digital, analog, rows, by, switches.note)
