"""How far each layer is from the same layer of the digital model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from analognn._display import Part, Table, Tabular
from analognn._torch_private import in_backward
from analognn.analysis.grouping import EffectTallies, Layers
from analognn.analysis.isolation import untouched
from analognn.analysis.probing import LossFunction, ProbedPass, checked_loss
from analognn.analysis.to_json import to_plain
from analognn.graph import Network
from analognn.graph.introspect import Edge, EditList, copy_tree, display, generators_restored, planner_of
from analognn.kernels import derive, next_key, observe, stream_id


@dataclass(frozen=True)
class LayerQuality:
    """One row of a `Diagnosis`. A figure is None where it does not apply, and a ratio is infinite without an error.

    Attributes:
        layer: The layer's name.
        snr_db: The signal-to-noise ratio of its output, in dB. It is the power of the digital layer's output over that
            of the difference, and includes the errors of all earlier layers.
        own_snr_db: The same ratio when the layer is given the digital model's input, so that only its own error counts.
        effective_bits: The bits of an ideal converter that does as well, `(own_snr_db - 1.76) / 6.02`.
        clipped: The largest share of elements that one of its effects clips.
        clipped_at: The name of that effect.
        gradient_cosine: The cosine between its parameters' gradient and the digital model's. 1 is the same direction.
    """

    layer: str
    snr_db: float | None  # of its output, with the errors of all layers before it
    own_snr_db: float | None  # when it is given the digital model's input
    effective_bits: float | None  # (own_snr_db - 1.76) / 6.02
    clipped: float | None  # the largest share of elements that one of its effects clips
    clipped_at: str | None  # that effect
    gradient_cosine: float | None  # between its parameters' gradient and the digital model's


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Tabular):
    """How far each layer is from the digital one, from `diagnose`. It prints as a table.

    Attributes:
        layers: A `LayerQuality` for each layer, with its signal-to-noise ratios, its effective bits, the share of its
            values that clip, and the cosine between its gradient and the digital one.
        snr_db: The signal-to-noise ratio in dB before and after each layer and at its parameters, by the site's name.
        clipped: The share of the elements that each effect clips, by the effect's name.
        outputs: The output of each layer, by the site's name.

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
        """A sentence that names the weakest layer, and says what clips in it."""
        if (row := self.weakest) is None:
            return "No layer differs from the digital model."
        text = f'"{row.layer}" adds most error: its own signal-to-noise ratio is {row.own_snr_db:.1f} dB.'
        return text + (f" {row.clipped_at} clips {row.clipped:.1%} of its values." if row.clipped else "")

    def to_dict(self) -> dict[str, Any]:
        """Give the figures and the verdict as values that JSON can hold."""
        figures = to_plain({"layers": self.layers, "snr_db": self.snr_db, "clipped": self.clipped})
        return figures | {"weakest": self.weakest and self.weakest.layer, "verdict": self.verdict}

    def _parts(self) -> list[Part]:
        headers = "layer", "SNR, dB", "own SNR, dB", "bits", "clipped", "by", "gradient cosine"
        formats = "", ".1f", ".1f", ".1f", ".1%", "", ".3f"
        weakest = self.weakest
        marked = next((at for at, row in enumerate(self.layers) if row is weakest), None)
        table = Table(headers, list(map(astuple, self.layers)), formats, marked)
        return [table, self.verdict] if self.layers else [self.verdict]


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
    loss_fn, tallies, planner = checked_loss(loss_fn), EffectTallies(), planner_of(net)
    with untouched(net), torch.set_grad_enabled(loss_fn is not None):
        with generators_restored():
            seed = next_key()
        arguments = copy_tree((args if type(args) is tuple else (args,), dict(kwargs or {})))
        layers = Layers(planner.plan_for(*arguments))
        digital = _Digital(Network(net.source, EditList(), planner.example), seed, layers).run(loss_fn, args, kwargs)
        with observe(tallies):
            analog = _Compared(net, digital, alone=False).run(loss_fn, args, kwargs)
        layers = Layers(planner.plan_for(*arguments))  # that call may have added effects
        cosines = {
            layer: _cosine((analog.gradient(p), digital.gradient(p)) for p in parameters)
            for layer, parameters in layers.parameters.items()
        }
        analog.forget_gradients()
        digital.forget_gradients()
        # Each analog layer again, on the digital model's input, so that none is blamed for what it was given.
        local = _Compared(net, digital, alone=True).run(None, args, kwargs)
    clipped = {layers.info(effect).name: tally.share for effect, tally in tallies.items() if tally.share is not None}
    return Diagnosis(
        tuple(_rows(layers, tallies, analog, local, cosines)),
        {name: _snr([powers]) for name, powers in analog.powers.items()},
        clipped,
        analog.outputs,
    )


class _Aligned(ProbedPass):
    """Reseeds torch round every module, so that dropout is the same whatever else has drawn numbers."""

    def __init__(self, net: Network, seed: int, layers: Layers) -> None:
        super().__init__(net)
        self.seed, self.layers = seed, layers

    def run(self, loss_fn: LossFunction | None, args: Any, kwargs: dict[str, Any] | None) -> Self:
        with untouched(self._net):
            self.forward(args, kwargs)
            if loss_fn is not None:
                self.descend(loss_fn)
        self.output = None
        return self

    def probe(self, edge: Edge, x: Tensor) -> Tensor:
        if edge.kind in ("before", "after") and not edge.frame.is_operation:
            seed = derive(self.seed, stream_id(edge.name))
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
        is_of_a_layer = edge.kind in ("before", "after") and edge.frame.path in self.layers.parameters
        return self.look(edge, x) if (is_of_a_layer or edge.kind == "param") and not in_backward() else x

    def look(self, edge: Edge, x: Tensor) -> Tensor:
        raise NotImplementedError


class _Digital(_Aligned):
    """Keeps each layer's input and output. Parameters are not copied, as they are there to compare with anyway."""

    def __init__(self, net: Network, seed: int, layers: Layers) -> None:
        super().__init__(net, seed, layers)
        self.values: dict[str, Tensor] = {}

    def look(self, edge: Edge, x: Tensor) -> Tensor:
        is_shared = edge.kind == "param" and isinstance(x, nn.Parameter)
        self.values[edge.name] = x.detach() if is_shared else x.detach().clone()
        return x


class _Compared(_Aligned):
    """Compares each tensor as it comes. With `alone`, each layer's output then gives way to the digital one."""

    def __init__(self, net: Network, digital: _Digital, alone: bool) -> None:
        super().__init__(net, digital.seed, digital.layers)
        self._digital, self._alone = digital.values, alone
        self.powers: dict[str, tuple[float, float]] = {}  # of the signal and of the error, by site
        self.sites: dict[str, list[str]] = defaultdict(list)  # of each layer's outputs
        self.outputs: dict[str, Tensor] = {}

    def look(self, edge: Edge, x: Tensor) -> Tensor:
        if edge.kind == "after":
            self.sites[edge.frame.path].append(edge.name)
            if not self._alone:
                self.outputs[edge.name] = x.detach().clone()
        ideal = self._digital.get(edge.name)
        if ideal is None or x.is_nested or ideal.is_nested or x.shape != ideal.shape:
            return x
        if edge.kind == "after" or not self._alone:
            self.powers[edge.name] = _powers(x.detach(), ideal)
        return ideal.to(x, copy=True) if self._alone and edge.kind == "after" else x

    def snr(self, layer: str) -> float | None:
        found = [self.powers[name] for name in self.sites[layer] if name in self.powers]
        return _snr(found) if found else None


def _rows(
    layers: Layers, tallies: EffectTallies, analog: _Compared, local: _Compared, cosines: dict[str, float | None]
) -> Iterator[LayerQuality]:
    clipping = defaultdict(list)
    for effect, tally in tallies.items():
        if tally.share is not None and (info := layers.info(effect)).forward:
            clipping[info.layer].append((tally.share, info.name))
    for layer in analog.sites:
        own = local.snr(layer)
        share, where = max(clipping[layer], default=(None, None))
        bits = None if own is None else (own - 1.76) / 6.02
        yield LayerQuality(
            display(layer), analog.snr(layer), own, bits, share, where if share else None, cosines.get(layer)
        )


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Side by side in double precision, in which a large tensor would not fit at once."""
    wide = torch.complex128 if any(x.is_complex() for x in tensors) else torch.float64
    for parts in zip(*(x.to_dense().flatten().split(2**20) for x in tensors), strict=True):
        yield tuple(part.to("cpu", wide) for part in parts)


def _dot(a: Tensor, b: Tensor) -> float:
    return float(torch.vdot(a, b).real)


def _powers(actual: Tensor, ideal: Tensor) -> tuple[float, float]:
    """Equal infinities, as in an attention mask, are neither signal nor error."""
    signal = error = 0.0
    for a, b in _pieces(actual, ideal):
        finite, difference = torch.where(b.isinf(), 0, b), torch.where(a == b, 0, a - b)
        signal, error = signal + _dot(finite, finite), error + _dot(difference, difference)
    return signal, error


def _snr(powers: list[tuple[float, float]]) -> float:
    signal, error = map(sum, zip(*powers, strict=True))
    if not error:
        return math.inf
    return -math.inf if signal / error == 0 else 10 * math.log10(signal / error)


def _cosine(pairs: Iterable[tuple[Tensor | None, Tensor | None]]) -> float | None:
    """A gradient that never arrived counts as 0. So does the cosine, if none of it did."""
    product = used_power = true_power = 0.0
    for used, true in pairs:
        used_power += 0.0 if used is None else sum(_dot(a, a) for (a,) in _pieces(used))
        true_power += 0.0 if true is None else sum(_dot(a, a) for (a,) in _pieces(true))
        if used is not None and true is not None:
            product += sum(_dot(a, b) for a, b in _pieces(used, true))
    if not true_power:
        return None
    return product / math.sqrt(used_power * true_power) if used_power else 0.0


def _nan_lowest(value: Any) -> float:
    return -math.inf if math.isnan(value) else value
