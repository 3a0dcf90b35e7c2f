"""A coherent core: each block of a matrix is two Clements meshes with attenuators between them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn.graph import Product
from analognn.graph.introspect import current_host
from analognn.hardware.description import setting
from analognn.hardware.functorch_support import ONE_CHIP, on_plain_tensors
from analognn.hardware.photonics import clements
from analognn.hardware.photonics.core import PhotonicLayer, Transfer, converter, finite, working_dtype
from analognn.hardware.photonics.core_cost import mesh_cost
from analognn.hardware.photonics.detector import Receiver
from analognn.hardware.photonics.powers import block_powers
from analognn.hardware.photonics.sampling import simulate_some
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse
from analognn.kernels import Elementwise, Noise, next_key, normal, uniform

# The heater law φ = Γ·V², with the constants that torchonn uses, and the spread of Γ in L2ight's experiments.
HEATER_GAIN = math.pi / 4.36**2
HEATER_SPREAD = 0.002
MAX_LOSS_DB = 200

# Draws have the precision of float32 in any case, so they are widened only where they are used.
_DRAWS: dict[str, Any] = {"dtype": torch.float32, "device": torch.device("cpu")}
# The simulation needs about fifty times the memory of the weights that it works on, so it takes a few blocks at a time.
_PIECES, _SMALLEST_PIECE = 64, 2**14  # the latter in weights


@dataclass(frozen=True)
class MZIMesh(Receiver):
    """A photonic chip of Mach-Zehnder interferometers (MZIs) with coherent detection, to give to `ann.convert`.

    A weight matrix is cut into square blocks, and each is written as U·Σ·V†: two meshes of MZIs with attenuators
    between them (Shen et al., Nature Photonics 2017). Heaters set the phases. The fixed errors belong to one chip,
    which `ann.hardware.program` picks. `MZIMesh.ideal()` turns every error off.

    Args:
        size: The number of waveguides in a mesh, and so the side of a block, from 2 to 1024.
        phase_bits: The resolution of each phase over [0, 2π], in bits. None does not round.
        heater_error: The fixed spread of the heaters' gains, as a share of the gain.
        crosstalk: The share of a heater's phase that reaches each of the six nearest MZIs.
        phase_noise: The jitter of each mesh phase in radians, drawn afresh for each call.
        splitter_error: The fixed spread of each splitter's angle in radians. 0.02 is a split of 50 ± 2 %.
        phase_lock: Each detector's local oscillator follows the common phase of its output, as a coherent receiver's
            does. Without it, the detectors read the real part of whatever arrives.
        train_blocks: In training, a layer with more blocks than this simulates only so many, picked anew for each call,
            and the others borrow their errors. None simulates all, as evaluation always does.
        correction: Whether the controller knows each splitter's error, and sets the phases to make up for it. It
            helps complex weights a lot, and real ones little.
        loss_db: The light that each MZI loses, in dB. The digital gain makes up for the mean path's loss, and so
            magnifies the detectors' noise. Paths along a mesh's edges meet fewer MZIs, and come out too strong.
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
        ValueError: A setting is outside its range.
        TypeError: A setting has the wrong type.

    Example:
        >>> x = torch.randn(8, 4)
        >>> net = ann.convert(nn.Sequential(nn.Linear(4, 3)), ann.hardware.MZIMesh(size=4, phase_bits=6), x)
        >>> net(x).shape
        torch.Size([8, 3])
    """

    size: int = setting(16, at_least=2, at_most=1024)
    phase_bits: int | None = setting(8, off=None, at_least=1, at_most=24)
    heater_error: float = setting(round(HEATER_SPREAD / HEATER_GAIN, 4), off=0.0, at_least=0, below=0.5)
    crosstalk: float = setting(0.005, off=0.0, at_least=0, at_most=1)
    phase_noise: float = setting(0.005, off=0.0, at_least=0)
    splitter_error: float = setting(0.02, off=0.0, at_least=0)
    phase_lock: bool = setting(
        True, idle=(True,), acts_through=("crosstalk", "phase_bits", "heater_error", "phase_noise", "splitter_error")
    )
    train_blocks: int | None = setting(64, at_least=1, role="recipe")
    correction: bool = setting(False, off=False, brings=("splitter_error",), role="remedy")
    loss_db: float = setting(0.0, off=0.0, at_least=0)
    dac_bits: int | None = setting(None, off=None, at_least=1, at_most=24)
    adc_bits: int | None = setting(None, off=None, at_least=1, at_most=24)

    def check(self) -> None:
        if (lost := self.path_loss_db) > MAX_LOSS_DB:
            raise ValueError(
                f"MZIMesh(size={self.size}, loss_db={self.loss_db}) loses {lost:.0f} dB on the way through a block, "
                f"and at most {MAX_LOSS_DB} dB can be simulated. loss_db is that of one MZI, such as 0.1."
            )

    @property
    def path_loss_db(self) -> float:
        """What light loses in the two meshes of a block. On average it meets `size - 1` MZIs in each."""
        return 2 * (self.size - 1) * self.loss_db

    def build(self, product: Product) -> nn.Module:
        """Make the simulated layer for one matrix product. `ann.convert` calls this.

        Args:
            product: The product that the layer is to compute.

        Returns:
            The module that computes it on this hardware.
        """
        return MeshLayer(self, product)


def truncated_normal(uniform: Tensor) -> Tensor:
    """A standard normal draw, given that it lies within ±2."""
    return math.sqrt(2) * torch.erfinv((2 * uniform - 1) * math.erf(math.sqrt(2)))


class PhaseNoise(Elementwise):
    """Gaussian jitter, truncated at twice `std`. The operand `draws` is for a caller that has drawn the noise."""

    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def formula(self, x: Tensor, noise: Noise, draws: Tensor | None = None) -> Tensor:
        return x + self.std * truncated_normal(noise.uniform() if draws is None else draws)

    def extra_repr(self) -> str:
        return f"std={self.std:g}"


class _Chip(NamedTuple):
    """The programmed blocks, with every fixed error."""

    phases: Tensor  # [2, blocks, size²], for V† and for U
    splitter_draws: Tensor | None  # [2, 2, blocks, MZIs], standard normal
    attenuations: Tensor  # [blocks, size], as shares of the field
    gains: Tensor  # [blocks]
    targets: Tensor  # [blocks, size, size]


def _pieces(blocks: Tensor) -> list[slice]:
    count = max(math.ceil(len(blocks) / _PIECES), math.ceil(_SMALLEST_PIECE / blocks.shape[-1] ** 2))
    return [slice(start, start + count) for start in range(0, len(blocks), count)]


def _double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


class MeshLayer(PhotonicLayer[MZIMesh]):
    def __init__(self, hardware: MZIMesh, product: Product) -> None:
        self._group_shape, self._groups = (product.outputs // product.groups, product.rows), product.groups
        super().__init__(hardware, product)

    def configure(self, hardware: MZIMesh) -> None:
        super().configure(hardware)
        self.dac = converter(hardware.phase_bits)
        self.jitter = PhaseNoise(hardware.phase_noise) if hardware.phase_noise else None
        # It picks the blocks that training simulates.
        self.draws_noise = math.prod(self._grid) > (hardware.train_blocks or math.inf)

    @property
    def _grid(self) -> tuple[int, ...]:
        """The numbers of groups, of output blocks and of input blocks, which is also the order of the blocks."""
        return self._groups, *(math.ceil(side / self.hardware.size) for side in self._group_shape)

    def describe_tiles(self, product: Product) -> str:
        return f"{math.prod(self._grid)} of {self.hardware.size} × {self.hardware.size}"

    def cost(self, use: LayerUse, technology: Technology) -> Estimate:
        """Each block is a whole core, also where the matrix does not fill it."""

        def held() -> tuple[Tensor]:
            blocks = self._blocks(use.matrix, use.product)
            phases, psi, _ = self._plan(blocks, self._splitter_draws(blocks))
            return (phases.sum() + psi.sum(),)

        count, phase = math.prod(self._grid), 0.0
        if use.vectors and technology.heater_power:
            host = current_host.get()  # a recurrent layer must not be decomposed again at each step
            phase = float((held() if host is None else host.made_once("held phases", held))[0])
        quadratures = 2 if use.matrix.is_complex() else 1
        return mesh_cost(self.hardware, phase / count, use.vectors, quadratures, technology).copies(count)

    def controls(self, matrix: Tensor, product: Product) -> dict[str, Tensor]:
        """Phases in radians, with the leading axes `[groups, output blocks, input blocks]`.

        Light meets `v_theta` and `v_phi` (one for each MZI), `v_output` (one for each waveguide), attenuators that
        pass cos(`psi`) of the field, and the same three for `u`. `gain` multiplies a block's readings. `mode` and
        `column` place each MZI.
        """
        blocks = self._blocks(matrix, product)
        phases, psi, gains = self._plan(blocks, self._splitter_draws(blocks))
        result = {"psi": psi, "gain": gains}
        for mesh, values in zip("vu", phases, strict=True):
            result |= zip((f"{mesh}_theta", f"{mesh}_phi", f"{mesh}_output"), clements.split(values), strict=True)
        result = {name: value.unflatten(0, self._grid) for name, value in result.items()}
        places = clements.layout(self.hardware.size)
        result |= {"mode": torch.from_numpy(places.modes), "column": torch.from_numpy(places.columns)}
        return {name: value.clone() for name, value in result.items()}

    def realise(self, matrix: Tensor, product: Product) -> _Chip | Transfer:
        chip = self._write(self._blocks(matrix, product))
        return self._assemble(*self._shine(chip), matrix, product) if self.jitter is None else chip

    def transfer(self, matrix: Tensor, product: Product) -> Transfer:
        if self.training and self.draws_noise:
            return self._assemble(*self._estimate(self._blocks(matrix, product), product), matrix, product)
        chip = self.programmed(matrix, product)
        return chip if self.jitter is None else self._assemble(*self._shine(chip), matrix, product)

    @property
    def largest_reading(self) -> float:
        """A block keeps the length of its input at most, and the light that is left is what is converted."""
        return math.sqrt(self.hardware.size) * 10 ** (-self.hardware.path_loss_db / 20)

    def illumination(self, x: Tensor, transfer: Transfer, product: Product, first: int = 0) -> tuple[Tensor, Tensor]:
        """Balanced homodyne detection, with a local oscillator as strong as a full-scale input.

        For an output field z, the pair's currents differ by 2·Re z and add up to 1 + |z|², in units of `power`.
        A complex layer has a pair for each quadrature behind a 90° hybrid, which gives each pair half of the light. Its
        currents differ by Re z or Im z, and add up to (1 + |z|²) / 2.
        """
        readings = product.per_output(transfer.gains.square().sum(1))
        parts = [part for part in (transfer.matrix, transfer.spill) if part.shape[1]]
        light = block_powers(x, parts, product, first, self.hardware.size) + readings
        return (light / 2, readings) if x.is_complex() else (light / 4, readings / 4)

    def _splitter_draws(self, blocks: Tensor) -> Tensor | None:
        count, size = blocks.shape[:2]
        shape = 2, 2, count, size * (size - 1) // 2
        return normal(shape, self.key("splitters"), **_DRAWS) if self.hardware.splitter_error else None

    def _plan(self, blocks: Tensor, splitter_draws: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The phases of both meshes, those of the attenuators, and the gains."""
        count, size = blocks.shape[:2]
        empty = partial(blocks.new_empty, dtype=torch.float64)
        phases, psi, gains = empty(2, count, size * size), empty(count, size), empty(count)
        for piece in _pieces(blocks):
            u, singular, vh = torch.linalg.svd(_double(blocks[piece]))
            # Each pair of singular vectors has a free phase. Fixing it keeps LAPACK's choice out of the chip's errors.
            signs = u.gather(-2, u.abs().argmax(-2, keepdim=True)).sgn()
            exact = clements.decompose(torch.stack([vh * signs.mT, u * signs.conj()]))
            if self.hardware.correction and splitter_draws is not None:
                exact = clements.corrected(exact, self.hardware.splitter_error * _double(splitter_draws[:, :, piece]))
            gains[piece] = (largest := singular[:, 0]) * 10 ** (self.hardware.path_loss_db / 20)
            angles = torch.acos(singular / torch.where(largest > 0, largest, 1).unsqueeze(-1))
            phases[:, piece], psi[piece] = (math.tau * self.dac(one / math.tau) for one in (exact, angles))
        return phases, psi, gains

    def _write(self, blocks: Tensor) -> _Chip:
        """The phase errors of torchonn (Gu et al., L2ight, 2021), in its order, and neurophox's splitter errors."""
        hardware, pieces = self.hardware, _pieces(blocks)
        phases, psi, gains = self._plan(blocks, draws := self._splitter_draws(blocks))
        if hardware.heater_error:
            self._heat(phases, "heaters", pieces)
            self._heat(psi, "attenuators", pieces)
        for piece in pieces if hardware.crosstalk else ():
            phases[:, piece] += hardware.crosstalk * clements.neighbour_heat(phases[:, piece])
        return _Chip(phases, draws, psi.cos(), gains, blocks)

    def _heat(self, phases: Tensor, stream: str, pieces: list[slice]) -> None:
        draws = uniform(phases.shape, self.key(stream), **_DRAWS)
        for piece in pieces:
            phases[..., piece, :] *= 1 + self.hardware.heater_error * truncated_normal(_double(draws[..., piece, :]))

    @on_plain_tensors(ONE_CHIP)
    def _shine(self, chip: _Chip) -> tuple[Tensor, Tensor]:
        """The complex matrix of each block during one call, in the weights' units and precision, and its gain."""
        jitter = None if self.jitter is None else uniform(chip.phases.shape, next_key(), **_DRAWS)
        result = torch.empty_like(chip.targets, dtype=chip.targets.dtype.to_complex())
        for piece in _pieces(result):
            phases, draws = chip.phases[:, piece], chip.splitter_draws
            if self.jitter is not None and jitter is not None:
                phases = self.jitter(phases, draws=jitter[:, piece])
            errors = None if draws is None else self.hardware.splitter_error * _double(draws[:, :, piece])
            first, second = clements.rebuild(phases, errors, self.hardware.loss_db)
            fields = second @ (first * (chip.attenuations[piece] * chip.gains[piece, None]).unsqueeze(-1))
            if self.hardware.phase_lock:
                overlap = (fields * _double(chip.targets[piece]).conj()).sum(-1, keepdim=True)
                fields *= torch.where(overlap == 0, 1, overlap.sgn().conj())
            result[piece] = fields
        return result, chip.gains

    @on_plain_tensors(ONE_CHIP)
    def _estimate(self, blocks: Tensor, product: Product) -> tuple[Tensor, Tensor]:
        size, count = self.hardware.size, self.hardware.train_blocks
        assert count is not None
        kinds = torch.zeros(self._grid, dtype=torch.int64, device="cpu")
        kinds[:, product.outputs // product.groups // size :] += 1  # padded below
        kinds[:, :, product.rows // size :] += 2  # padded on the right
        return simulate_some(_double(blocks), kinds.flatten(), count, lambda some: self._shine(self._write(some)))

    def _assemble(self, fields: Tensor, gains: Tensor, like: Tensor, product: Product) -> Transfer:
        dtype, outputs = working_dtype(like), product.outputs // product.groups
        gains = gains.reshape(self._grid).repeat_interleave(self.hardware.size, dim=1)[:, :outputs].flatten(0, 1)
        gains = gains.to(like.device, dtype.to_real())
        if like.is_complex():  # both quadratures are read, so no light is spilt
            matrix = self._join(fields, product).to(like.device, dtype)
            return Transfer(matrix, gains, gains.new_empty(len(matrix), 0))
        matrix, spill = (self._join(part, product).to(like.device, dtype) for part in (fields.real, fields.imag))
        return Transfer(matrix, gains, spill)

    def _blocks(self, matrix: Tensor, product: Product) -> Tensor:
        """Cut the matrix up, padded with zeros. Groups have inputs of their own, so no block spans two."""
        size = self.hardware.size
        groups = finite(matrix.to("cpu", working_dtype(matrix))).unflatten(0, (product.groups, -1))
        padded = F.pad(groups, (0, -groups.shape[2] % size, 0, -groups.shape[1] % size))
        return padded.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).contiguous().flatten(0, 2)

    def _join(self, blocks: Tensor, product: Product) -> Tensor:
        padded = blocks.unflatten(0, self._grid).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return padded[:, : product.outputs // product.groups, : product.rows].flatten(0, 1).contiguous()
