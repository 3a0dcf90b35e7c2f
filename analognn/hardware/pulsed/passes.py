"""The forward and the backward product of one call, each through its own converters.

    x ─▶ DAC ─▶ "inputs" ─▶ array ─▶ "sums" ─▶ noise, ADC ─▶ y
    ◀─ ADC, noise ◀─ "inputs" ◀─ array ◀─ "sums" ◀─ DAC ◀─ gradient

These three stages are one autograd node. If something is spliced in or looks at the two sites, they are cut apart
there. The gradient of the weights is the exact one, from the input and the gradient as they were: pulses use those.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn._torch_private import direct_apply
from analognn.graph import GraphError, Product
from analognn.graph.introspect import current_host, display, loss_scale
from analognn.hardware.crossbar.circuit.bound_management import saturation
from analognn.hardware.pulsed.stepping import Stepping
from analognn.hardware.statistics import peaks
from analognn.hardware.technology.estimate import note_attempt
from analognn.kernels import Elementwise, Noise, derive, next_key, noise_scope

Span = tuple[int, int]  # the first line, and their number
_SILENT = 1e-30  # the scale of a vector of zeros


class RescaleReading(Elementwise):
    """Back into the model's units. A vector of zeros is not applied, so its result has no noise."""

    only_scales = True

    def formula(self, x: Tensor, noise: Noise, unit: Tensor) -> Tensor:
        return x * torch.where(unit > 2 * _SILENT, unit, 0.0)


class Wiring(NamedTuple):
    """A layer's arrays, and what lies round each. A converter that does nothing is None."""

    rows: tuple[Span, ...]  # of each array
    outputs: tuple[Span, ...]
    dac: nn.Module | None
    adc: nn.Module | None
    backward_dac: nn.Module | None
    backward_adc: nn.Module | None
    bound: float  # of the forward ADC
    repeats: tuple[int, ...]  # by which a vector that reaches the bound is divided in each further attempt


def _parts(x: Tensor, spans: Sequence[Span]) -> list[Tensor]:
    return [x] if len(spans) == 1 else [x.narrow(-1, *span) for span in spans]


def _joined(parts: Sequence[Tensor], spans: Sequence[Span]) -> Tensor:
    """The digital sum of the parts that have the same span, with the spans side by side."""
    if len(parts) == 1:
        return parts[0]
    sums: dict[Span, Tensor] = {}
    for part, span in zip(parts, spans, strict=True):
        sums[span] = sums[span] + part if span in sums else part
    return torch.cat(list(sums.values()), -1)


def _through(converter: nn.Module | None, parts: Sequence[Tensor], units: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts if converter is None else [converter(x, unit=unit) for x, unit in zip(parts, units, strict=True)]


def _sums(driven: Tensor, weights: Tensor) -> Tensor:
    return F.linear(driven, weights) if weights.ndim == 2 else driven.bmm(weights.mT)


class Passes:
    """Vectors are `[vectors, lines]`, or `[groups, vectors, lines]`. A sequence of tensors has one for each array.

    `gain` is the digital factor against drift. The matrix that the devices hold is given with it multiplied in.
    """

    def __init__(self, wiring: Wiring, stepping: Stepping, product: Product, gain: float) -> None:
        self.wiring, self.stepping, self.product, self.gain = wiring, stepping, product, gain
        self.key, self.number, self.parameter = next_key(), stepping.ledger.next_call(), product.parameter
        self.network_layers = list if (host := current_host.get()) is None else host.layers
        self.units: Sequence[Tensor] = ()  # every input vector's largest magnitude
        self.grad_units: Sequence[Tensor] = ()  # and every gradient's, in the backward pass

    def __call__(self, x: Tensor, matrix: Tensor, held: Tensor, bias: Tensor | None) -> Tensor:
        before, after = self.product.site("inputs"), self.product.site("sums")
        if not (before.is_open or after.is_open):
            return _all_stages(self, x, matrix, bias, held)
        x = x.detach() if before.stops or after.stops else x  # or the backward ADC would still give its noise
        weights, driven, x = self.arrays(held), _first_stage(self, x), x.detach()
        sums = [self._multiply(array, *one) for array, one in enumerate(zip(driven, weights, self.units, strict=True))]
        with torch.no_grad():
            y = self.read(x, weights, sums)
        return _last_stage(self, x, matrix.detach() if after.stops else matrix, bias, y, *sums)

    def arrays(self, held: Tensor) -> list[Tensor]:
        held = held if self.product.groups == 1 else held.unflatten(0, (self.product.groups, -1))
        parts, outputs = _parts(held, self.wiring.rows), self.wiring.outputs
        return parts if len(parts) == 1 else [one.narrow(-2, *span) for one, span in zip(parts, outputs, strict=True)]

    def drive(self, x: Tensor) -> Sequence[Tensor]:
        parts = _parts(x, self.wiring.rows)
        self.units = [peaks(part, _SILENT) for part in parts]
        driven = _through(self.wiring.dac, parts, self.units)
        for array, unit in enumerate(self.units):
            note_attempt(driven[array], unit, array=array)
        return driven

    def _multiply(self, array: int, driven: Tensor, weights: Tensor, unit: Tensor) -> Tensor:
        driven = self._through_site("inputs", array, driven, unit, self.gain)
        return self._through_site("sums", array, _sums(driven, weights), unit * self.gain, 1.0)

    def _through_site(self, point: str, array: int, x: Tensor, unit: Tensor, gain: float) -> Tensor:
        site = self.product.site(point, array).with_gradient_unit(partial(self._gradient_unit, array, gain))
        return site(x, unit, None, None)

    def _gradient_unit(self, array: int, gain: float) -> Tensor:
        """A site divides by the loss scale itself."""
        unit = self.grad_units[array] * gain
        return unit if (scale := loss_scale(unit.device)) is None else unit / scale

    def _with_gain(self, units: Sequence[Tensor]) -> Sequence[Tensor]:
        return units if self.gain == 1 else [unit * self.gain for unit in units]

    def read(self, x: Tensor, weights: Sequence[Tensor], sums: Sequence[Tensor]) -> Tensor:
        wiring = self.wiring
        readings = list(_through(wiring.adc, sums, self._with_gain(self.units)))
        for array, (reading, unit) in enumerate(zip(readings, self.units, strict=True)) if wiring.repeats else ():
            end = self.gain * saturation(wiring.bound, reading.dtype)
            if reading.numel() and (reading / unit).abs_().max().item() >= end:
                readings[array] = self._repeated(array, x.narrow(-1, *wiring.rows[array]), weights[array], reading, end)
        return _joined(readings, wiring.outputs)

    def _repeated(self, array: int, x: Tensor, weights: Tensor, reading: Tensor, end: float) -> Tensor:
        """Bound management. Each vector keeps its first attempt in which no output clipped."""
        unit = self.units[array]
        clipped = peaks(reading, 0.0) / unit >= end
        for factor in self.wiring.repeats:
            (driven,) = _through(self.wiring.dac, [x], wider := [factor * unit])
            note_attempt(driven, wider[0], {array: clipped}, array)
            sums = self._multiply(array, driven, weights, wider[0])
            (again,) = _through(self.wiring.adc, [sums], self._with_gain(wider))
            reading = torch.where(clipped, again, reading)
            if not (clipped := clipped & (peaks(again, 0.0) / wider[0] >= end)).any():
                break
        return reading

    def drive_backward(self, grad: Tensor) -> Sequence[Tensor]:
        parts = _parts(grad, self.wiring.outputs)
        self.grad_units = [peaks(part, _SILENT) for part in parts]
        with noise_scope(self.key):
            return _through(self.wiring.backward_dac, parts, self.grad_units)

    def read_backward(self, sums: Sequence[Tensor]) -> Tensor:
        with noise_scope(derive(self.key, -1)):
            return _joined(_through(self.wiring.backward_adc, sums, self._with_gain(self.grad_units)), self.wiring.rows)

    def digital_gradients(self, grad: Tensor, x: Tensor | None, wants_bias: bool) -> tuple[Tensor | None, ...]:
        """Of the matrix, if `x` was kept for that, and of the bias."""
        if torch.is_grad_enabled():
            raise GraphError(
                f'"{display(self.product.name)}" has an analog backward pass, which has no derivative. Call backward '
                "without create_graph."
            )
        of_matrix = None
        if x is not None:
            of_matrix = grad.t().mm(x) if grad.ndim == 2 else grad.mT.bmm(x).flatten(0, 1)
            self.stepping.note(self, x, grad, of_matrix)
        return of_matrix, None if not wants_bias else grad.sum(0) if grad.ndim == 2 else grad.sum(1).flatten()


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y.clone() if bias is None else y + (bias if y.ndim == 2 else bias.view(len(y), 1, -1))


class _AllStages(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, x: Tensor, matrix: Tensor, bias: Tensor | None, held: Tensor) -> Tensor:
        ctx.passes, weights, (_, wants_x, wants_matrix, *_) = passes, passes.arrays(held), ctx.needs_input_grad
        ctx.save_for_backward(x if wants_matrix else None, held if wants_x else None)
        return _with_bias(passes.read(x, weights, list(map(_sums, passes.drive(x), weights))), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        passes, (x, held), of_x = ctx.passes, ctx.saved_tensors, None
        digital = passes.digital_gradients(grad, x, ctx.needs_input_grad[3])
        if held is not None:
            of_x = passes.read_backward(list(map(torch.matmul, passes.drive_backward(grad), passes.arrays(held))))
        return None, of_x, *digital, None


class _FirstStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, x: Tensor) -> tuple[Tensor, ...]:
        ctx.passes = passes
        return tuple(one.detach() for one in passes.drive(x))

    @staticmethod
    def backward(ctx: Any, *sums: Tensor) -> tuple[None, Tensor]:
        return None, ctx.passes.read_backward(sums)


class _LastStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, x: Tensor, matrix: Tensor, bias: Tensor | None, y: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.passes = passes
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None)
        return _with_bias(y, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        digital = ctx.passes.digital_gradients(grad, *ctx.saved_tensors, ctx.needs_input_grad[3])
        return None, None, *digital, None, *ctx.passes.drive_backward(grad)


_all_stages, _first_stage, _last_stage = map(direct_apply, (_AllStages, _FirstStage, _LastStage))
