"""One layer on a crossbar.

Tensors stay in the model's units between the steps, and each chain of effects converts to the tile's units and back
inside its one loop. The backward pass is then the digital one, masked where a converter clipped.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from analognn.graph import Product
from analognn.hardware import after_step
from analognn.hardware.crossbar.effects import IRDrop, Magnitude, Normalize, ReadNoise, Rescale
from analognn.hardware.crossbar.input_range import InputRange
from analognn.hardware.crossbar.single_node import CrossbarPass
from analognn.hardware.dense import dense_tiles, is_dense
from analognn.hardware.layer import ProgrammedLayer
from analognn.hardware.statistics import peaks, spread
from analognn.hardware.tiles import cut, feeds, parts, stacks, write_pairs
from analognn.hardware.whole import WholeLayer
from analognn.kernels import Chain, StraightThrough, noise_scope, straight_through
from analognn.nn import GaussianNoise

if TYPE_CHECKING:
    from analognn.hardware.crossbar import Crossbar


class Weights(NamedTuple):
    """The matrix as the chip holds it during one call."""

    matrix: Tensor  # [outputs, rows], in the model's units
    scales: Tensor  # [tiles down the rows, outputs]: the weight that a full-scale device stands for


class CrossbarLayer(ProgrammedLayer["Crossbar"], WholeLayer):
    saved: ClassVar[dict[str, torch.dtype]] = ProgrammedLayer.saved | {"trained": torch.bool}

    def __init__(self, hardware: Crossbar, product: Product) -> None:
        super().__init__(hardware, product)
        self.trained = False  # whether an optimiser has changed a weight that the model computes
        self.range = InputRange(_learns_range(hardware))
        self._assemble()

    def _assemble(self) -> None:
        chip = self.hardware
        inputs, outputs = chip.input_effects(), chip.output_effects()
        self.inputs = Chain(Normalize(), *inputs, Rescale()) if inputs else None
        self.outputs = Chain(Normalize(), *outputs, Rescale()) if outputs else None
        self.weights = (
            StraightThrough(Normalize(), GaussianNoise(chip.train_noise), Rescale()) if chip.train_noise else None
        )
        self._has_ir_drop = any(isinstance(effect, IRDrop) for effect in outputs)
        self._has_read_noise = any(isinstance(effect, ReadNoise) for effect in outputs)
        self.magnitude = Magnitude() if self._has_ir_drop or self._has_read_noise else None
        self.train(self.training)

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        if self.trained and product.parameter is None:
            matrix = self._clipped(matrix)
        span = self.range
        if span.calibrating:
            span.calibrate_on(x)
            return product(x, matrix, bias)
        if self.training and torch.is_grad_enabled():
            if self.hardware.clip_sigma is not None:
                after_step.after_step(self, product.sources, CrossbarLayer._clip, product)
            if span.training and span.is_warm:
                tensors = (x, matrix, span.limit) if bias is None else (x, matrix, span.limit, bias)
                if (y := self._as_one_node(CrossbarPass, product, *tensors)) is not None:
                    return y
        sizes = cut(matrix.shape[1], self.hardware.rows)
        dense = self.outputs is not None and is_dense(x, matrix, product)
        held, scales = self._weights(matrix.detach() if dense else matrix, sizes, product)
        product.report(held, bias)
        limit = span.measure(x, product)
        driven = x if self.inputs is None else self.inputs(x, unit=limit)
        if dense:
            sums = iter(dense_tiles(driven, matrix, *span.operands(x), held, sizes))
        else:
            driven, held = span.learn(x, driven, held)
            if self.outputs is None:
                return product(driven, held, bias)
            sums = map(operator.call, feeds(driven, sizes, product), parts(held, sizes))
        return self._read_out(sums, driven, limit, Weights(held, scales), bias, product)

    def _weights(self, matrix: Tensor, sizes: tuple[int, ...], product: Product) -> Weights:
        chip = self.hardware
        if self.training:
            return _scaled(matrix, sizes, self.weights)
        if chip.device is None and not (chip.stuck_off or chip.stuck_on):
            return _scaled(matrix, sizes, None)
        held, scales = self.programmed(matrix, product)
        tracked = matrix.requires_grad and torch.is_grad_enabled()
        return Weights(straight_through(held, matrix) if tracked else held, scales)

    def _read_out(
        self, sums: Iterator[Tensor], x: Tensor, limit: Tensor, weights: Weights, bias: Tensor | None, product: Product
    ) -> Tensor:
        """Take each tile's sums through its converter, and add them up."""
        outputs, scales = self.outputs, weights.scales
        assert outputs is not None
        total = bias if bias is None or len(product.shape) == 2 else product.per_output(bias)
        analog = self.magnitude is not None
        if analog:
            sizes = cut(weights.matrix.shape[1], self.hardware.rows)
            drives, tiles = self._drives(x.detach(), limit, sizes, product), parts(weights.matrix.detach(), sizes)
        for index, scale in enumerate(scales):
            operands = {"unit": limit * (scale if len(product.shape) == 2 else product.per_output(scale))}
            if analog:
                tile = (tiles[index] / scale[:, None]).to(weights.matrix.dtype)
                operands |= self._column_sums(tile, *drives.pop(0))  # freed before the sums are taken
            total = outputs(next(sums), total=total, **operands)
        assert total is not None
        return total

    def _drives(self, x: Tensor, limit: Tensor, sizes: tuple[int, ...], product: Product) -> list[Any]:
        """For each tile, what multiplies x, |x| and x² by it, in the tile's units."""
        assert self.magnitude is not None
        size = self.magnitude(x, unit=limit)
        signed = size.copysign(x) if self._has_ir_drop else size
        square = size * size if self._has_read_noise else size
        return list(zip(*(feeds(drive, sizes, product) for drive in (signed, size, square)), strict=True))

    def _column_sums(self, weights: Tensor, signed: Any, size: Any, square: Any) -> dict[str, Any]:
        """The operands of IR drop and read noise. Both count as noise, so no gradient goes through them."""
        magnitudes, rows = weights.abs(), weights.shape[1]
        operands: dict[str, Any] = {}
        if self._has_ir_drop:
            exposed = signed((weights * IRDrop.exposure(rows, weights)).to(weights.dtype))
            operands |= {"load": size(magnitudes), "exposed": exposed, "rows": float(rows)}
        if self._has_read_noise:
            operands["power"] = square(magnitudes)
        return operands

    # Hardware-aware training

    def _bounds(self, weight: Tensor) -> tuple[Any, Any]:
        """A weight with no spread, such as a constant start, is left alone: clipping would erase it."""
        std, sigmas = spread(weight), self.hardware.clip_sigma or math.inf
        if isinstance(std, Tensor):
            bound = torch.where(std > 0, sigmas * std, math.inf).to(weight.dtype)
            return -bound, bound
        size = sigmas * std  # NaN if clipping was turned off and there is no spread
        return (-size, size) if 0 < size < torch.finfo(weight.dtype).max else (-math.inf, math.inf)

    def _clipped(self, matrix: Tensor) -> Tensor:
        weight = matrix.detach()
        return straight_through(weight.clamp(*self._bounds(weight)), matrix)

    def _clip(self, product: Product) -> None:
        parameter = product.parameter
        if parameter is None:
            self.trained = True  # it cannot be written, so from now on it is clipped on its way to the chip
            return
        weight = product.storage.view(parameter)
        weight.clamp_(*self._bounds(weight))

    # The programmed chip

    def realise(self, matrix: Tensor, product: Product) -> Weights:
        chip = self.hardware
        sizes = cut(matrix.shape[1], chip.rows)
        held, scales = torch.empty_like(matrix), _scaled(matrix, sizes, None).scales.contiguous()
        for index, (tile, out) in enumerate(zip(parts(matrix, sizes), parts(held, sizes), strict=True)):
            scale = scales[index, :, None]
            target = tile / scale
            now = self._written(target, index, self.age)
            if chip.drift_compensation and self.age != self.earliest_age:
                new = self._written(target, index, self.earliest_age)
                scale *= self._strength(new, index, self.earliest_age) / self._strength(now, index, self.age)
            out.copy_(now * scale)
        return Weights(held, scales)

    def _written(self, target: Tensor, index: int, age: float) -> Tensor:
        chip = self.hardware
        stuck = chip.stuck_off, chip.stuck_on
        return write_pairs(target, chip.device, age, stuck, lambda name: self.key(f"tile {index}: {name}"))

    def _strength(self, held: Tensor, index: int, age: float) -> Tensor:
        """For each output, the mean magnitude that its tile reads out when the rows are driven one at a time."""
        readings = held.T.contiguous()
        if self.outputs is not None:
            # With a single row driven, every sum down a column is one element.
            operands = self._column_sums(held, torch.t, torch.t, torch.t)
            with noise_scope(self.key(f"tile {index}: probe at {float(age)}")):
                readings = self.outputs(readings, unit=held.new_ones(()), **operands)
        parts = readings.abs().mean(0).split(cut(len(held), self.hardware.cols))
        return torch.cat([part.mean().expand(len(part)) for part in parts]).clamp_min(1e-4)[:, None]

    # Hooks

    def configure(self, hardware: Crossbar) -> None:
        old = self.hardware
        super().configure(hardware)
        if type(hardware.device) is not type(old.device):
            self.age = self.earliest_age
        if _learns_range(hardware) != self.range.learns:
            self.range.learns = self.range.limit.requires_grad = _learns_range(hardware)
        self._assemble()

    def calibration(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.range.calibration()

    @property
    def earliest_age(self) -> float:
        return 0.0 if self.hardware.device is None else self.hardware.device.earliest_age

    @property
    def ages(self) -> bool:
        return self.hardware.device is not None and self.hardware.device.ages

    def check_age(self, seconds: float) -> None:
        if self.hardware.device is not None:
            self.hardware.device.check_age(seconds)


def _learns_range(chip: Crossbar) -> bool:
    """Only clipping pushes the range out. Without a DAC, decay would shrink it, and the noise with it, for free."""
    return chip.learn_range and chip.dac_bits is not None


def _scaled(matrix: Tensor, sizes: tuple[int, ...], noise: nn.Module | None) -> Weights:
    if len(sizes) == 1:
        scale = peaks(matrix.detach())
        return Weights(matrix if noise is None else noise(matrix, unit=scale), scale.T)
    pieces = stacks(matrix, sizes)
    scales = [peaks(piece.detach()) for piece in pieces]
    if noise is not None:
        matrix = _joined([noise(piece, unit=scale).flatten(1) for piece, scale in zip(pieces, scales, strict=True)])
    return Weights(matrix, _joined(scales).squeeze(2).T)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
