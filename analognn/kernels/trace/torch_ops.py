"""The torch functions that a formula may use, as expression graphs. Arguments have been given a common dtype."""

from __future__ import annotations

import math
from collections.abc import Callable

from analognn.kernels.ir.expr import BOOL, Expr, through, where

Operation = Callable[..., Expr]


def _primitive(op: str) -> Operation:
    return lambda x: x.apply(op)


def _binary(op: str) -> Operation:
    return lambda a, other: a.apply(op, other)


def _swapped(operation: Operation) -> Operation:
    return lambda a, other: operation(other, a)


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    if min is not None and max is not None:
        return x.apply("clamp", min, max)
    if min is None and max is None:
        raise TypeError
    return x.apply("clamp_min", min) if min is not None else x.apply("clamp_max", max)  # type: ignore[arg-type]


def _div(a: Expr, other: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode not in (None, "trunc"):
        raise TypeError
    return a / other if rounding_mode is None else (a / other).apply("trunc")


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).apply("tanh"))
    if approximate != "none":
        raise TypeError
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _softplus(x: Expr, beta: Expr | float = 1, threshold: Expr | float = 20) -> Expr:
    linear = x * beta > threshold
    return where(linear, x, where(linear, 0, x * beta).apply("exp").apply("log1p") / beta)


def _hardtanh(x: Expr, min_val: Expr | float = -1, max_val: Expr | float = 1) -> Expr:
    return through(x.apply("clamp", min_val, max_val), where((x > min_val) & (x < max_val), x, 0))


def _nan_to_num(x: Expr, nan: Expr | None = None, posinf: Expr | None = None, neginf: Expr | None = None) -> Expr:
    largest = 3.4028234663852886e38 if x.dtype.itemsize == 4 else 1.7976931348623157e308
    x = where(x.ne(x), 0 if nan is None else nan, x)
    x = where(x.eq(math.inf), largest if posinf is None else posinf, x)
    return where(x.eq(-math.inf), -largest if neginf is None else neginf, x)


# Their result is floating-point, whatever they are given.
REAL: dict[str, Operation] = {
    **{op: _primitive(op) for op in ("floor", "ceil", "round", "trunc", "sqrt", "sin", "cos", "tanh", "sigmoid")},
    **{op: _primitive(op) for op in ("exp", "exp2", "expm1", "log", "log2", "log1p", "erf")},
    "div": _div,
    "rdiv": lambda a, other: 1 / a * other,  # as torch rounds it
    "pow": lambda a, exponent: a.apply("pow", exponent),
    "rpow": _swapped(_binary("pow")),
    "copysign": _binary("copysign"),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "log10": lambda x: x.apply("log") / math.log(10),
    "frac": lambda x: x - x.apply("trunc"),
    "lerp": lambda x, end, weight: where(weight.abs() < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight)),
    "gelu": _gelu,
    "silu": lambda x: x * x.apply("sigmoid"),
    "softplus": _softplus,
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "nan_to_num": _nan_to_num,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.abs().eq(math.inf),
    "isfinite": lambda x: x.abs() < math.inf,
    "signbit": lambda x: x.const(1).copysign(x) < 0,
    "straight_through": through,
}

# These keep int32 as it is.
NUMERIC: dict[str, Operation] = {
    "add": lambda a, other, alpha=None: a + (other if alpha is None else other * alpha),
    "sub": lambda a, other, alpha=None: a - (other if alpha is None else other * alpha),
    "rsub": _swapped(_binary("sub")),
    "mul": _binary("mul"),
    "neg": _primitive("neg"),
    "abs": lambda x: x.abs() if x.dtype.is_floating_point else where(x < 0, -x, x),
    "sign": _primitive("sign"),
    "relu": _primitive("relu"),
    "square": lambda x: x * x,
    "positive": lambda x: x,
    "maximum": _binary("maximum"),
    "minimum": _binary("minimum"),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    **{op: _binary(op) for op in ("lt", "le", "eq", "ne")},
    "gt": _swapped(_binary("lt")),
    "ge": _swapped(_binary("le")),
}

# For masks and int32 only.
BITWISE: dict[str, Operation] = {
    **{op: _binary(op) for op in ("and", "or", "xor")},
    "invert": _primitive("not"),
    "logical_not": lambda x: ~x.to(BOOL),
    "logical_and": lambda a, other: a.to(BOOL) & other.to(BOOL),
    "logical_or": lambda a, other: a.to(BOOL) | other.to(BOOL),
    "logical_xor": lambda a, other: a.to(BOOL) ^ other.to(BOOL),
}

LITERAL_POWERS: dict[float, Operation] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: _primitive("sqrt"),
    -0.5: REAL["rsqrt"],
    -1: REAL["reciprocal"],
    -2: lambda x: 1 / (x * x),
}

ALIASES = {
    "radd": "add",
    "rmul": "mul",
    "rand": "and",
    "ror": "or",
    "rxor": "xor",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "truediv": "div",
    "rtruediv": "rdiv",
    "negative": "neg",
    "absolute": "abs",
    "sgn": "sign",
    "fix": "trunc",
    "clip": "clamp",
    "max": "maximum",
    "min": "minimum",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
    "special_expit": "sigmoid",
    "special_erf": "erf",
    "special_exp2": "exp2",
    "special_expm1": "expm1",
    "special_log1p": "log1p",
    "iand": "and_",
    "ior": "or_",
    "ixor": "xor_",
    "ipow": "pow_",
    "idiv": "div_",
    "itruediv": "div_",
}
