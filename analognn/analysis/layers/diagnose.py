"""How far each layer is from the same layer of the digital model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field
from typing import Any

import torch
from torch import Tensor

from analognn.analysis.grouping import EffectTallies, Layers
from analognn.analysis.isolation import untouched
from analognn.analysis.probing import LossFunction, ProbedPass, Readings, checked_loss
from analognn.analysis.to_json import to_plain
from analognn.graph import Network
from analognn.graph.introspect import Edge, EditList, display, generators_restored, planner_of
from analognn.kernels import derive, next_key, observe, stream_id


@dataclass(frozen=True)
class LayerQuality:
    """A figure is None where it does not apply, and a ratio is infinite where there is no error."""

    layer: str
    snr_db: float | None  # of its output, with the errors of all layers before it
    own_snr_db: float | None  # when it is given the digital model's input
    effective_bits: float | None  # (own_snr_db - 1.76) / 6.02
    clipped: float | None  # the largest share of elements that one of its effects clips
    clipped_at: str | None  # that effect
    gradient_cosine: float | None  # between its parameters' gradient and the digital model's


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """How far each layer is from the digital one, from `diagnose`.

    Each row of `layers` has a layer's signal-to-noise ratios in dB, its effective bits, the share of its values that
    clip, and the cosine between its gradient and the digital one. `weakest` and `verdict` name the worst layer.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> print(ann.analysis.diagnose(net, None, x).verdict)
        "..." adds most error: ...
    """

    layers: tuple[LayerQuality, ...]
    snr_db: dict[str, float]  # by site: before and after each layer, and its parameters
    clipped: dict[str, float]  # by effect
    outputs: dict[str, Tensor] = field(repr=False)  # of the layers, by site

    @property
    def weakest(self) -> LayerQuality | None:
        """The layer that adds most error, if any adds some."""
        ratios = {row: row.own_snr_db for row in self.layers if row.own_snr_db not in (None, math.inf)}
        # NaN spreads to all later layers, so the first that has it is to blame.
        return min(ratios, key=lambda row: _nan_lowest(ratios[row]), default=None)

    @property
    def verdict(self) -> str:
        if (row := self.weakest) is None:
            return "No layer differs from the digital model."
        text = f'"{row.layer}" adds most error: its own signal-to-noise ratio is {row.own_snr_db:.1f} dB.'
        return text + (f" {row.clipped_at} clips {row.clipped:.1%} of its values." if row.clipped else "")

    def to_dict(self) -> dict[str, Any]:
        figures = to_plain({"layers": self.layers, "snr_db": self.snr_db, "clipped": self.clipped})
        return figures | {"weakest": self.weakest and self.weakest.layer, "verdict": self.verdict}

    def __repr__(self) -> str:
        from tabulate import tabulate

        headers = "layer", "SNR, dB", "own SNR, dB", "bits", "clipped", "by", "gradient cosine"
        formats = "", ".1f", ".1f", ".1f", ".1%", "", ".3f"
        table = tabulate(list(map(astuple, self.layers)), headers, floatfmt=formats, disable_numparse=[0, 5])
        return f"{table}\n\n{self.verdict}" if self.layers else self.verdict


def diagnose(net: Network, loss_fn: LossFunction | None, args: Any, kwargs: dict[str, Any] | None = None) -> Diagnosis:
    """Compare one step of a network, layer by layer, with the same step of its digital model. Nothing is changed.

    Both get the same dropout.

    Args:
        net: A network from `record`, `convert` or `from_graph`.
        loss_fn: A function from the network's output to one number. With None, only the forward pass runs.
        args: The input: one tensor, or a tuple of positional arguments.
        kwargs: The keyword arguments of the call.

    Returns:
        A `Diagnosis`, which prints as a table. Without a loss it has no gradient cosines.

    Raises:
        TypeError: `net` is a plain model, or `loss_fn` cannot be called.
        ValueError: `loss_fn` does not return one number.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> [row.layer for row in ann.analysis.diagnose(net, torch.sum, x).layers]
        ['0', '2']
    """
    loss_fn, tallies = checked_loss(loss_fn), EffectTallies()
    with untouched(net), torch.set_grad_enabled(loss_fn is not None):
        with generators_restored():
            seed = next_key()
        bare = Network(net.source, EditList(), planner_of(net).example)
        with observe(tallies):
            analog = _Aligned(net, seed).run(loss_fn, args, kwargs)
        layers = Layers(planner_of(net).plan_for(*analog.arguments))
        digital = _Aligned(bare, seed).run(loss_fn, args, kwargs)
        # Each analog layer again, on the digital model's input, so that none is blamed for what it was given.
        local = _Aligned(net, seed, _outputs(digital, layers)).run(None, args, kwargs)
    sites = {
        name: _snr(analog.readings, digital.readings, [name])
        for name, reading in analog.readings.items()
        if reading.edge.kind == "param"
        or (reading.edge.kind != "between" and reading.edge.frame.path in layers.parameters)
    }
    clipped = {layers.info(effect).name: tally.share for effect, tally in tallies.items() if tally.share is not None}
    return Diagnosis(
        tuple(_rows(layers, tallies, analog, digital, local)),
        {name: snr for name, snr in sites.items() if snr is not None},
        clipped,
        _outputs(analog, layers),
    )


def _is_output(edge: Edge, layers: Layers) -> bool:
    return edge.kind == "after" and edge.frame.path in layers.parameters


def _outputs(step: ProbedPass, layers: Layers) -> dict[str, Tensor]:
    return {name: reading.value for name, reading in step.readings.items() if _is_output(reading.edge, layers)}


class _Aligned(ProbedPass):
    """Reseeds torch round every module, so that dropout is the same whatever else has drawn numbers."""

    def __init__(self, net: Network, seed: int, given: dict[str, Tensor] | None = None) -> None:
        super().__init__(net, lambda edge: not edge.point)
        self._seed, self._given = seed, given or {}

    def run(self, loss_fn: LossFunction | None, args: Any, kwargs: dict[str, Any] | None) -> _Aligned:
        with untouched(self._net):
            self.forward(args, kwargs)
            if loss_fn is not None:
                self.descend(loss_fn)
        return self

    def probe(self, edge: Edge, x: Tensor) -> Tensor:
        if edge.kind in ("before", "after") and not edge.frame.is_operation:
            seed = derive(self._seed, stream_id(edge.name))
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
        x, other = super().probe(edge, x), self._given.get(edge.name)
        return other.to(x, copy=True) if other is not None and _comparable(other, x) else x


def _rows(
    layers: Layers, tallies: EffectTallies, analog: ProbedPass, digital: ProbedPass, local: ProbedPass
) -> Iterator[LayerQuality]:
    outputs, clipping = defaultdict(list), defaultdict(list)
    for name, reading in analog.readings.items():
        if _is_output(reading.edge, layers):
            outputs[reading.edge.frame.path].append(name)
    for effect, tally in tallies.items():
        if tally.share is not None and (info := layers.info(effect)).forward:
            clipping[info.layer].append((tally.share, info.name))
    for layer, names in outputs.items():
        own = _snr(local.readings, digital.readings, names)
        share, where = max(clipping[layer], default=(None, None))
        yield LayerQuality(
            display(layer),
            _snr(analog.readings, digital.readings, names),
            own,
            None if own is None else (own - 1.76) / 6.02,
            share,
            where if share else None,
            _cosine((analog.gradient(p), digital.gradient(p)) for p in layers.parameters[layer]),
        )


def _comparable(a: Tensor, b: Tensor) -> bool:
    return not (a.is_nested or b.is_nested) and a.shape == b.shape


def _power(x: Tensor) -> float:
    return float(x.to_dense().abs().to("cpu", torch.float64).square().sum())


def _snr(actual: Readings, ideal: Readings, names: list[str]) -> float | None:
    pairs = [(actual[name].value, ideal[name].value) for name in names if name in ideal and name in actual]
    if not (pairs := [(a, b) for a, b in pairs if _comparable(a, b)]):
        return None
    # Equal infinities, as in an attention mask, are neither signal nor error.
    signal = sum(_power(torch.where(b.isinf(), 0, b)) for _, b in pairs)
    error = sum(_power(torch.where(a == b, 0, a - b)) for a, b in pairs)
    if not error:
        return math.inf
    return -math.inf if signal / error == 0 else 10 * math.log10(signal / error)


def _cosine(pairs: Iterable[tuple[Tensor | None, Tensor | None]]) -> float | None:
    """A gradient that never arrived counts as 0. So does the cosine, if none of it did."""
    product = used_power = true_power = 0.0
    for used, true in pairs:
        used_power += 0.0 if used is None else _power(used)
        true_power += 0.0 if true is None else _power(true)
        if used is not None and true is not None:
            wide = torch.promote_types(used.dtype, torch.float64)
            product += float(torch.vdot(*(g.to_dense().flatten().to("cpu", wide) for g in (used, true))).real)
    if not true_power:
        return None
    return product / math.sqrt(used_power * true_power) if used_power else 0.0


def _nan_lowest(value: Any) -> float:
    return -math.inf if math.isnan(value) else value
