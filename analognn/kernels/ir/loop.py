"""A loop as the back ends receive it: an expression graph reduced to machine operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from analognn.kernels.ir.expr import FLOAT, INT, NARROW, REDUCTIONS, Expr, leaf, ordered, rewrite, where
from analognn.kernels.ir.float32_math import APPROXIMATIONS
from analognn.kernels.ir.random_bits import DISTRIBUTIONS, random_bits

MAX_ELEMENTS = 2**31 - 1  # indices are int32
MAX_TENSORS = 31
INDEX = leaf("index", INT)
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
OPERATORS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}

# launch(tensors, numbers, keys). The tensors are a loop's inputs and then its outputs. The first has the full shape,
# and the loop follows its order in memory. Inputs may have any strides, and broadcast. Each output is laid out as by
# `empty_like` of the first tensor, or else is contiguous and smaller, and then receives sums. In a float32 loop,
# all but the latter may have a half type. A loop with reductions has only outputs without dimensions.
Launch = Callable[[Sequence[Tensor], Sequence[float], Sequence[int]], None]
# Gives the launch for all tensors that have the devices, shapes and strides of these. A launch checks nothing.
Prepare = Callable[[Sequence[Tensor]], Launch]


class Loop(NamedTuple):
    dtype: torch.dtype
    inputs: tuple[
        Expr, ...
    ]  # leaves, one for each tensor that is read; an int32 one, here or below, is a mask of bytes
    outputs: tuple[Expr, ...]
    scalars: frozenset[Expr]  # the inputs that have no dimensions
    numbers: int
    keys: int

    def lowered(self) -> tuple[list[Expr], list[Expr]]:
        """The machine operations in running order, and the outputs among them."""
        outputs = rewrite(self.outputs, _lower)
        return ordered(reversed(outputs)), outputs  # a mask first, so that its conditions need not be kept

    def reductions(self) -> list[Expr]:
        return [node for node in ordered(self.outputs) if node.op in REDUCTIONS]


def working_type(dtype: torch.dtype) -> torch.dtype:
    """That of a loop whose first tensor has `dtype`."""
    return FLOAT if dtype in NARROW else dtype


def largest_magnitude(x: Tensor) -> Tensor:
    """What `peak` means. Reading a large tensor twice is cheaper than allocating its magnitudes."""
    x = x.detach()
    return torch.maximum(x.amax(), -x.amin()) if x.numel() else x.new_zeros(())


def _maximum(a: Expr, b: Expr) -> Expr:
    return where(b.ne(b), b, where(a < b, b, a)) if a.dtype.is_floating_point else where(a < b, b, a)


def _minimum(a: Expr, b: Expr) -> Expr:
    return where(b.ne(b), b, where(b < a, b, a)) if a.dtype.is_floating_point else where(b < a, b, a)


def _elementary(op: str, *args: Expr) -> Expr:
    return APPROXIMATIONS[op](*args) if args[0].dtype == FLOAT else args[0].apply(op, *args[1:])


_COMPOSITES: dict[str, Callable[..., Expr]] = {
    "detach": lambda x: x,
    "through": lambda value, surrogate: value,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "clamp": lambda x, low, high: _minimum(_maximum(x, low), high),
    "relu": lambda x: where(x < 0, 0, x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, x.const(-1), 0)),
    "sigmoid": lambda x: 1 / (1 + _elementary("exp", -x)),
}


def _lower(node: Expr) -> Expr | None:
    if node.op == "noise":
        kind, slot = node.value
        bits = random_bits(INDEX, leaf("key", INT, (slot, 0)), leaf("key", INT, (slot, 1)))
        return DISTRIBUTIONS[kind](bits).to(node.dtype)
    if node.op in _COMPOSITES:
        return _COMPOSITES[node.op](*node.args)
    return _elementary(node.op, *node.args) if node.op in APPROXIMATIONS else None


def fits(shape: Sequence[int], within: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(within), strict=False)
    return len(shape) <= len(within) and all(own in (1, size) for own, size in pairs)


def broadcast_strides(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    """Strides for reading `tensor` as if it had `shape`."""
    if not fits(tensor.shape, shape):
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} does not fit within {tuple(shape)}")
    missing = len(shape) - tensor.ndim
    return [0] * missing + [0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return strides[::-1]


def memory_order(lead: Tensor) -> list[int]:
    """The axes of more than one element, fastest first, as `empty_like(lead)` lays them out."""
    strides = lead.stride() if lead.is_contiguous() else torch.empty_like(lead, device="meta").stride()
    return sorted((axis for axis, size in enumerate(lead.shape) if size > 1), key=strides.__getitem__)


class Unsupported(Exception):
    """A back end lacks something that the loop needs. The message says what."""
