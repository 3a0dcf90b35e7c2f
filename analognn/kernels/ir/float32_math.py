"""Elementary functions of float32 as branch-free arithmetic, good to a few units in the last place.

A call into the C library would stop a loop from vectorising.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from analognn.kernels.ir.expr import DOUBLE, FLOAT, INT, Expr, where
from analognn.kernels.ir.random_bits import horner, split_exponent

_LN2 = math.log(2)
_LN2_HEAD = 355 / 512  # few enough bits that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
# Least-squares fits, highest power first: erf(x) / x in x^2 on [0, 1], and log(erfc(x)) in x - 1 on [1, 4].
_ERF = (7.88249712e-05, -0.000801885499, 0.00518931194, -0.0268543288, 0.112835975, -0.376126269, 1.12837917)
_LOG_ERFC = (0.000153278281, -0.00170857261, 0.0097411331, -0.0414192244, -0.84313674, -2.63896543, -1.84960553)


def _limit(x: Expr, low: float, high: float) -> Expr:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _power_of_two(n: Expr) -> Expr:
    return ((n + 127) << 23).view(FLOAT)


def _integer(n: Expr) -> Expr:
    """A small whole float as an int32. A conversion would be undefined for NaN."""
    return (n + _ROUNDER).view(INT) - 0x4B400000


def _scale(x: Expr, n: Expr) -> Expr:
    """x 2^n, in two steps so that it overflows and underflows gradually."""
    whole = _integer(n)
    half = whole >> 1
    return x * _power_of_two(half) * _power_of_two(whole - half)


def _small_expm1(r: Expr) -> Expr:
    terms = 7 if r.dtype == FLOAT else 9
    return r + r * r * horner([1 / math.factorial(k) for k in range(terms, 1, -1)], r)


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """(n, p) with e^x = 2^n (1 + p)."""
    x = _limit(x, -104, 89)
    n = (x * (1 / _LN2)).apply("round")
    return n, _small_expm1(x - n * _LN2_HEAD - n * (_LN2 - _LN2_HEAD))


def _exp(x: Expr) -> Expr:
    n, p = _reduce(x)
    return _scale(1 + p, n)


def _exp2(x: Expr) -> Expr:
    """Also takes float64, for more digits before the result is rounded to float32."""
    x = _limit(x, -151, 129)
    n = x.apply("round")
    return _scale((1 + _small_expm1((x - n) * _LN2)).to(FLOAT), n.to(FLOAT))


def _moderate_expm1(x: Expr) -> Expr:
    n, p = _reduce(x)
    scale = _power_of_two(_integer(n))
    return scale * p + (scale - 1)


def _expm1(x: Expr) -> Expr:
    return where(x.abs() > 20, _exp(x) - 1, _moderate_expm1(x).copysign(x))


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    small = x < 2.0**-126
    exponent, fraction = split_exponent(where(small, x * 2.0**24, x))
    return where(small, exponent - 24, exponent), fraction


def _small_log1p(f: Expr) -> Expr:
    s = f / (2 + f)
    terms = 4 if f.dtype == FLOAT else 6
    return f - s * (f - s * s * horner([2 / (2 * k + 1) for k in range(terms, 0, -1)], s * s))


def _log_limits(x: Expr, y: Expr) -> Expr:
    outside = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), y, outside.to(y.dtype))


def _log(x: Expr) -> Expr:
    exponent, fraction = _split_log(x)
    return _log_limits(x, exponent * _LN2 + _small_log1p(fraction))


def _log2(x: Expr, precise: bool = False) -> Expr:
    exponent, fraction = (part.to(DOUBLE if precise else FLOAT) for part in _split_log(x))
    return _log_limits(x, exponent + _small_log1p(fraction) * (1 / _LN2))


def _log1p(x: Expr) -> Expr:
    u = 1 + x
    return _log(u) + where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)  # what the rounding of u lost


def _pow(a: Expr, b: Expr) -> Expr:
    size = where(b.eq(0) | a.abs().eq(1), 1, _exp2(b.to(DOUBLE) * _log2(a.abs(), precise=True)))
    whole = b.apply("floor").eq(b)
    odd = whole & (b * 0.5).apply("floor").ne(b * 0.5)
    return where((a < 0) & (a > -math.inf) & ~whole, math.nan, where(odd, size.copysign(a), size))


def _tanh(x: Expr) -> Expr:
    size = x.abs()
    e = _moderate_expm1(2 * where(size > 10, 10, size))
    return (e / (e + 2)).copysign(x)


def _erf(x: Expr) -> Expr:
    size = x.abs()
    tail = 1 - _exp(horner(_LOG_ERFC, where(size > 4, 4, size) - 1))
    return where(size < 1, x * horner(_ERF, x * x), tail.copysign(x))


def _sine(x: Expr, shift: float) -> Expr:
    """sin(x + shift pi). Float64 keeps the phase to 1e-7 for arguments up to 1e9."""
    turns = x.to(DOUBLE) * (1 / math.pi)
    turns = turns + shift if shift else turns
    n = turns.apply("round")
    r = (turns - n) * math.pi
    y = r * horner([(-1) ** k / math.factorial(2 * k + 1) for k in range(6, -1, -1)], r * r)
    return where((n * 0.5).apply("floor").ne(n * 0.5), -y, y).to(FLOAT)


APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "pow": _pow,
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
}
