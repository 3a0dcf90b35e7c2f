"""The package's own bookkeeping as one kernel: statistics, and what follows from them.

Written in torch operations, the few scalars that a chip tends at each step would be most of what a GPU launches.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from analognn._torch_private import announce_write, is_plain_eager, lookalike_check
from analognn.kernels import context
from analognn.kernels.backends.kernel import is_plain, kernel_for
from analognn.kernels.ir.expr import DOUBLE, FLOAT, Expr, leaf
from analognn.kernels.ir.loop import MAX_ELEMENTS, Launch, Loop, working_type
from analognn.kernels.runtime import reference
from analognn.kernels.runtime.unfused import ComplexRefused

Formula = Callable[..., Sequence[Expr]]
_MAX_KNOWN, _MAX_LAYOUTS = 256, 4


class _Known(NamedTuple):
    fits: Callable[..., bool]
    launch: Launch
    makers: list[Callable[[Tensor], Tensor]]  # of the outputs, from the first tensor


class Calculation:
    """Runs a formula from expressions to a tuple of expressions. It passes no gradient.

    The formula takes an element of each tensor, and then each number. The tensors broadcast against the first. With a
    `total` or a `peak` in it, each result is one value of at least float32. Without, each is like the first tensor.
    """

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._known: dict[tuple[object, ...], list[_Known]] = {}

    def __call__(self, *tensors: Tensor, numbers: Sequence[float] = (), update: bool = False) -> list[Tensor]:
        """With `update`, the last result is written to the last tensor, which must have its shape.

        A tensor that is given twice takes the slow way of a first call each time, so `detach` one of them.
        """
        lead, place = tensors[0], (tensors[0].numel(), len(tensors), update, context.chosen)
        for known in self._known.get(place, ()):
            if known.fits(*tensors):
                outputs = self._outputs(known.makers, tensors, update)
                known.launch((*tensors, *outputs), numbers, ())
                return outputs
        if any(tensor.is_complex() for tensor in tensors):
            raise ComplexRefused(f"This chip measures real signals, but was given {lead.dtype}. Use an MZIMesh.")
        dtype = DOUBLE if lead.dtype is DOUBLE else FLOAT
        loop, reduces = _loop(self._formula, dtype, tuple(not one.ndim for one in tensors), len(numbers))
        if (backend := context.backend_for(lead.device)) != "torch" and _can_load(tensors, dtype):
            make = functools.partial(Tensor.new_empty, size=(), dtype=dtype) if reduces else torch.empty_like
            makers: list[Callable[[Tensor], Tensor]] = [make] * (len(loop.outputs) - update)
            outputs = self._outputs(makers, tensors, update)
            if launch := kernel_for(loop, backend).run((*tensors, *outputs), numbers, ()):
                if len(self._known) >= _MAX_KNOWN:
                    self._known.clear()
                if len(layouts := self._known.setdefault(place, [])) < _MAX_LAYOUTS:
                    layouts.append(_Known(lookalike_check(*tensors), launch, makers))
                return outputs
        values = reference.evaluate(loop, [tensor.detach() for tensor in tensors], numbers, ())
        values = values if reduces else [value.to(lead.dtype).expand(lead.shape) for value in values]
        return [*values[:-1], tensors[-1].detach().copy_(values[-1])] if update else values

    @staticmethod
    def _outputs(makers: list[Callable[[Tensor], Tensor]], tensors: Sequence[Tensor], update: bool) -> list[Tensor]:
        outputs = [make(tensors[0]) for make in makers]
        if update:
            announce_write(tensors[-1])
            outputs.append(tensors[-1])
        return outputs


def _can_load(tensors: Sequence[Tensor], dtype: torch.dtype) -> bool:
    suit = (is_plain(one) and working_type(one.dtype) is dtype and one.device == tensors[0].device for one in tensors)
    return is_plain_eager() and 0 < tensors[0].numel() <= MAX_ELEMENTS and all(suit)


@functools.cache
def _loop(formula: Formula, dtype: torch.dtype, are_scalars: tuple[bool, ...], numbers: int) -> tuple[Loop, bool]:
    """And whether it has reductions."""
    inputs = tuple(leaf("tensor", dtype, slot) for slot in range(len(are_scalars)))
    outputs = tuple(formula(*inputs, *(leaf("number", dtype, slot) for slot in range(numbers))))
    scalars = frozenset(node for node, is_scalar in zip(inputs, are_scalars, strict=True) if is_scalar)
    loop = Loop(dtype, inputs, outputs, scalars, numbers, 0)
    return loop, bool(loop.reductions())
