"""The signal chain of Shah and Youngblood (APL Machine Learning 1(2), 2023): normalise, round, add noise."""

# ruff: noqa: RUF009 (`setting` makes a dataclass field)
from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

from torch import Tensor, nn

from analognn.graph import Product
from analognn.graph.introspect import ChipPoint
from analognn.hardware.analog_product import Array, analog_product
from analognn.hardware.description import Description, setting
from analognn.hardware.layer import ChipLayer
from analognn.hardware.signal_chain.gains import Gain, input_level, output_level, weight_level
from analognn.hardware.statistics import wide
from analognn.hardware.tiles import Tiles
from analognn.kernels import Chain, Elementwise, Noise, StraightThrough
from analognn.kernels.runtime.sparse import dense
from analognn.nn import Clamp, GaussianNoise, LaplaceNoise, LpNorm, PoissonNoise, UniformNoise
from analognn.precision import ReducePrecision, StochasticReducePrecision

Normalization = Literal[
    "clamp", "l1", "l2", "l1_max", "l2_max", "l1_tensor", "l2_tensor", "l1_tensor_max", "l2_tensor_max"
]
Rounding = Literal["nearest", "stochastic"]
NoiseKind = Literal["gaussian", "laplace", "uniform", "poisson"]
Same = Literal["same"]

_SIGNALS = ("input", "weight", "output")
_OWN_NORMALIZATIONS = tuple(f"{signal}_normalization" for signal in _SIGNALS)
_ARRAY = Array()
_ROUNDINGS: dict[str, Callable[[int], nn.Module]] = {
    "nearest": ReducePrecision,
    "stochastic": StochasticReducePrecision,
}
_NOISES: dict[str, Callable[[float, int], nn.Module]] = {
    "gaussian": GaussianNoise.from_leakage,
    "laplace": LaplaceNoise.from_leakage,
    "uniform": UniformNoise.from_leakage,
    "poisson": PoissonNoise.from_leakage,
}


def _kind(default: str, *acts_through: str) -> Any:
    return setting(default, acts_through=acts_through, idle=(None, "same"))


@dataclass(frozen=True)
class SignalChain(Description):
    """A chip on which every signal has few levels and some noise, with no particular device in mind.

    Inputs and weights are normalised, rounded and given noise. Outputs are given noise, normalised and rounded. None
    leaves a step out.

    Args:
        precision: Values are rounded to multiples of `1 / precision`, so 16 gives 33 levels from -1 to 1.
        leakage: The chance that noise moves a value to another level, from 0 to below 1. It sets the noise's size.
        autorange: Adds gains, so that each signal fills [-1, 1], and makes the bias digital.
        normalization: "clamp" to [-1, 1], or "l1" or "l2" for the norm of each sample. Append "_tensor" for the norm of
            the whole tensor, and then "_max" to scale the largest magnitude to 1.
        rounding: "nearest" or "stochastic".
        noise: "gaussian", "laplace", "uniform" or "poisson".
        input_normalization: `normalization` for the input alone. "same" follows the common setting, here and below.
        input_rounding: `rounding` for the input alone.
        input_noise: `noise` for the input alone.
        weight_normalization: `normalization` for the weight and the bias alone.
        weight_rounding: `rounding` for the weight and the bias alone.
        weight_noise: `noise` for the weight and the bias alone.
        output_normalization: `normalization` for the output alone.
        output_rounding: `rounding` for the output alone.
        output_noise: `noise` for the output alone.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits, or needs another that is off.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> y = ann.convert(model, ann.hardware.SignalChain(precision=4), x)(x)
        >>> torch.equal(4 * y, (4 * y).round())
        True
    """

    precision: int | None = setting(16, off=None, at_least=1, below=2**31)
    leakage: float = setting(0.5, off=0.0, needs=("precision",), at_least=0, below=1)
    autorange: bool = setting(
        False, idle=(False,), acts_through=("normalization", "precision", "leakage", *_OWN_NORMALIZATIONS)
    )
    normalization: Normalization | None = setting("clamp", off=None)
    rounding: Rounding | None = _kind("nearest", "precision")
    noise: NoiseKind | None = _kind("gaussian", "leakage")
    input_normalization: Same | Normalization | None = _kind("same")
    input_rounding: Same | Rounding | None = _kind("same", "precision")
    input_noise: Same | NoiseKind | None = _kind("same", "leakage")
    weight_normalization: Same | Normalization | None = _kind("same")
    weight_rounding: Same | Rounding | None = _kind("same", "precision")
    weight_noise: Same | NoiseKind | None = _kind("same", "leakage")
    output_normalization: Same | Normalization | None = _kind("same")
    output_rounding: Same | Rounding | None = _kind("same", "precision")
    output_noise: Same | NoiseKind | None = _kind("same", "leakage")

    @classmethod
    def ideal(cls, **settings: Any) -> Self:
        """Make a chip with every imperfection off but for those given, to study them one at a time.

        Args:
            **settings: The settings to keep on. A kind of rounding brings the default `precision`, and a kind of noise
                the default `leakage` too. One that is named for a single signal then acts on that signal alone.

        Returns:
            The new description.

        Raises:
            ValueError: A name is unknown, or a value is not allowed.
            TypeError: A value has the wrong type.
        """
        for step, sizes in ("noise", {"leakage"}), ("rounding", {"leakage", "precision"}):
            if sizes.isdisjoint(settings) and any(cls._is_on(f"{signal}_{step}", settings) for signal in _SIGNALS):
                settings.setdefault(step, None)
        return super().ideal(**settings)

    def imperfections(self) -> list[str]:
        sizes = {"precision": "rounding", "leakage": "noise", "normalization": "normalization"}
        is_on = {"precision": self.precision, "leakage": self.leakage, "normalization": True}
        return [name for name, step in sizes.items() if is_on[name] and any(self._choice(s, step) for s in _SIGNALS)]

    def without(self, names: Collection[str]) -> Self:
        """Make a copy with some faults off, as `Description.without` does.

        The noise is measured in levels, so `precision` stays and only the rounding goes.
        """
        steps = [step for name, step in (("precision", "rounding"), ("normalization",) * 2) if name in names]
        off = {f"{signal}_{step}": None for signal in _SIGNALS for step in steps}
        return super().without(set(names) - {"precision"}).replace(**off)

    def check(self) -> None:
        for signal in _SIGNALS:
            self._effects(signal)  # Poisson noise cannot reach every leakage

    def build(self, product: Product) -> nn.Module:
        return SignalChainLayer(self, product)

    def _effects(self, signal: str) -> list[nn.Module]:
        normalization, rounding, noise = (self._choice(signal, step) for step in ("normalization", "rounding", "noise"))
        shaping = [_normalizer(normalization)] if normalization else []
        noises = []
        if self.precision and rounding:
            shaping.append(_ROUNDINGS[rounding](self.precision))
        if self.precision and self.leakage and noise:
            noises.append(_NOISES[noise](self.leakage, self.precision))
        effects = noises + shaping if signal == "output" else shaping + noises
        return [_ToUnitRange(), *effects, _FromUnitRange()] if self.autorange else effects

    def _choice(self, signal: str, step: str) -> str | None:
        own = getattr(self, f"{signal}_{step}")
        return getattr(self, step) if own == "same" else own


def _normalizer(name: str) -> nn.Module:
    if name == "clamp":
        return Clamp()
    norm, *variants = name.split("_")
    return LpNorm(int(norm[1:]), "tensor" if "tensor" in variants else "sample", "max" in variants)


class _ToUnitRange(Elementwise):
    only_scales = True

    def formula(self, x: Tensor, noise: Noise, level: Tensor) -> Tensor:
        return x / level


class _FromUnitRange(Elementwise):
    only_scales = True

    def formula(self, x: Tensor, noise: Noise, level: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * level if bias is None else x * level + bias


class SignalChainLayer(ChipLayer[SignalChain]):
    """One layer. Each gain is undone in the kernel that applied it, so the product sees the trained units."""

    def __init__(self, hardware: SignalChain, product: Product) -> None:
        super().__init__(hardware, product)
        # Also without autorange, so that `configure` can turn it on and the checkpoint keeps its keys.
        self.input_gain = Gain(input_level)
        self.output_gain = Gain(output_level)
        self.configure(hardware)

    def configure(self, hardware: SignalChain) -> None:
        super().configure(hardware)
        self.inputs = Chain(*hardware._effects("input")).train(self.training)
        self.weights = StraightThrough(*hardware._effects("weight")).train(self.training)
        self.outputs = Chain(*hardware._effects("output")).train(self.training)

    @contextmanager
    def calibration(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.input_gain.calibration())
            stack.enter_context(self.output_gain.calibration())
            yield

    @property
    def has_input_range(self) -> bool | None:
        return bool(self.input_gain.running > 0) if self.hardware.autorange else None

    def read_input_range(self) -> float | None:
        return float(self.input_gain.running) if self.has_input_range else None

    def write_input_range(self, value: float) -> None:
        self.input_gain.settle(self.input_gain.running.new_full((), value))

    @property
    def capture_obstacle(self) -> str | None:
        follows = self.hardware.autorange and self.training
        return "its gains would not follow the signals" if follows else super().capture_obstacle

    @property
    def takes_complex(self) -> bool:
        """Its levels are those of real signals, so only a chip that changes nothing does."""
        return not (len(self.inputs) or len(self.weights) or len(self.outputs))

    def share_lost(self, product: Product) -> float:
        chip, matrix = self.hardware, product.read()
        if not chip.precision or chip._choice("weight", "rounding") != "nearest" or matrix.is_meta:
            return 0.0
        matrix = wide(dense(matrix))
        scaled = matrix / weight_level(matrix) if chip.autorange else matrix
        if (normalization := chip._choice("weight", "normalization")) not in ("clamp", None):
            scaled = _normalizer(str(normalization))(scaled)
        kept = (scaled.abs() > 1 / (2 * chip.precision)).sum()
        return 1 - int(kept) / present if (present := int(matrix.count_nonzero())) else 0.0

    def chip_points(self, product: Product) -> dict[str, ChipPoint]:
        point = partial(ChipPoint, scaled=self.hardware.autorange)
        return {"inputs": point(self.inputs), "weights": point(self.weights), "sums": point(after=self.outputs)}

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        gains, weights, site = self.hardware.autorange, self.weights, self.weight_site(product)
        x = _through(product.site("inputs"), x, self.input_gain(x) if gains else None, self.inputs, None)
        level = self.made_once("level", lambda: (weight_level(matrix),))[0] if gains else None
        if site.is_open:
            matrix = held = _through(site, matrix, level, weights, None)
        elif isinstance(weights, StraightThrough):  # the product's node passes the gradient by, at no cost
            (held,) = self.made_once("held", lambda: (_through(site, matrix.detach(), level, weights, None),))
        else:
            matrix = held = self.made_once("held", lambda: (_through(site, matrix, level, weights, None),))[0]
        if bias is not None and not gains:
            bias = self.drawn_once("bias", partial(weights, bias))
        product.report(held, bias)
        (y,) = analog_product(_ARRAY, x, matrix, held, Tiles(product, matrix.shape[1:]), None if gains else bias)
        digital = {"bias": product.per_output(bias)} if gains and bias is not None else {}
        return _through(product.site("sums"), y, self.output_gain(y) if gains else None, None, self.outputs, **digital)


def _through(site: Any, x: Tensor, level: Tensor | None, *effects: Chain | None, **operands: Tensor) -> Tensor:
    return site(x, level, *effects, **operands) if level is None else site(x, level, *effects, level=level, **operands)
