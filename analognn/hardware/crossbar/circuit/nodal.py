"""The exact matrix of an array with resistive wires: its output currents are the row voltages times that.

Conductances are `[arrays, rows to a node, rows, columns]`, in siemens and float64. The second axis holds the rows that
share their column nodes, as the two devices of a pair may. The result has the same shape.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Ohms(NamedTuple):
    row: float  # between two columns
    column: float  # between two rows
    driver: float  # before column 0
    sense: float  # after row 0


class _Blocks(NamedTuple):
    """Rectangles of cells, each seen as the admittance matrix between the wires that cross its edges."""

    y: Tensor  # [arrays, down, across, ports, ports]
    sides: dict[str, Tensor]  # the ports on each edge, in order


def by_merging(g: Tensor, ohms: Ohms) -> Tensor:
    """Join neighbouring rectangles in pairs, and eliminate the nodes between them. Both wires need some resistance."""
    rows, columns = g.shape[2:]
    # Cells without a device, beyond the far ends of the wires, change nothing.
    blocks = _cells(F.pad(g, (0, _power_of_two(columns) - columns, 0, _power_of_two(rows) - rows)), ohms)
    while blocks.y.shape[1:3] != (1, 1):
        down, across = blocks.y.shape[1:3]
        is_taller = len(blocks.sides["left"]) >= len(blocks.sides["top"])
        blocks = _joined(
            blocks, *((2, "right", "left") if down == 1 or (across > 1 and is_taller) else (1, "bottom", "top"))
        )
    y, sides = blocks.y[:, 0, 0], blocks.sides
    left, top, ends = sides["left"], sides["top"], torch.cat([sides["right"], sides["bottom"]])
    through = y[:, left[:, None], ends] @ torch.linalg.solve(y[:, ends[:, None], ends], y[:, ends[:, None], top])
    result = through - y[:, left[:, None], top]
    return result.unflatten(1, (-1, g.shape[1])).transpose(1, 2)[:, :, :rows, :columns]


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _cells(g: Tensor, ohms: Ohms) -> _Blocks:
    """A cell's device joins its right port to its bottom one. Its left and top ports are towards the converters."""
    arrays, shared, rows, columns = g.shape
    y, top, bottom = g.new_zeros(arrays, rows, columns, 2 * shared + 2, 2 * shared + 2), 2 * shared, 2 * shared + 1

    def link(a: int, b: int, siemens: Tensor) -> None:
        for first, second in (a, b), (b, a):
            y[..., first, first] += siemens
            y[..., first, second] -= siemens

    along_row, along_column = g.new_full((columns,), ohms.row), g.new_full((rows, 1), ohms.column)
    along_row[0] += ohms.driver
    along_column[0] += ohms.sense
    link(top, bottom, 1 / along_column)
    for k in range(shared):
        link(k, shared + k, 1 / along_row)
        link(shared + k, bottom, g[:, k])
    ports = torch.arange(2 * shared + 2, device=g.device).split([shared, shared, 1, 1])
    return _Blocks(y, dict(zip(("left", "right", "top", "bottom"), ports, strict=True)))


def _joined(blocks: _Blocks, axis: int, far: str, near: str) -> _Blocks:
    """Along `axis`, the `far` edge of each even block is the `near` edge of the next."""
    places: dict[str, list[Tensor]] = {name: [] for name in blocks.sides}
    own, couplings, seams, count = [], [], [], 0
    for y, seam in zip(blocks.y.unflatten(axis, (-1, 2)).unbind(axis + 1), (far, near), strict=True):
        kept = {name: ports for name, ports in blocks.sides.items() if name != seam}
        for name, ports in kept.items():
            places[name].append(torch.arange(count, count := count + len(ports), device=y.device))
        order, size = torch.cat([*kept.values(), blocks.sides[seam]]), len(blocks.sides[seam])
        y = y[..., order[:, None], order]
        own.append(y[..., :-size, :-size])
        couplings.append(y[..., :-size, -size:])
        seams.append(y[..., -size:, -size:])
    coupling, half = torch.cat(couplings, -2), count // 2
    y = coupling @ torch.linalg.solve(seams[0] + seams[1], -coupling.mT)
    y[..., :half, :half] += own[0]
    y[..., half:, half:] += own[1]
    return _Blocks(y, {name: torch.cat(ports) for name, ports in places.items()})


def by_sweeping(g: Tensor, ohms: Ohms) -> Tensor:
    """Add one row after another, from the far end. It is slower, but a wire may have no resistance."""
    arrays, shared, rows, columns = g.shape
    places = torch.arange(columns, dtype=g.dtype, device=g.device)
    common_wire = ohms.driver + ohms.row * (1 + torch.minimum(places[:, None], places))
    identity = torch.eye(columns, dtype=g.dtype, device=g.device)
    load, currents = g.new_zeros(arrays, columns, columns), g.new_zeros(arrays, columns, 0)
    for row in reversed(range(rows)):
        devices = g[:, :, row]
        seen = torch.linalg.solve(identity + devices[..., None] * common_wire, torch.diag_embed(devices))
        load, currents = load + seen.sum(1), torch.cat([seen.sum(-1).mT, currents], -1)
        if segment := ohms.column + (0 if row else ohms.sense):
            both = torch.linalg.solve(identity + segment * load, torch.cat([load, currents], -1))
            load, currents = both[..., :columns], both[..., columns:]
    return currents.unflatten(-1, (rows, shared)).permute(0, 3, 2, 1)
