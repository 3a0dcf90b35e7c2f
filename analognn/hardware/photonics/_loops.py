"""The sequential loops behind `clements`, compiled by Numba on first use."""

from __future__ import annotations

import cmath
import math

import numpy as np
from numba import njit

_compile = njit(nogil=True, error_model="numpy")


@_compile
def _polar(z: complex) -> tuple[float, complex]:
    """The modulus and the unit phasor. What is zero but for rounding has phase 0, so that rounding picks no phases."""
    size = math.sqrt(z.real * z.real + z.imag * z.imag)
    if size < 1e-14:
        return 0.0, 1 + 0j
    return size, z * (1 / size)


@_compile
def null(unitaries: np.ndarray, steps: np.ndarray, theta: np.ndarray, phi: np.ndarray) -> None:
    """Turn each unitary into a diagonal, in place, and note the MZI that does each of `clements._sweep`'s steps."""
    for index in range(len(unitaries)):
        v = unitaries[index]
        for k in range(len(steps)):
            from_left, mode, line = steps[k, 0], steps[k, 1], steps[k, 2]
            if from_left:
                sin, p = _polar(v[mode, line])
                cos, q = _polar(v[mode + 1, line])
                shift = q * p.conjugate()
            else:
                cos, p = _polar(v[line, mode])
                sin, q = _polar(v[line, mode + 1])
                shift = -p * q.conjugate()
            norm = math.sqrt(sin * sin + cos * cos)
            sin, cos = (sin / norm, cos / norm) if norm else (0.0, 1.0)
            theta[index, k], phi[index, k] = 2 * math.atan2(sin, cos), math.atan2(shift.imag, shift.real)
            common = complex(-sin, cos)
            a, b, c, d = common * shift * sin, common * cos, common * shift * cos, -common * sin
            if from_left:
                for j in range(line, len(v)):  # the rest of these rows is zero already
                    p, q = v[mode, j], v[mode + 1, j]
                    v[mode, j], v[mode + 1, j] = a * p + b * q, c * p + d * q
            else:
                a, b, c, d = a.conjugate(), b.conjugate(), c.conjugate(), d.conjugate()
                for j in range(line + 1):
                    p, q = v[j, mode], v[j, mode + 1]
                    v[j, mode], v[j, mode + 1] = a * p + b * q, c * p + d * q


@_compile
def _mzi(inner: complex, outer: complex, c1: float, s1: float, c2: float, s2: float) -> tuple[complex, ...]:
    """Its matrix row by row, from the phasors of θ and φ, and the cosine and sine of each splitter's angle."""
    a, b = (c1 * c2 * inner - s1 * s2) * outer, 1j * (s1 * c2 * inner + c1 * s2)
    return a, b, 1j * (c1 * s2 * inner + s1 * c2) * outer, c1 * c2 - s1 * s2 * inner


@_compile
def propagate(fields: np.ndarray, modes: np.ndarray, cos: np.ndarray, sin: np.ndarray, kept: float) -> None:
    """Send the columns of `fields` through each mesh, in place.

    The angles are θ, φ and those of the two splitters. Each MZI passes the share `kept` of the field.
    """
    for index in range(len(fields)):
        u = fields[index]
        for k in range(len(modes)):
            inner, outer = complex(cos[0, index, k], sin[0, index, k]), complex(cos[1, index, k], sin[1, index, k])
            first = kept * cos[2, index, k], kept * sin[2, index, k]
            a, b, c, d = _mzi(inner, outer, first[0], first[1], cos[3, index, k], sin[3, index, k])
            upper, lower = u[modes[k]], u[modes[k] + 1]
            for j in range(len(upper)):
                p, q = upper[j], lower[j]
                upper[j], lower[j] = a * p + b * q, c * p + d * q


@_compile
def correct(theta: np.ndarray, phi: np.ndarray, lags: np.ndarray, modes: np.ndarray, errors: np.ndarray) -> None:
    """Change each MZI's phases in place to make up for its splitters. `lags` gains the phase that each output lacks."""
    half = math.sqrt(0.5)
    for index in range(len(theta)):
        lag = lags[index]
        for k in range(len(modes)):
            first, second, mode = errors[0, index, k], errors[1, index, k], modes[k]
            c1, s1 = math.cos(math.pi / 4 + first), math.sin(math.pi / 4 + first)
            c2, s2 = math.cos(math.pi / 4 + second), math.sin(math.pi / 4 + second)
            least, most = math.sin(first + second) ** 2, math.cos(first - second) ** 2  # of the power that stays
            share = (math.sin(theta[index, k] / 2) ** 2 - least) / (most - least)
            inner = 2 * math.asin(math.sqrt(min(max(share, 0.0), 1.0)))
            a, b, _, _ = _mzi(cmath.exp(1j * inner), 1 + 0j, c1, s1, c2, s2)
            outer = phi[index, k] + lag[mode] - lag[mode + 1] - cmath.phase(a * b.conjugate())
            wanted = _mzi(cmath.exp(1j * theta[index, k]), cmath.exp(1j * phi[index, k]), half, half, half, half)
            a, b, c, d = _mzi(cmath.exp(1j * inner), cmath.exp(1j * outer), c1, s1, c2, s2)
            upper, lower = cmath.exp(1j * lag[mode]), cmath.exp(1j * lag[mode + 1])
            lag[mode] = cmath.phase(wanted[0] * upper * a.conjugate() + wanted[1] * lower * b.conjugate())
            lag[mode + 1] = cmath.phase(wanted[2] * upper * c.conjugate() + wanted[3] * lower * d.conjugate())
            theta[index, k], phi[index, k] = inner, outer
