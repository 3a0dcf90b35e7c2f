"""Expression graphs: what a formula does to one element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch

BOOL, INT, FLOAT, DOUBLE = torch.bool, torch.int32, torch.float32, torch.float64
NARROW = (torch.float16, torch.bfloat16)  # loaded and stored by a float32 loop
REDUCTIONS = ("sum", "peak")
COMPARISONS = ("lt", "le", "eq", "ne")


class Expr:
    """One operation. Equal expressions are the same object, so sharing and comparing them is free.

    The leaves are `const` (a literal), `number` (a Python number given at each launch), `tensor` (an element of the
    tensor in that slot), `noise` (a distribution and the slot of its key), and, for a backward pass, `grad` and `mask`.
    The methods mirror a tensor's, so that one function can serve both.
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")
    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any

    def const(self, value: Operand) -> Expr:
        if isinstance(value, Expr):
            return value
        return leaf("const", self.dtype, float(value) if self.dtype.is_floating_point else int(value))

    def apply(self, op: str, *others: Operand) -> Expr:
        return make(op, (self, *map(self.const, others)), BOOL if op in COMPARISONS else self.dtype)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == BOOL else make("cast", (self,), dtype)

    def view(self, dtype: torch.dtype) -> Expr:
        return self if dtype == self.dtype else make("bitcast", (self,), dtype)

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("div", other)

    def __radd__(self, other: Operand) -> Expr:
        return self.const(other) + self

    def __rsub__(self, other: Operand) -> Expr:
        return self.const(other) - self

    def __rmul__(self, other: Operand) -> Expr:
        return self.const(other) * self

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.const(other) / self

    def __and__(self, other: Operand) -> Expr:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self.apply("xor", other)

    def __lshift__(self, other: Operand) -> Expr:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Expr:
        return self.apply("shr", other)

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.const(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.const(other) <= self

    def __neg__(self) -> Expr:
        return self.apply("neg")

    def __invert__(self) -> Expr:
        return self.apply("not")

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value.")

    def eq(self, other: Operand) -> Expr:
        return self.apply("eq", other)

    def ne(self, other: Operand) -> Expr:
        return self.apply("ne", other)

    def abs(self) -> Expr:
        return self.apply("abs")

    def sqrt(self) -> Expr:
        return self.apply("sqrt")

    def maximum(self, other: Operand) -> Expr:
        return self.apply("maximum", other)

    def minimum(self, other: Operand) -> Expr:
        return self.apply("minimum", other)

    def copysign(self, other: Operand) -> Expr:
        return self.apply("copysign", other)


Operand = Expr | float
_nodes: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def make(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Any = None) -> Expr:
    key = (op, args, dtype, repr(value) if op == "const" else value)  # repr tells -0.0 from 0.0, and finds NaN
    node = _nodes.get(key)
    if node is None:
        node = Expr()
        node.op, node.args, node.dtype, node.value = op, args, dtype, value
        _nodes[key] = node
    return node


def leaf(op: str, dtype: torch.dtype, value: Any = None) -> Expr:
    return make(op, (), dtype, value)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    like = a if isinstance(a, Expr) else b
    assert isinstance(like, Expr), "one branch must give the dtype"
    return make("where", (condition, like.const(a), like.const(b)), like.dtype)


def total(x: Expr) -> Expr:
    """The sum over all elements. This and `peak` are for a `Calculation`, and cannot be nested."""
    return x.apply("sum")


def peak(x: Expr) -> Expr:
    """The largest magnitude of a tensor that the loop reads. NaN is the largest."""
    return x.apply("peak")


def finite(x: Expr, otherwise: Operand = 0.0) -> Expr:
    return where(x.abs() < math.inf, x, otherwise)


def through(value: Expr, surrogate: Expr) -> Expr:
    return value.apply("through", surrogate)


def ordered(roots: Iterable[Expr], edges: Callable[[Expr], Iterable[Expr]] = lambda node: node.args) -> list[Expr]:
    """Every node under `roots`, each after its arguments. No recursion, since a chain may be long."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(list(edges(node))))
    return list(done)


def value_edges(node: Expr) -> tuple[Expr, ...]:
    """The arguments that a node's value depends on."""
    return node.args[:1] if node.op == "through" else node.args


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Rebuild the graph from the leaves up. `rule` sees each rebuilt node, and returns its replacement or None."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for node in ordered(roots):
        rebuilt = make(node.op, tuple(new[arg] for arg in node.args), node.dtype, node.value)
        replacement = rule(rebuilt)
        new[node] = rebuilt if replacement is None else replacement
    return [new[root] for root in roots]


def substitute(roots: Iterable[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    """Replace nodes of the original graph, all at once."""
    roots = list(roots)
    new = dict(replacements)
    for node in ordered(roots, lambda node: () if node in replacements else node.args):
        if node not in new:
            new[node] = make(node.op, tuple(new[arg] for arg in node.args), node.dtype, node.value)
    return [new[root] for root in roots]
