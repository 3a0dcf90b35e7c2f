"""Driving a crossbar's arrays with one input, and adding up what their ADCs read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from analognn._torch_private import is_plain_eager
from analognn.hardware.analog_product import analog_product, is_exact
from analognn.hardware.crossbar.banks import are_joined, banks_of
from analognn.hardware.crossbar.circuit.bound_management import TileSums, managed
from analognn.hardware.crossbar.programming import array_columns
from analognn.hardware.crossbar.slices import Slice
from analognn.hardware.technology.estimate import note_attempt
from analognn.hardware.tiles import Tiles
from analognn.kernels import straight_through
from analognn.kernels.surrogate import straight_through_shared

if TYPE_CHECKING:
    from analognn.hardware.crossbar.layer import CrossbarLayer

_FEW = 64  # input vectors, up to which a programmed chip keeps what read noise and IR drop derive from its weights


class _Adder(Protocol):
    def add(self, tile: int, read: Callable[[Tensor | None], Tensor], unit: Tensor | None) -> None:
        """`read(total)` gives a reading plus `total`. Its ADC counts in `unit`, which is None for a digital part."""


class _DigitalSum:
    def __init__(self, total: Tensor | None) -> None:
        self.total = total

    def add(self, tile: int, read: Callable[[Tensor | None], Tensor], unit: Tensor | None) -> None:
        self.total = read(self.total)


class Drive:
    """One call of a layer, from its input range on."""

    def __init__(self, layer: CrossbarLayer, tiles: Tiles, slices: Sequence[Slice]) -> None:
        self._layer, self._tiles, self._product, self._slices = layer, tiles, tiles.product, list(slices)

    def __call__(self, x: Tensor, limit: Tensor, bias: Tensor | None) -> Tensor:
        layer, product, top = self._layer, self._product, self._slices[-1]
        driven, matrix = layer.range.learn(x, self._through_dac(x, limit), top.matrix)
        self._slices[-1] = top._replace(matrix=matrix)
        note_attempt(driven, limit)
        if layer.hardware.bound_management:

            def attempt(factor: int, waiting: dict[int, Tensor]) -> TileSums:
                wider, sums, drive = factor * limit, TileSums(layer.read_out.top), driven
                if factor > 1:
                    note_attempt(drive := self._through_dac(x, wider), wider, waiting)
                self._read(drive, wider, sums)
                return sums

            y = managed(attempt, layer.hardware.dac_bits, array_columns(layer.hardware, product), product.channel_dim)
            return y if bias is None else y + product.per_output(bias).to(y.dtype)
        exact = None
        if not layer.reads_tiles and not (site := product.site("sums")).changes_values:
            exact = self._without_read_out(driven, limit, bias)
            if not site.is_open:
                return exact
        self._read(driven, limit, adder := _DigitalSum(None if bias is None else product.per_output(bias)))
        assert adder.total is not None
        return adder.total if exact is None else straight_through(exact, adder.total)

    def _through_dac(self, x: Tensor, limit: Tensor) -> Tensor:
        return self._product.site("inputs")(x, limit, self._layer.inputs, None, unit=limit)

    def _without_read_out(self, x: Tensor, limit: Tensor, bias: Tensor | None) -> Tensor:
        """No tiles, so that an ideal chip gives every bit of the digital layer."""
        layer, whole, total = self._layer, Tiles(self._product, (self._product.rows,)), None
        for drive, _ in layer.coding.passes(x, limit):
            for matrix, held, scales, _ in self._slices:
                own_bias = bias if total is None else None
                if scales is None:
                    sums = self._product(drive, held, own_bias)
                else:
                    (sums,) = analog_product(layer.array, drive, matrix, held, whole, own_bias)
                total = sums if total is None else total + sums
        assert total is not None
        return total

    def _read(self, x: Tensor, limit: Tensor, adder: _Adder) -> None:
        analog = [one for one in self._slices if one.scales is not None]
        for drive, full_scale in self._layer.coding.passes(x, limit):
            for number, one in enumerate(analog):
                self._pass(drive, full_scale, one, number, adder)
        for digital in (one.held for one in self._slices if one.scales is None):
            for index, (tile, start) in enumerate(self._tiles.placed(digital)):
                adder.add(index, partial(_plus, self._product(x, tile, start=start)), None)

    def _pass(self, x: Tensor, limit: Tensor, one: Slice, number: int, adder: _Adder) -> None:
        layer, product, readings = self._layer, self._product, self._readings(x, limit, one, number)
        assert one.scales is not None
        if limit.ndim:
            units: Iterable[Tensor] = (limit * product.per_output(scale) for scale in one.scales.unbind(1))
        else:
            units = map(product.per_output, (one.scales * limit).unbind(1))
        for index, unit in enumerate(units):
            sums, operands = next(readings)
            if layer.hardware.adc is not None:
                columns = array_columns(layer.hardware, product)
                operands |= layer.adc_operands(index, number, columns, product.channel_dim, x.device)
            convert = partial(self._convert, product.site("sums", index), unit, operands)
            adder.add(index, partial(layer.read_out.read, convert, sums), unit)
            del sums, operands, convert  # before the next tile's are made

    def _readings(self, x: Tensor, limit: Tensor, one: Slice, number: int) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Each tile's sums, and the operands of the effects on them."""
        layer, tiles, (matrix, held, scales, kept) = self._layer, self._tiles, one
        array, needs = layer.array, layer.needs
        if are_joined(tiles, x) and is_exact(array):
            (bank,) = banks = banks_of(tiles, x, straight_through_shared(held, matrix))
            whole = Tiles(bank.product, (bank.windows.width,))
            sums = bank.split(*analog_product(array, bank.x, bank.matrix, bank.matrix.detach(), whole))
        else:
            sums = list(analog_product(array, x, matrix, held, tiles))
            banks = banks_of(tiles, x.detach(), held) if needs else []
        assert scales is not None
        for bank in banks if needs else ():
            name = f"columns {bank.first} {number}"
            if kept is None or (columns := kept.get(name)) is None:
                columns = layer.made_once(name, partial(array.columns, needs, bank, scales))
                # For a few vectors, as in generating text, deriving them takes longer than multiplying by them.
                if kept is not None and sums[0].numel() <= _FEW * self._product.outputs and is_plain_eager():
                    kept[name] = columns
            operands = array.operands(needs, bank, limit, columns)
            while operands:
                yield sums.pop(0), operands.pop(0)
        while sums:
            yield sums.pop(0), {}

    def _convert(
        self, site: Any, unit: Tensor, operands: dict[str, Any], sums: Tensor, total: Tensor | None = None
    ) -> Tensor:
        if (outputs := self._layer.outputs) is not None:
            return site(sums, unit, None, outputs, unit=unit, total=total, **operands)
        return _plus(site(sums, unit, None, None), total)


def _plus(sums: Tensor, total: Tensor | None) -> Tensor:
    return sums if total is None else sums + total.to(sums.dtype)
