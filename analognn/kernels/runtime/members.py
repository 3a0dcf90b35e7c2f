"""Join the traces of neighbouring effects into one expression graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from analognn.kernels.ir.expr import Expr, leaf, ordered, substitute, through
from analognn.kernels.trace.tracer import TracedFormula


@dataclass(eq=False)
class Member:
    """A module's place in a chain."""

    module: Any
    slot: int  # which top-level module it is, or is inside; that decides its noise scope
    names: frozenset[str] | None  # the operands that it takes; None for all
    is_effect: bool  # run by its formula; any other module is called
    needs_input: bool = False
    detached: bool = False  # inside a StraightThrough


@dataclass(eq=False)
class Through:
    """A StraightThrough's members."""

    items: list[Item]


Item = Member | Through


def members_of(items: Sequence[Item]) -> Iterator[Member]:
    for item in items:
        if isinstance(item, Through):
            yield from members_of(item.items)
        else:
            yield item


def names_taken(items: Sequence[Item]) -> frozenset[str] | None:
    names = [member.names for member in members_of(items)]
    return None if None in names else frozenset().union(*filter(None, names))


def join(items: Sequence[Item], traces: Sequence[TracedFormula], slots: tuple[int, ...], dtype: torch.dtype) -> Expr:
    """Numbers, tensors and draws follow one another in the order of the traces. `slots` places the tensors."""
    return _join(_outline(items, iter(traces)), slots, dtype)


def _outline(items: Sequence[Item], traces: Iterator[TracedFormula]) -> tuple[Any, ...]:
    """What the graph depends on, with no settings in it."""
    outline: list[Any] = []
    for item in items:
        if isinstance(item, Through):
            outline.append((None, _outline(item.items, traces)))
        else:
            trace = next(traces)
            outline.append((trace.output, (len(trace.numbers), len(trace.tensors), trace.draws)))
    return tuple(outline)


@functools.lru_cache(maxsize=4096)
def _join(outline: tuple[Any, ...], slots: tuple[int, ...], dtype: torch.dtype) -> Expr:
    return _extend(leaf("tensor", dtype, 0), outline, slots, [0, 0, 0])


def _extend(x: Expr, outline: tuple[Any, ...], slots: tuple[int, ...], used: list[int]) -> Expr:
    for output, detail in outline:
        if output is None:
            x = through(_extend(x, detail, slots, used), x)
            continue
        moved = {}
        for node in ordered([output]):
            if node.op == "number":
                moved[node] = leaf("number", node.dtype, node.value + used[0])
            elif node.op == "tensor":
                moved[node] = leaf("tensor", node.dtype, slots[node.value - 1 + used[1]]) if node.value else x
            elif node.op == "noise":
                moved[node] = leaf("noise", node.dtype, (node.value[0], node.value[1] + used[2]))
        (x,) = substitute([output], moved)
        used[:] = [before + count for before, count in zip(used, detail, strict=True)]
    return x
