"""How a crossbar reads the currents of its columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn.hardware.crossbar.circuit.adc_tables import Thresholds
from analognn.hardware.crossbar.part import Part, TileWork
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, converter_bits
from analognn.kernels import normal
from analognn.nn import Clamp, GaussianNoise
from analognn.precision import Quantize

_GUARD_BITS = 8  # by which the digital sum is wider than the ADC


class ReadOut(Part):
    """Reads each tile's sums once, through noise and an ADC.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_read_out`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.ReadOut):
        ...     def read(self, convert, sums, total):  # the mean of two readings
        ...         mean = (convert(sums) + convert(sums)) / 2
        ...         return mean if total is None else total + mean
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_read_out(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    def effects(self) -> list[nn.Module]:
        """What happens to a tile's sums after they left the array, in the tile's units."""
        chip, bound = self.chip, self.chip.out_bound
        effects: list[nn.Module] = [GaussianNoise(chip.out_noise)] if chip.out_noise else []
        if chip.adc is not None:
            effects.append(Thresholds(chip.adc_bits, bound))
        elif bound is not None:
            effects.append(Clamp(-bound, bound) if chip.adc_bits is None else Quantize(chip.adc_bits, bound))
        return effects

    @property
    def top(self) -> float:
        """The largest reading, in the tile's units."""
        return self.chip.out_bound * (1 if self.chip.adc is None else 1 - 2.0**-self.chip.adc_bits)

    def tables(self, key: int, columns: Sequence[int], device: torch.device) -> Tensor:
        """The thresholds of one tile's ADCs, for all outputs or for each. `columns` are its arrays' sizes."""
        adc, shared = self.chip.adc, self.chip.adc.columns_each
        if shared is None:
            uses = [1]
        else:
            uses = [min(shared, size - start) for size in columns for start in range(0, size, shared)]
        draw = partial(normal, key=key, dtype=torch.float64, device="cpu")
        tables = adc.tables(self.chip.adc_bits, len(uses), draw).float()
        return tables.repeat_interleave(torch.tensor(uses, device="cpu"), 0).to(device)

    def read(self, convert: Callable[..., Tensor], sums: Tensor, total: Tensor | None) -> Tensor:
        """`total`, the digital sum so far or None, plus this tile's reading. All are in the model's units.

        `convert(sums)` is one reading with fresh noise, and `convert(sums, total)` adds `total` in the same kernel.
        """
        return convert(sums, total)

    def cost(self, work: TileWork, technology: Technology) -> Estimate:
        """The ADCs and their adders. Each slice has its own columns, and an ADC may be shared with another tile."""
        bits, notes = converter_bits(self.chip.adc_bits, "adc_bits", technology)
        columns, width = work.columns * self.chip.slices, bits + _GUARD_BITS
        rounds, shared = work.vectors * work.conversions * technology.sign_phases, technology.columns_per_adc
        each = {"ADC": technology.adc_energy(bits), "sum": width * technology.adder_capacitance * technology.supply**2}
        return Estimate(
            {name: rounds * columns * energy for name, energy in each.items()},
            time=rounds * shared * technology.adc_time(bits, work.rows),
            area=columns / shared * (technology.adc_area(bits) + width * technology.adder_area),
            notes=notes,
        )


def without_saturation(chip: Any, names: Collection[str]) -> dict[str, Any] | None:
    """An ADC needs a bound. If `names` take only that away, these settings give it more levels of the same step."""
    bits, bound = chip.adc_bits, chip.out_bound
    if "out_bound" not in names or "adc_bits" in names or bound is None or bits is None or not 1 < bits < 20:
        return None
    wider = min(bits + 10, 24)
    return {"adc_bits": wider, "out_bound": bound * (2 ** (wider - 1) - 1) / (2 ** (bits - 1) - 1)}
