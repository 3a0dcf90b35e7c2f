"""Rectangular meshes of Mach-Zehnder interferometers (MZIs): from unitaries to phases, and back.

The layout is that of Clements et al. (2016), with the MZI that neurophox uses: M = S(ε₂)·P(θ)·S(ε₁)·P(φ), where S is a
splitter and P delays the upper arm. Everything here is float64 on the CPU, with any number of leading batch axes.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Layout(NamedTuple):
    """Where each MZI sits, in the order in which light meets them."""

    modes: np.ndarray  # the upper of its two waveguides
    columns: np.ndarray
    neighbours: np.ndarray  # [MZIs, 6]; past the edge of the mesh, the number of MZIs


@cache
def _sweep(size: int) -> np.ndarray:
    """For each entry to null: whether from the left, the MZI's upper mode, and the entry's column or row."""
    steps = [
        (1, size - 2 - diagonal + j, j) if diagonal % 2 else (0, diagonal - j, size - 1 - j)
        for diagonal in range(size - 1)
        for j in range(diagonal + 1)
    ]
    return np.array(steps, dtype=np.int64)


def _light_order(steps: np.ndarray) -> np.ndarray:
    return np.concatenate([np.flatnonzero(steps[:, 0] == 0), np.flatnonzero(steps[:, 0])[::-1]])


@cache
def layout(size: int) -> Layout:
    steps = _sweep(size)
    modes = steps[_light_order(steps), 1]
    free = [0] * size  # the first column in which each waveguide has no MZI yet
    places: dict[tuple[int, int], int] = {}
    for index, mode in enumerate(modes.tolist()):
        column = max(free[mode : mode + 2])
        column += (column + mode) % 2
        free[mode] = free[mode + 1] = column + 1
        places[column, mode] = index
    around = ((0, -2), (0, 2), (-1, -1), (-1, 1), (1, -1), (1, 1))
    neighbours = [[places.get((column + i, mode + j), len(modes)) for i, j in around] for column, mode in places]
    return Layout(modes, np.array([column for column, _ in places]), np.array(neighbours))


def decompose(unitaries: Tensor) -> Tensor:
    """The phases in [0, 2π) that make each N x N unitary: N² of them, which `split` takes apart."""
    from analognn.hardware.photonics._loops import null

    size = unitaries.shape[-1]
    steps = _sweep(size)
    work = np.array(unitaries.reshape(-1, size, size).numpy(), dtype=np.complex128, order="C")
    theta, phi = np.empty((2, len(work), len(steps)))
    null(work, steps, theta, phi)
    screen = np.angle(work.diagonal(axis1=1, axis2=2))
    # The MZIs that acted from the left stand behind the diagonal, inverted. Move it past them, the last one first.
    for k in np.flatnonzero(steps[:, 0])[::-1]:
        mode = steps[k, 1]
        difference = screen[:, mode] - screen[:, mode + 1]
        screen[:, mode + 1] += math.pi - theta[:, k]
        screen[:, mode] = screen[:, mode + 1] - phi[:, k]
        phi[:, k] = difference
    order = _light_order(steps)
    phases = np.concatenate([theta.take(order, axis=1), phi.take(order, axis=1), screen], axis=1)
    return wrap(torch.from_numpy(phases)).reshape(*unitaries.shape[:-2], size * size)


def split(phases: Tensor) -> tuple[Tensor, ...]:
    """θ and φ of each MZI, in the order of `layout`, and the phase of each output."""
    size = math.isqrt(phases.shape[-1])
    count = size * (size - 1) // 2
    return phases.split([count, count, size], dim=-1)


def rebuild(phases: Tensor, splitter_errors: Tensor | None = None, loss_db: float = 0.0) -> Tensor:
    """The complex matrix of each mesh. `splitter_errors`, `[2, ..., MZIs]`, are ε₁ and ε₂. The loss is each MZI's."""
    from analognn.hardware.photonics._loops import propagate

    theta, phi, screen = split(phases)
    size = screen.shape[-1]
    splitters = math.pi / 4 + (theta.new_zeros(2, *theta.shape) if splitter_errors is None else splitter_errors)
    angles = torch.stack([theta, phi, *splitters]).reshape(4, -1, theta.shape[-1])
    fields = torch.eye(size, dtype=torch.complex128, device="cpu").repeat(angles.shape[1], 1, 1)
    propagate(fields.numpy(), layout(size).modes, angles.cos().numpy(), angles.sin().numpy(), 10 ** (-loss_db / 20))
    return fields.reshape(*screen.shape, size).mul_(torch.complex(screen.cos(), screen.sin()).unsqueeze(-1))


def corrected(phases: Tensor, splitter_errors: Tensor) -> Tensor:
    """Phases that give the same matrix with these splitters, as far as each MZI can reach its split.

    This is the local correction of Bandyopadhyay, Hamerly and Englund (Optica 8, 1247, 2021).
    """
    from analognn.hardware.photonics._loops import correct

    theta, phi, screen = (part.clone() for part in split(phases.reshape(-1, phases.shape[-1])))
    lags, errors = torch.zeros_like(screen), splitter_errors.reshape(2, *theta.shape).contiguous()
    correct(theta.numpy(), phi.numpy(), lags.numpy(), layout(screen.shape[-1]).modes, errors.numpy())
    return wrap(torch.cat([theta, phi, screen + lags], 1)).reshape(phases.shape)


def wrap(phases: Tensor) -> Tensor:
    """Into [0, 2π). A phase that is zero but for rounding stays zero: at 2π its heater would be at full power."""
    return (phases - math.tau * torch.floor(phases / math.tau + 1e-14)).clamp_(min=0)


def neighbour_heat(phases: Tensor) -> Tensor:
    """For each θ, the sum of θ over the six nearest MZIs, and likewise for φ. The output phases get none."""
    theta, phi, screen = split(phases.reshape(-1, phases.shape[-1]))
    neighbours = torch.from_numpy(layout(screen.shape[-1]).neighbours)
    sums = []
    for heaters in (theta, phi):
        table = torch.cat([heaters.T, heaters.new_zeros(1, len(heaters))])
        sums.append(torch.nn.functional.embedding_bag(neighbours, table, mode="sum").T)
    return torch.cat([*sums, torch.zeros_like(screen)], dim=-1).reshape(phases.shape)
