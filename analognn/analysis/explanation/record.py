"""The record of one step."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from analognn.analysis.drawing.framing import WebPage
from analognn.analysis.probing import Readings
from analognn.analysis.to_json import graph_data, to_plain
from analognn.graph import GraphError, Site

if TYPE_CHECKING:
    import networkx as nx

FORMAT = 1
_MAX_SHOWN = 400  # nodes of the forward graph, up to which a notebook shows the page


@dataclass(frozen=True, eq=False)
class Value:
    """One result of a node. `grad` is the whole gradient that arrived at it."""

    name: str
    node: str
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    value: Tensor = field(repr=False)
    grad: Tensor | None = field(repr=False)


@dataclass(frozen=True, eq=False)
class Contribution:
    """What the backward step of `node` sent to the value `operand`, which is its input number `position`."""

    node: str
    position: int
    operand: str
    grad: Tensor = field(repr=False)


@dataclass(frozen=True, eq=False)
class BackwardStep:
    node: str
    kind: str  # as in the backward graph
    rule: str
    formula: str | None
    incoming: tuple[Tensor | None, ...] = field(repr=False)  # for each of the node's results
    contributions: tuple[Contribution, ...]


@dataclass(frozen=True, eq=False)
class Sum:
    """The gradients that meet where the value `operand` fans out."""

    node: str
    operand: str
    terms: tuple[Contribution, ...]
    total: Tensor | None = field(repr=False)


@dataclass(frozen=True)
class Stop:
    """Where a gradient ends. `share` is the part of the elements that it ends for."""

    node: str
    what: str
    reason: Literal["detached", "clipped", "integer", "frozen"]
    share: float = 1.0


@dataclass(frozen=True)
class Effect:
    """An element-wise effect that ran in `node`. `clipped` is a share, and None if the effect cannot clip."""

    node: str
    name: str
    settings: str
    formula: str | None
    derivative: str | None
    clipped: float | None


@dataclass(frozen=True, eq=False)
class Explanation:
    """The record of one step, from `explain`. `value(site)` and `grad(site)` give the tensors at any of its `sites`.

    Attributes:
        loss: The step's loss. If the step was forward only, it is None, and there is no backward record.
        values: Each result of a node, by name, with its `shape`, `dtype`, `value` and `grad`.
        backward: Each backward step, with its `node`, its `rule`, its `formula`, the `incoming` gradients, and its
            `contributions` to the node's inputs.
        sums: Each place where several gradients meet, with their `terms` and their `total`.
        stops: Each place where a gradient ends, with the `reason`, and the `share` of the elements that it ends for.
        effects: Each effect that ran, with its `formula`, its `derivative`, and the share that it `clipped`.
        forward_graph: The step's forward graph, as in `net.forward_graph`.
        backward_graph: Its backward graph.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> step = ann.explain(net, torch.sum, x)
        >>> "after(0)" in step.sites
        True
    """

    loss: float | None
    values: dict[str, Value]
    backward: tuple[BackwardStep, ...]
    sums: tuple[Sum, ...]
    stops: tuple[Stop, ...]
    effects: tuple[Effect, ...]
    forward_graph: nx.MultiDiGraph[str]
    backward_graph: nx.MultiDiGraph[str]
    _readings: Readings

    def __repr__(self) -> str:
        loss = "forward only" if self.loss is None else f"loss {self.loss:.6g}"
        return f"<Explanation: {loss}, {len(self.values)} values, {len(self.backward)} backward steps>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        if len(self.forward_graph) <= _MAX_SHOWN and (frame := WebPage(self.to_html())._repr_html_()):
            return {"text/plain": repr(self), "text/html": frame}
        return {"text/plain": f"{self!r}\nIts page is too large for a notebook. Write to_html() to a file."}

    @property
    def sites(self) -> list[str]:
        """The name of every site of this step. `value` and `grad` take these too."""
        return list(self._readings)

    def value(self, site: Site | str) -> Any:
        """The tensor at `site`, after its splices; or a dict by node name, if there are several."""
        return self.grad(site) if isinstance(site, Site) and site.backward else self._readings.value(site)

    def grad(self, site: Site | str) -> Any:
        """The gradient at `site`, or None if none arrived. A parameter's is what `.grad` would receive."""
        if self.loss is None:
            raise GraphError("This explanation is forward only. Give explain() a loss_fn to get gradients.")
        return self._readings.grad(site)

    def to_dict(self) -> dict[str, Any]:
        """Give the record as values that JSON can hold.

        Small tensors are there in full, and large ones as statistics and a histogram.
        """
        graphs = {"forward": graph_data(self.forward_graph)}
        if self.loss is not None:
            graphs["backward"] = graph_data(self.backward_graph)
        parts = {name: getattr(self, name) for name in ("loss", "backward", "sums", "stops", "effects")}
        inside = (reading for reading in self._readings.values() if reading.edge.point)
        parts["values"] = list(self.values.values())
        parts["on_chip"] = [
            {"layer": r.edge.frame.path, "name": r.edge.name, "value": r.value, "grad": r.grad} for r in inside
        ]
        return {"format": FORMAT, "graphs": graphs} | to_plain(parts)

    def to_json(self) -> str:
        """Give the result of `to_dict` as JSON text."""
        return json.dumps(self.to_dict(), allow_nan=False)

    def to_html(self) -> str:
        """One page that works offline: both graphs, where a click on a node shows its record."""
        from analognn.analysis.drawing.page import render

        return render("One step", step=self.to_dict())
