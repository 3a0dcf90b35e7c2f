"""The signal chain of Shah and Youngblood (APL Machine Learning 1(2), 2023): normalise, round, add noise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.functional import linear

from analognn.graph import Product
from analognn.hardware.dense import tile_gradients
from analognn.hardware.description import Description, setting
from analognn.hardware.layer import ChipLayer
from analognn.hardware.signal_chain.gains import Gain, input_level, output_level, weight_level
from analognn.hardware.whole import Pass, Saved, WholeLayer, like_sums
from analognn.kernels import Chain, Elementwise, Noise, StraightThrough
from analognn.kernels.pinned import Unpinnable
from analognn.nn import Clamp, GaussianNoise, LaplaceNoise, LpNorm, PoissonNoise, UniformNoise
from analognn.precision import ReducePrecision, StochasticReducePrecision

Normalization = Literal[
    "clamp", "l1", "l2", "l1_max", "l2_max", "l1_tensor", "l2_tensor", "l1_tensor_max", "l2_tensor_max"
]
Rounding = Literal["nearest", "stochastic"]
NoiseKind = Literal["gaussian", "laplace", "uniform", "poisson"]
Same = Literal["same"]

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


@dataclass(frozen=True)
class SignalChain(Description):
    """Normalise, round and add noise before each layer and on its weights; add noise, normalise and round after it.

    Values are rounded to multiples of `1 / precision`, and `leakage` is the chance that noise moves one to another.
    `autorange` adds gains, so that each signal fills [-1, 1], and makes the bias digital.

    `normalization`, `rounding` and `noise` hold for all three signals, unless a signal's own setting is not "same".
    None leaves that step out.
    """

    precision: int | None = setting(16, off=None, at_least=1, below=2**31)
    leakage: float = setting(0.5, off=0.0, needs=("precision",), at_least=0, below=1)
    autorange: bool = False
    normalization: Normalization | None = setting("clamp", off=None)  # noqa: RUF009 (it is a dataclass field)
    rounding: Rounding | None = "nearest"
    noise: NoiseKind | None = "gaussian"
    input_normalization: Same | Normalization | None = "same"
    input_rounding: Same | Rounding | None = "same"
    input_noise: Same | NoiseKind | None = "same"
    weight_normalization: Same | Normalization | None = "same"
    weight_rounding: Same | Rounding | None = "same"
    weight_noise: Same | NoiseKind | None = "same"
    output_normalization: Same | Normalization | None = "same"
    output_rounding: Same | Rounding | None = "same"
    output_noise: Same | NoiseKind | None = "same"

    def check(self) -> None:
        for signal in ("input", "weight", "output"):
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
    def formula(self, x: Tensor, noise: Noise, level: Tensor) -> Tensor:
        return x / level


class _FromUnitRange(Elementwise):
    def formula(self, x: Tensor, noise: Noise, level: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * level if bias is None else x * level + bias


class SignalChainLayer(ChipLayer[SignalChain], WholeLayer):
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

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        if self.hardware.autorange:
            return self._forward_with_gains(x, matrix, bias, product)
        tensors = (x, matrix) if bias is None else (x, matrix, bias)
        if (y := self._as_one_node(_Pass, product, *tensors)) is not None:
            return y
        weights = self.weights
        x, matrix = self.inputs(x), weights(matrix)
        if bias is not None:
            bias = weights(bias)
        product.report(matrix, bias)
        return self.outputs(product(x, matrix, bias))

    def _forward_with_gains(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        x = self.inputs(x, level=self.input_gain(x))
        matrix = self.weights(matrix, level=weight_level(matrix))
        product.report(matrix, bias)
        y = product(x, matrix)
        if bias is None:
            return self.outputs(y, level=self.output_gain(y))
        return self.outputs(y, level=self.output_gain(y), bias=product.per_output(bias))


class _Pass(Pass):
    def __init__(self, layer: SignalChainLayer, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(layer, x)
        self.weights, self.outputs = self.pin("weights", matrix), self.pin("outputs", like_sums(x, matrix))
        self.biases = None if bias is None else self.pin("weights", bias)
        self.wants_bias = bias is not None and bias.requires_grad
        self.sizes, self.batch_axes = (matrix.shape[1],), tuple(range(x.ndim - 1))
        if not self.weights.is_straight:
            raise Unpinnable

    def forward(self, product: Product, x: Tensor, matrix: Tensor, bias: Any = None) -> tuple[Tensor, Saved]:
        driven, inside = self.inputs.forward(x)
        held = self.weights.forward(matrix)[0]
        if self.biases is not None:
            bias = self.biases.forward(bias)[0]
        product.report(held, bias)
        y, mask = self.outputs.forward(linear(driven, held, bias))
        return y, (driven, held if self.wants_x else None, inside, mask)

    def backward(self, grad: Tensor, driven: Tensor, held: Tensor, inside: Tensor | None, mask: Any) -> Saved:
        grad = self.outputs.backward(mask, grad)[0]
        grad_x, grad_matrix, _ = tile_gradients((grad,), driven, held, self.sizes, self.wants_x, True)
        if self.wants_x:
            grad_x = self.inputs.backward(inside, grad_x)[0]
        if self.biases is None:
            return grad_x, grad_matrix
        return grad_x, grad_matrix, grad.sum(self.batch_axes) if self.wants_bias else None
