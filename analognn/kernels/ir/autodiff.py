"""Reverse-mode differentiation of expression graphs, with torch's choices at kinks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from analognn.kernels.ir.expr import Expr, ordered, where

# A rule takes (gradient, result, *arguments) and gives each argument's gradient. None is zero.
Rule = Callable[..., Sequence[Expr | None]]


def _sign(x: Expr) -> Expr:
    # From comparisons, which a mask can hold, so that the backward pass does not need x.
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _maximum(g: Expr, y: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
    shared = where(a.eq(b), g * 0.5, g)
    return where(a < b, 0, shared), where(a > b, 0, shared)


@functools.cache
def _clamp_passes_ties() -> bool:
    """Torch once passed the whole gradient at a clamp's bound. Now it passes none, or half if the bound is a tensor."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        y = x.clamp(max=1)
    assert y.grad_fn is not None
    return bool(y.grad_fn(torch.ones_like(x)) == 1)  # type: ignore[operator]


def _is_number(bound: Expr) -> bool:
    return bound.op in ("number", "const")


def _clamp_min(g: Expr, y: Expr, x: Expr, low: Expr) -> Sequence[Expr | None]:
    if _clamp_passes_ties():
        return where(x >= low, g, 0), where(x < low, g, 0)
    return (where(x > low, g, 0), None) if _is_number(low) else _maximum(g, y, x, low)


def _clamp_max(g: Expr, y: Expr, x: Expr, high: Expr) -> Sequence[Expr | None]:
    if _clamp_passes_ties():
        return where(x <= high, g, 0), where(x > high, g, 0)
    return (where(x < high, g, 0), None) if _is_number(high) else _maximum(g, y, high, x)


def _clamp(g: Expr, y: Expr, x: Expr, low: Expr, high: Expr) -> Sequence[Expr | None]:
    under, over = (x < low) & (low <= high), (x > high) | (high < low)
    if _clamp_passes_ties():
        return where((x >= low) & (x <= high), g, 0), where(under & low.ne(high), g, 0), where(over, g, 0)
    if _is_number(low):
        return where((x > low) & (x < high), g, 0), None, None
    at_low, at_high, half = x.eq(low) & (low < high), x.eq(high) & (low < high), g * 0.5
    return (
        where((x < low) | (x > high), 0, where(at_low | at_high, half, g)),
        where(under, g, where(at_low, half, 0)),
        where(over, g, where(at_high, half, 0)),
    )


def _pow(g: Expr, y: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
    return (
        where(b.eq(0), 0, g * (b * a.apply("pow", b - 1))),
        g * where(a.eq(0) & (b >= 0), 0, y * a.apply("log")),
    )


def _flat(g: Expr, y: Expr, x: Expr) -> Sequence[None]:
    return (None,)


_RULES: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * _sign(x),),
    "copysign": lambda g, y, a, b: (g * where(a.eq(0), 0, y / a), None),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "maximum": _maximum,
    "minimum": lambda g, y, a, b: _maximum(g, y, b, a),
    "clamp": _clamp,
    "clamp_min": _clamp_min,
    "clamp_max": _clamp_max,
    "relu": lambda g, y, x: (where(x <= 0, 0, g),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "pow": _pow,
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * x.apply("exp"),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * (1 - y) * y,),
    "erf": lambda g, y, x: (2 / math.sqrt(math.pi) * (-(x * x)).apply("exp") * g,),
    "sin": lambda g, y, x: (g * x.apply("cos"),),
    "cos": lambda g, y, x: (g * -x.apply("sin"),),
    "cast": lambda g, y, x: (g.to(x.dtype),),
    "through": lambda g, y, value, surrogate: (None, g),
    **dict.fromkeys(("sign", "floor", "ceil", "round", "trunc"), _flat),
}


def _gradient_edges(node: Expr) -> tuple[Expr, ...]:
    if not node.dtype.is_floating_point or node.op in ("detach", "bitcast"):
        return ()
    return node.args[1:] if node.op == "through" else node.args


def gradients(output: Expr, seed: Expr, sources: Sequence[Expr]) -> dict[Expr, Expr]:
    """The gradient of each source that autograd would reach from `output`, whose own gradient is `seed`."""
    nodes = ordered([output], _gradient_edges)
    live = set(sources).intersection(nodes)
    reached = [source for source in sources if source in live]
    for node in nodes:
        if not live.isdisjoint(_gradient_edges(node)):
            live.add(node)
    grads = {output: seed}
    for node in reversed(nodes):
        if node.args and node in live and node in grads:
            for arg, grad in zip(node.args, _RULES[node.op](grads[node], node, *node.args), strict=True):
                if grad is not None and arg in live:
                    grads[arg] = grads[arg] + grad if arg in grads else grad
    return {source: grads.get(source, source.const(0)) for source in reached}
