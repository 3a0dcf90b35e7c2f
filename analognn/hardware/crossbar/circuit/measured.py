"""Conductances that were measured on a real chip, and take the place of a layer's simulated ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from analognn.graph import GraphError
from analognn.graph.introspect import display
from analognn.hardware.fingerprint import fingerprint_of
from analognn.kernels import derive, stream_id


class Measured(NamedTuple):
    planes: Tensor  # [planes, outputs, rows] in µS, on the CPU. NaN where nothing was measured
    written_for: int  # the `purpose` of the devices at that time

    def check(self, name: str, chip: Any, matrix: Tensor) -> None:
        if self.written_for != purpose(chip, matrix):
            raise GraphError(
                f'"{display(name)}" holds measured conductances, but its weights or their mapping have changed since '
                "they were written, by training, a param splice, adapt or configure. Write new ones, or call "
                "ann.hardware.program to go back to simulated devices."
            )


def purpose(chip: Any, matrix: Tensor) -> int:
    """A fingerprint of the weights, and of the settings that say which device stands for what."""
    layout = chip.rows, chip.cols, chip.weight_bits, chip.slices, chip.mapping, chip.on_off_ratio
    return derive(fingerprint_of(matrix), stream_id(repr((*layout, chip.window, chip.microsiemens))))


def refuse_measured(modules: Iterable[Any], caller: str, reason: str) -> None:
    for module in modules:
        if isinstance(getattr(module, "measured", None), Measured):
            raise GraphError(
                f'"{display(module.name)}" holds measured conductances, but {caller} {reason}. For the measured chip, '
                "call your metric on the network. For simulated devices, call ann.hardware.program first."
            )
