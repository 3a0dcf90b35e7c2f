"""An incoherent core: add-drop microrings weight the power of one wavelength each, onto balanced detectors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn.graph import Product
from analognn.hardware.description import setting
from analognn.hardware.photonics.core import PhotonicLayer, Transfer, converter, finite, sample_axes, working_dtype
from analognn.hardware.photonics.core_cost import ring_cost
from analognn.hardware.photonics.detector import Receiver
from analognn.hardware.statistics import peaks
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse
from analognn.kernels import normal
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import Expr, where
from analognn.nn import GaussianNoise

T = TypeVar("T", Tensor, Expr)


@dataclass(frozen=True)
class RingBank(Receiver):
    """A photonic chip of microring weight banks, to give to `ann.convert` (Tait et al., Scientific Reports 2017).

    Each input is the power of one wavelength, and one ring divides it between two ports, drop and through. The ring's
    weight is drop minus through, and is set by detuning the ring from resonance. Power has no sign, so an input with
    negative entries takes two passes, whose readings are subtracted. `RingBank.ideal()` turns every error off.

    Args:
        size: The number of rings, and so of wavelengths, on one pair of detectors. The banks of an output are added
            digitally.
        self_coupling: The share r of the field that passes each of a ring's two couplers.
        round_trip: The share a of the field that survives one trip round the ring.
        max_detuning: How far a ring can be tuned from resonance, in radians of round-trip phase.
        full_scale: The ring weight that stands for a bank's largest trained weight. What a ring cannot reach is
            clipped. None picks the largest value that clips nothing.
        detuning_bits: The resolution of the detuning over [0, `max_detuning`], in bits. None does not round.
        detuning_error: The fixed spread of each ring's resonance that calibration leaves, in radians.
        detuning_noise: The jitter of each detuning in radians, drawn afresh for each call.
        dac_bits: Each input is rounded to 2**dac_bits - 1 levels, up to the largest magnitude of its vector.
        adc_bits: Each detector's reading is rounded to 2**adc_bits - 1 levels, up to the largest that it can have.
        power: The light that stands for a full-scale input, in W. None turns the detector's noise off; see
            `DetectorNoise`.
        bandwidth: The detector's bandwidth, in Hz.
        load: The load resistance, in Ω. A higher one makes less thermal noise.
        temperature: The temperature of the load, in K. 0 turns the thermal noise off.
        responsivity: The current for each watt of light, in A/W. The default is one electron for each photon at 1550
            nm.
        dark_current: The current that flows without light, in A.

    Raises:
        ValueError: A setting is outside its range, or the rings cannot reach weights of both signs.
        TypeError: A setting has the wrong type.

    Example:
        >>> x = torch.randn(8, 4)
        >>> net = ann.convert(nn.Sequential(nn.Linear(4, 3)), ann.hardware.RingBank(detuning_bits=6), x)
        >>> net(x).shape
        torch.Size([8, 3])
    """

    size: int = setting(8, at_least=1)
    self_coupling: float = setting(0.95, above=0, below=1)
    round_trip: float = setting(0.99, above=0, at_most=1)
    max_detuning: float = setting(0.4, above=0, at_most=math.pi)
    full_scale: float | None = setting(None, off=None, above=0)
    detuning_bits: int | None = setting(8, off=None, at_least=1, at_most=24)
    detuning_error: float = setting(0.001, off=0.0, at_least=0)
    detuning_noise: float = setting(0.001, off=0.0, at_least=0)
    dac_bits: int | None = setting(None, off=None, at_least=1, at_most=24)
    adc_bits: int | None = setting(None, off=None, at_least=1, at_most=24)

    def check(self) -> None:
        low, high = self.weight_range
        if not low < 0 < high:
            fix = "Raise round_trip or lower self_coupling" if high <= 0 else "Raise max_detuning or self_coupling"
            raise ValueError(
                f"RingBank(self_coupling={self.self_coupling}, round_trip={self.round_trip}, "
                f"max_detuning={self.max_detuning}) reaches only weights from {low:.3f} to {high:.3f}, "
                f"but a layer needs both signs. {fix}."
            )

    @property
    def weight_range(self) -> tuple[float, float]:
        """The weights of a ring at `max_detuning` and on resonance."""
        detunings = torch.tensor([self.max_detuning, 0], dtype=torch.float64, device="cpu")
        through, drop = add_drop(detunings, self.self_coupling, self.round_trip)
        low, high = (drop - through).tolist()
        return low, high

    def build(self, product: Product) -> nn.Module:
        """Make the simulated layer for one matrix product. `ann.convert` calls this.

        Args:
            product: The product that the layer is to compute.

        Returns:
            The module that computes it on this hardware.
        """
        return RingLayer(self, product)


def add_drop(detuning: Tensor, r: float, a: float) -> tuple[Tensor, Tensor]:
    """Through and drop power of a ring with equal couplers (Bogaerts et al., Silicon microring resonators)."""
    return _ports(torch.sin(detuning / 2), r, a)


def _ports(sine: T, r: float, a: float) -> tuple[T, T]:
    """From sin(φ/2): the usual form with cos φ cancels to a few digits near resonance."""
    off = 4 * a * r**2 * (sine * sine)
    denominator = (1 - a * r**2) ** 2 + off
    return (r**2 * (1 - a) ** 2 + off) / denominator, a * (1 - r**2) ** 2 / denominator


def squared_sine(weight: T, r: float, a: float) -> T:
    """sin²(φ/2) of the detuning φ at which drop minus through is `weight`, which must be within the ring's reach."""
    peak = a * (1 - r**2) ** 2 - r**2 * (1 - a) ** 2
    return (peak - weight * (1 - a * r**2) ** 2) / (4 * a * r**2 * (1 + weight))


@lru_cache(maxsize=64)
def _kernels(r: float, a: float) -> tuple[Calculation, Calculation]:
    """From a trained weight to the sine of half its detuning, and from such a sine to its `Transfer`."""

    def tuned(weight: Expr, gain: Expr, low: Expr, high: Expr) -> tuple[Expr]:
        weight = (weight / where(gain > 0, gain, 1)).maximum(low).minimum(high)
        return (squared_sine(weight, r, a).maximum(0).minimum(1).sqrt(),)

    def lit(sine: Expr, gain: Expr) -> tuple[Expr, Expr]:
        through, drop = _ports(sine, r, a)
        return gain * (drop - through), gain * gain * (drop + through)

    return Calculation(tuned), Calculation(lit)


class RingLayer(PhotonicLayer[RingBank]):
    def configure(self, hardware: RingBank) -> None:
        super().configure(hardware)
        self.weight_range = hardware.weight_range
        self.dac = converter(hardware.detuning_bits)
        self.jitter = GaussianNoise(hardware.detuning_noise) if hardware.detuning_noise else nn.Identity()

    @property
    def takes_complex(self) -> bool:
        """Rings weight the power of the light, which has no phase."""
        return False

    def describe_tiles(self, product: Product) -> str:
        size = min(self.hardware.size, product.rows)
        return f"{-(-product.rows // size) * product.outputs} of {size} × 1"

    def cost(self, use: LayerUse, technology: Technology) -> Estimate:
        """The banks that share their wavelengths are one core. A vector with a negative entry takes two symbols."""
        product, size, symbols = use.product, self.hardware.size, use.vectors
        if symbols:
            negative = (use.x < 0).to(working_dtype(use.matrix))
            counts = product(negative, negative.new_ones(product.groups, product.rows))
            symbols += int((counts.sum(product.channel_dim) > 0.5).sum())
        whole, rest = divmod(product.rows, size)
        cores = [
            ring_cost(self.hardware, rows, product.outputs // product.groups, symbols, technology).copies(count)
            for rows, count in ((size, whole), (rest, 1))
            if rows and count
        ]
        return reduce(Estimate.beside, cores).copies(product.groups)

    def controls(self, matrix: Tensor, product: Product) -> dict[str, Tensor]:
        """`detuning`, `[outputs, rows]`, in radians, and the digital `gain` of each bank, `[outputs, banks]`."""
        detuning, gains, _ = self._tuned(matrix, product)
        return {"detuning": detuning, "gain": gains}

    def _tuned(self, matrix: Tensor, product: Product) -> tuple[Tensor, Tensor, Tensor]:
        """The detunings, the gain of each bank, and that of each ring."""
        hardware, (low, high) = self.hardware, self.weight_range
        matrix, size = finite(matrix.to(working_dtype(matrix))).contiguous(), min(hardware.size, product.rows)
        banks = (F.pad(matrix, (0, -product.rows % size)) if product.rows % size else matrix).unflatten(1, (-1, size))
        gains = peaks(banks, 0.0) / (hardware.full_scale or min(-low, high))
        each = gains.expand(banks.shape).flatten(1)[:, : product.rows]
        (sine,) = _kernels(hardware.self_coupling, hardware.round_trip)[0](matrix, each, numbers=(low, high))
        detuning = hardware.max_detuning * self.dac(sine.asin().div_(hardware.max_detuning / 2))
        return detuning, gains.squeeze(-1), each

    def realise(self, matrix: Tensor, product: Product) -> tuple[Tensor, Tensor, Tensor]:
        detuning, gains, each = self._tuned(matrix, product)
        if self.hardware.detuning_error:
            draws = normal(detuning.shape, self.key("resonances"), dtype=detuning.dtype, device=detuning.device)
            detuning = detuning.add(draws, alpha=self.hardware.detuning_error)
        return detuning, gains, each

    def transfer(self, matrix: Tensor, product: Product) -> Transfer:
        # Rings are quick to program, and in training the check for unchanged weights would only stall a GPU.
        detuning, gains, each = (self.realise if self.training else self.programmed)(matrix, product)
        lit = _kernels(self.hardware.self_coupling, self.hardware.round_trip)[1]
        held, spill = lit((self.jitter(detuning) / 2).sin_(), each)
        return Transfer(held, gains, spill)

    @property
    def largest_reading(self) -> float:
        return self.hardware.size * max(-self.weight_range[0], self.weight_range[1])

    def passes(self, x: Tensor, product: Product) -> list[tuple[Tensor, Tensor | float]]:
        """The second is made only for a vector with a negative entry."""
        return [(x.relu(), 1.0), ((-x).relu(), -(x.amin(sample_axes(product), keepdim=True) < 0).to(x.dtype))]

    def illumination(self, x: Tensor, transfer: Transfer, product: Product, first: int = 0) -> tuple[Tensor, Tensor]:
        """Both ports make shot noise, so a zero weight is noisy too. A second pass adds a second set of readings."""
        passes = 1 + (x.amin(sample_axes(product), keepdim=True) < 0).to(x.dtype)
        # The clamp is for convolutions by FFT or Winograd, whose rounding can take a sum of powers below zero.
        light = product(x.abs(), transfer.spill, start=first).clamp_(min=0)
        return light, passes * product.per_output(transfer.gains.square().sum(1))
