"""The resistance of a crossbar's wires."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from analognn.hardware.crossbar.circuit.ladder import voltage_shares
from analognn.hardware.crossbar.circuit.nodal import Ohms, by_merging, by_sweeping
from analognn.hardware.description import Description, setting

MAX_SIDE = 2048  # of an array. Solving one of that size takes minutes, and several GB
_CELLS_AT_ONCE = 2**18
_SIEMENS = 1e-6


@dataclass(frozen=True)
class Wires(Description):
    """The resistor network of a crossbar's array, to give to `Crossbar(wires=...)` in place of its `ir_drop` formula.

    With linear devices, an array's output currents are its row voltages times one matrix. Evaluation solves the
    network for that matrix, once for each programming and age. Training treats each wire as a ladder of its own,
    which is close and has a gradient. Row 0 is next to the ADC, and column 0 next to the driver.

    Args:
        row_ohms: The resistance of a row's wire from one column to the next.
        column_ohms: That of a column's wire from one row to the next.
        driver_ohms: The output resistance of each row's driver.
        sense_ohms: The input resistance of each column's ADC.
        g_max: The conductance at the top of the device's window, in µS. None is the device's own, or 25 without one.
        topology: With "A", the two devices of a pair lie in separate arrays. With "B", they share a column, on two rows
            that are driven with opposite signs.
        programming: With "blind", each device is set to its target, whatever the wires then make of that. With
            "through", it is raised until it reads as its target through the wires, as far as its window allows.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: It is out of its limits.

    Example:
        >>> ann.hardware.Wires(row_ohms=100, column_ohms=200).transfer(torch.tensor([[100.0]]))
        tensor([[97.0874]])
        >>> chip = ann.hardware.Crossbar(rows=256, cols=256, wires=ann.hardware.Wires())
    """

    row_ohms: float = setting(0.35, at_least=0)
    column_ohms: float = setting(0.35, at_least=0)
    driver_ohms: float = setting(0.0, at_least=0)
    sense_ohms: float = setting(0.0, at_least=0)
    g_max: float | None = setting(None, above=0)
    topology: Literal["A", "B"] = "A"
    programming: Literal["blind", "through"] = "blind"

    def transfer(self, conductances: Tensor, *, exact: bool = True) -> Tensor:
        """Work out the conductances that a set of arrays shows from outside.

        Args:
            conductances: `[..., rows, columns]`, in µS, with up to 2,048 on a side. For topology B, the axis before
                those holds the two devices of each pair.
            exact: With False, each wire is a ladder of its own, and the result has a gradient.

        Returns:
            A tensor of the same shape, in µS. It is the current in µA that leaves each column for each volt on a row.

        Raises:
            ValueError: The shape is not such.
        """
        shape, shared = conductances.shape, self._shared
        if len(shape) <= shared or (shared == 2 and shape[-3] != 2) or not conductances.numel():
            wanted = "[..., 2, rows, columns] for topology B" if shared == 2 else "[..., rows, columns]"
            raise ValueError(f"Wires.transfer got conductances of shape {tuple(shape)}. Give {wanted}.")
        arrays = conductances.to(torch.promote_types(conductances.dtype, torch.float32))
        if not exact:
            return arrays * self.shares(arrays)
        _check_size(shape)
        arrays = arrays.detach().reshape(-1, shared, *shape[-2:])
        pieces = arrays.split(max(_CELLS_AT_ONCE // arrays[0].numel(), 1))
        return torch.cat([self._solved(piece) for piece in pieces]).view(shape)

    @property
    def _shared(self) -> int:
        return 2 if self.topology == "B" else 1

    def shares(self, g: Tensor, microsiemens: float = 1.0) -> Tensor:
        """The factor by which the ladders weaken each conductance. `g` is as for `transfer`, in this unit."""
        _check_size(g.shape)
        load, unit = g.sum(-3, keepdim=True) if self._shared == 2 else g, microsiemens * _SIEMENS
        down = voltage_shares(load.movedim(-2, 0), self.column_ohms * unit, self.sense_ohms * unit)
        across = voltage_shares(g.movedim(-1, 0), self.row_ohms * unit, self.driver_ohms * unit)
        return across.movedim(0, -1) * down.movedim(0, -2)

    def _solved(self, arrays: Tensor) -> Tensor:
        g = arrays.to("cpu" if arrays.device.type == "mps" else arrays.device, torch.float64)  # which has no float64
        ohms = Ohms(self.row_ohms, self.column_ohms, self.driver_ohms, self.sense_ohms)
        if not (ohms.row or ohms.driver) or not (ohms.column or ohms.sense):  # then the other wires do not interact
            return (g * self.shares(g)).to(arrays)
        solve = by_merging if ohms.row and ohms.column else by_sweeping
        solved = solve(g.nan_to_num(0.0, 0.0, 0.0) * _SIEMENS, ohms) / _SIEMENS
        return torch.where(g.isfinite(), solved, g).to(arrays)  # so that a run that has diverged shows


def _check_size(shape: Sequence[int]) -> None:
    if max(shape[-2:]) > MAX_SIDE:
        raise ValueError(
            f"An array of {shape[-2]} rows and {shape[-1]} columns is too large for Wires, which takes up to "
            f"{MAX_SIDE} of each. Give the Crossbar rows and cols, such as cols=512."
        )


class ArrayGrid:
    """How the devices of a layer, `[planes, outputs, rows]`, lie in arrays. A smaller one is padded at its far ends."""

    def __init__(self, rows: Sequence[int], columns: Sequence[int]) -> None:
        self._rows, self._columns = list(rows), list(columns)

    def to_arrays(self, planes: Tensor) -> Tensor:
        """`[arrays across, arrays down, planes, rows, columns]`."""
        return _stacked(_stacked(planes, 2, self._rows), 1, self._columns).permute(1, 3, 0, 4, 2)

    def to_planes(self, arrays: Tensor) -> Tensor:
        return _unstacked(_unstacked(arrays.permute(2, 0, 4, 1, 3), 1, self._columns), 2, self._rows)


def _stacked(x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    if min(sizes) == max(sizes):
        return x.unflatten(dim, (len(sizes), -1))
    after = (0, 0) * (x.ndim - 1 - dim)
    return torch.stack([F.pad(part, (*after, 0, max(sizes) - part.shape[dim])) for part in x.split(sizes, dim)], dim)


def _unstacked(x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    if min(sizes) == max(sizes):
        return x.flatten(dim, dim + 1)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(x.unbind(dim), sizes, strict=True)], dim)
