"""A crossbar's array: the product, and what its wires and devices do to it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from torch import Tensor, nn

from analognn.hardware.analog_product import Array
from analognn.hardware.crossbar.banks import Bank, ones
from analognn.hardware.crossbar.effects import IRDrop, ReadNoise
from analognn.hardware.crossbar.input_coding import pass_time, streamed_power
from analognn.hardware.crossbar.part import Part, TileWork
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr

# The sums that IR drop and read noise take, and what each makes of an input in the tile's units.
_DRIVES: dict[str, Callable[[Expr], Expr]] = {"exposed": lambda x: x, "load": Expr.abs, "power": lambda x: x * x}


class CrossbarArray(Part, Array):
    """Multiplies exactly, and describes IR drop and read noise as effects on each tile's sums.

    Override `forward`, `backward` or `accumulate` to change the product, the input's gradient or the weights'.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_array`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.CrossbarArray):
        ...     def backward(self, grads, x, matrix, tiles):  # only the weights' signs go backwards
        ...         return super().backward(grads, x, matrix.sign(), tiles)
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_array(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    provides = frozenset({*_DRIVES, "rows"})  # an effect on the sums gets those of these that its formula names

    def effects(self) -> list[nn.Module]:
        """What happens to a tile's sums inside the array, in the tile's units."""
        sizes = {IRDrop: 0 if self.chip.wires else self.chip.ir_drop, ReadNoise: self.chip.read_noise}
        return [effect(size) for effect, size in sizes.items() if size]

    def columns(self, needs: Collection[str], bank: Bank, scales: Tensor) -> tuple[Tensor, ...]:
        """What `operands` takes from the weights: their magnitudes and, if needed, their exposure to IR drop."""
        exposure = [bank.per_row(IRDrop.exposure)] if "exposed" in needs else []
        sizes, *exposed = _columns(bank.tiled(), bank.per_output(scales), *exposure)
        if self.chip.on_off_ratio is not None and self.chip.mapping == "differential":
            low, high = self.chip.window  # what both devices of a pair conduct cancels in the sum, but not in these
            sizes = sizes + 2 * (high / self.chip.on_off_ratio - low) / (high - low) * bank.per_row(ones).to(sizes)
        return sizes, *exposed

    def operands(
        self, needs: Collection[str], bank: Bank, limit: Tensor, columns: tuple[Tensor, ...]
    ) -> list[dict[str, Any]]:
        """For each tile of the bank, the sums down its `columns` that the effects name in `needs`, with no gradient."""
        names = tuple(name for name in _DRIVES if name in needs)
        chip = self.chip
        stream = (chip.dac_bits, chip.pass_bits) if chip.pass_bits and chip.accumulate == "analog" else None
        drives = _drives(names, stream)(bank.x, limit) if names else []
        sums: dict[str, list[Any]] = {"rows": list(map(float, bank.windows.sizes))} if "rows" in needs else {}
        for name in names:
            sums[name] = bank.multiply(drives.pop(0), columns[name == "exposed"])
        return [dict(zip(sums, values, strict=True)) for values in zip(*sums.values(), strict=True)]

    def probe(self, needs: Collection[str], weights: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """A tile's sums and operands when its rows are driven one at a time, which makes each sum one element."""
        rows, sizes = weights.shape[1], weights.abs().T
        exposed = (weights * IRDrop.exposure(rows, weights)).to(weights.dtype).T if "exposed" in needs else None
        operands = {"exposed": exposed, "load": sizes, "rows": float(rows), "power": sizes}
        return weights.T.contiguous(), {name: value for name, value in operands.items() if name in needs}

    def cost(self, work: TileWork, technology: Technology) -> Estimate:
        """The heat in the devices, idle ones too, and the area of their cells."""
        energy = technology.read_voltage**2 * pass_time(self.chip, technology) * work.load
        cells = work.rows * work.columns * work.devices
        return Estimate({"array": energy}, area=cells * technology.cell_size)


@Calculation
def _columns(weight: Expr, scale: Expr, *exposure: Expr) -> list[Expr]:
    return [(weight / scale).abs(), *(weight / scale * share for share in exposure)]


@cache
def _drives(names: tuple[str, ...], stream: tuple[int, int] | None) -> Calculation:
    drives = _DRIVES if stream is None else _DRIVES | {"power": lambda x: streamed_power(x, *stream)}
    return Calculation(lambda x, limit: [drives[name](x / limit) for name in names])
