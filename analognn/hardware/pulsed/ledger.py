"""The inputs and gradients behind a parameter's `.grad`, which its pulses need.

A layer's ledger mirrors `.grad`: a backward pass enters it only when autograd adds that pass to `.grad`, and it is
emptied when `.grad` is. So `torch.autograd.grad` alone sends no pulses, and gradient accumulation sends all of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from analognn._torch_private import backward_pass_id, in_backward
from analognn.graph.introspect import loss_scale
from analognn.hardware.statistics import wide
from analognn.kernels import normal

_ROUNDING = 32 * torch.finfo(torch.float32).eps


class Entry(NamedTuple):
    """One use of a layer."""

    call: int
    backward_pass: int
    x: Tensor  # as vectors
    grad: Tensor
    sketch: Tensor  # the gradient of the weights times a fixed random vector


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._arriving: list[Entry] = []  # of backward passes that have not reached `.grad`, and may never
        self._calls = 0
        self._probe: Tensor | None = None
        self._sealed: Tensor | None = None  # for a half type, the sketch of `.grad` as autograd left it

    def next_call(self) -> int:
        if self._arriving and not in_backward():
            self._arriving = []
        self._calls += 1
        return self._calls

    def clear(self) -> None:
        self.entries, self._sealed = [], None

    def note(self, call: int, x: Tensor, grad: Tensor, grad_matrix: Tensor, present: Tensor | None) -> None:
        """Called in the backward pass, before `grad_matrix` is added to the `present` gradient."""
        if self.entries and not self._arriving and (present is None or not present.any()):
            self.clear()
        self._arriving.append(
            Entry(call, backward_pass_id(), _copy(x), *map(_true, (_copy(grad), self.sketch(grad_matrix))))
        )

    def take_arrived(self, gradient: Tensor | None) -> None:
        """Enter those of the pass that is running, and of any pass inside it. `gradient` is given in a half type."""
        own = backward_pass_id()
        if arrived := [one for one in self._arriving if one.backward_pass >= own]:
            self._arriving = [one for one in self._arriving if one.backward_pass < own]
            self.entries += sorted(arrived, key=lambda one: one.call)
            self._sealed = None if gradient is None else _true(self.sketch(gradient))

    def readings(self) -> Iterator[None]:
        """Try the entries, and then the passes that never reached `.grad`, whose result a user may have put there.

        The reading at which the caller stops is kept.
        """
        entries, sealed, arriving = self.entries, self._sealed, sorted(self._arriving, key=lambda one: one.call)
        if entries:
            yield
        if arriving:
            last = [one for one in arriving if one.backward_pass == self._arriving[-1].backward_pass]
            given, self._arriving, self._sealed = self._arriving, [], None
            for self.entries in last, arriving, entries + arriving:
                yield
            self.entries, self._sealed, self._arriving = entries, sealed, given

    def sketch(self, matrix: Tensor) -> Tensor:
        matrix = wide(matrix)
        if (probe := self._probe) is None or (probe.dtype, probe.device) != (matrix.dtype, matrix.device):
            probe = self._probe = normal(matrix.shape[1:], 0, dtype=matrix.dtype, device=matrix.device)
        return matrix.mv(probe)

    def expected_sketch(self) -> Tensor:
        first, *rest = (one.sketch for one in self.entries)
        return sum(rest, first)

    def explains(self, gradient: Tensor, sketch: Tensor) -> bool:
        """Whether a matrix, which has this sketch, is the sum of the entries' outer products but for rounding."""
        if not (difference := sketch - self.expected_sketch()).any():
            return True
        if self._sealed is not None and not torch.equal(sketch, self._sealed):  # rounding alone could hide clipping
            return False
        size = wide(gradient).norm() + torch.stack([one.sketch for one in self.entries]).norm()
        rounding = (_ROUNDING + torch.finfo(gradient.dtype).eps) * len(self.entries) ** 0.5
        return bool(size.isfinite() and difference.norm() <= rounding * size)

    def samples(self) -> tuple[Tensor, Tensor]:
        """The inputs and the gradients, in the order of the forward pass."""
        x, grad = [one.x for one in self.entries], [one.grad for one in self.entries]
        return (x[0], grad[0]) if len(x) == 1 else (torch.cat(x, -2), torch.cat(grad, -2))


def _copy(vectors: Tensor) -> Tensor:
    """A loader may fill the same tensor again before the step."""
    return vectors.float().clone(memory_format=torch.contiguous_format)


def _true(grad: Tensor) -> Tensor:
    return grad if (scale := loss_scale(grad.device)) is None else grad / scale
