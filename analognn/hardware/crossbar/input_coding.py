"""How a crossbar applies an input to its rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from analognn.hardware.crossbar.part import Part, TileWork
from analognn.hardware.statistics import wide
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, converter_bits
from analognn.kernels.ir.expr import Expr
from analognn.precision import Quantize


class InputCoding(Part):
    """Rounds an input in a DAC, and applies it to the array: in one pass, or `pass_bits` at a time.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_coding`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.InputCoding):
        ...     def passes(self, x, limit):  # each sign on its own
        ...         return [(x.relu(), limit), (x - x.relu(), limit)]
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_coding(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    def effects(self) -> list[nn.Module]:
        """What happens to an input after it was divided by its range."""
        return [] if self.chip.dac_bits is None else [Quantize(self.chip.dac_bits)]

    def passes(self, x: Tensor, limit: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The drives that add up to the DAC's output `x`, each with the value that its full scale stands for.

        All are in the model's units. Each pass is read out on its own, and the results are added digitally.
        """
        # A linear array that adds its passes up gives the sums of one pass.
        return [(x, limit)] if self.chip.accumulate == "analog" else self._streamed(x, limit)

    def drives(self, x: Tensor, limit: Tensor) -> list[Tensor]:
        """What the rows are given for one of `passes`, one after another and as shares of the full voltage."""
        applied = self._streamed(x, limit) if _adds_passes_up(self.chip) else [(x, limit)]
        return [wide(drive) / full_scale for drive, full_scale in applied]

    def cost(self, work: TileWork, technology: Technology) -> Estimate:
        """The DACs' energy, and the time for which the inputs are applied."""
        chip = self.chip
        bits, notes = converter_bits(chip.pass_bits or chip.dac_bits, "dac_bits", technology)
        each = len(pass_shares(chip.dac_bits, chip.pass_bits)) if _adds_passes_up(chip) else 1
        conversions = work.vectors * work.conversions * technology.sign_phases
        if technology.integration_time is None:
            time = each * pass_time(chip, technology)
        else:
            levels = _levels(chip.dac_bits, None) if _adds_passes_up(chip) else _levels(bits, chip.pass_bits)
            time = levels * technology.integration_time
        energy = conversions * each * work.rows * technology.dac_energy(bits)
        return Estimate({"DAC": energy}, conversions * time, notes=notes)

    def _streamed(self, x: Tensor, limit: Tensor) -> list[tuple[Tensor, Tensor]]:
        chip = self.chip
        top, base = 2 ** (chip.dac_bits - 1) - 1, 2**chip.pass_bits
        whole = (wide(x.detach()) / limit * top).round().clamp(-top, top)
        shares, passes = pass_shares(chip.dac_bits, chip.pass_bits), []
        for place, share in enumerate(shares[:-1]):
            drive = ((whole / base**place).trunc().fmod(base) * (base**place / top) * limit).to(x.dtype)
            passes.append((drive, share * limit))
        # The top bits are what is left, and so carry the gradient and whatever a splice has added.
        return [*passes, (x - sum(drive for drive, _ in passes), shares[-1] * limit)]


def _adds_passes_up(chip: Any) -> bool:
    return chip.pass_bits is not None and chip.accumulate == "analog"


def _levels(dac_bits: int, pass_bits: int | None) -> int:
    """The largest magnitude in one pass, in steps."""
    return 2 ** (pass_bits or max(dac_bits - 1, 1)) - 1


def pass_time(chip: Any, technology: Technology) -> float:
    """The time for which a full-scale input drives its row in one pass."""
    if technology.inputs == "amplitude":
        return technology.read_time
    return technology.clock_period * _levels(chip.dac_bits or technology.assumed_bits, chip.pass_bits)


def pass_shares(dac_bits: int, pass_bits: int) -> list[float]:
    """What each pass's full scale stands for, lowest bits first. The sign is the drive's polarity, and no bit."""
    bits, base = dac_bits - 1, 2**pass_bits
    return [base**place * (base - 1) / (2**bits - 1) for place in range(-(-bits // pass_bits))]


def streamed_power(x: Expr, dac_bits: int, pass_bits: int) -> Expr:
    """What takes the place of x² in the read noise, when passes with noise of their own are added up before the ADC."""
    top, base = 2 ** (dac_bits - 1) - 1, 2**pass_bits
    rest, power = (x.abs() * top).apply("round"), x.const(0)
    for place in range(len(pass_shares(dac_bits, pass_bits))):
        higher = (rest / base).apply("floor")
        part = (rest - higher * base) * (base**place / top)
        rest, power = higher, power + part * part
    return power
