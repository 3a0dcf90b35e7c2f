"""Keyed noise as whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import is_plain_eager, is_watched_by_a_mode, outside_compiler
from analognn.kernels.backends.kernel import Kernel, kernel_for
from analognn.kernels.context import backend_for
from analognn.kernels.ir.expr import FLOAT, leaf
from analognn.kernels.ir.loop import MAX_ELEMENTS, Loop
from analognn.kernels.ir.random_bits import DISTRIBUTIONS, GraphKey, halves, random_bits
from analognn.kernels.rng.keys import checked_key, derive, next_key

Device = torch.device | str | None
_LOOPS = {kind: Loop(FLOAT, (), (leaf("noise", FLOAT, (kind, 0)),), frozenset(), 0, 1) for kind in DISTRIBUTIONS}


def normal(shape: Sequence[int], key: int, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    """Draw standard normal noise that depends only on a key and each element's row-major index.

    Args:
        shape: Of the result.
        key: A whole number.
        dtype: A floating-point type. None is torch's default.
        device: Where the result is made. Every device draws the same numbers.

    Returns:
        The noise.

    Raises:
        TypeError: `key` is no whole number, or `dtype` is not floating-point.

    Example:
        >>> torch.equal(ann.kernels.normal((3,), 7), ann.kernels.normal((5,), 7)[:3])
        True
    """
    return _first_draw("normal", shape, key, dtype, device)


def uniform(shape: Sequence[int], key: int, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    """Draw noise in the open interval (0, 1) that depends only on a key and each element's row-major index.

    Args:
        shape: Of the result.
        key: A whole number.
        dtype: A floating-point type. None is torch's default.
        device: Where the result is made. Every device draws the same numbers.

    Returns:
        The noise.

    Raises:
        TypeError: `key` is no whole number, or `dtype` is not floating-point.

    Example:
        >>> torch.equal(ann.kernels.uniform((3,), 7), ann.kernels.uniform((5,), 7)[:3])
        True
    """
    return _first_draw("uniform", shape, key, dtype, device)


def _first_draw(kind: str, shape: Sequence[int], key: int, dtype: torch.dtype | None, device: Device) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _first_draw_uncompiled(kind, shape, key, dtype, device)
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise TypeError(f"Noise cannot have dtype {dtype}. Use a floating-point one, such as torch.float32.")
    return draw(kind, shape, derive(checked_key(key), 0), dtype, device)


_first_draw_uncompiled = outside_compiler(_first_draw)


def draw(kind: str, shape: Sequence[int], key: int, dtype: torch.dtype, device: Device) -> Tensor:
    """The noise that a fused loop draws from `key`."""
    out = torch.empty(shape, dtype=torch.float32, device=device)
    backend = backend_for(out.device)
    fusible = backend != "torch" and is_plain_eager() and not is_watched_by_a_mode()
    if not (fusible and 0 < out.numel() <= MAX_ELEMENTS and _kernel(kind, backend).run([out], (), (key,))):
        out = _with_torch(kind, out, key)
    if kind == "uniform" and dtype.itemsize < 4:
        limits = torch.finfo(dtype)
        out = out.clamp(limits.tiny, 1 - limits.eps / 2)  # or rounding would reach 0 and 1
    return out.to(dtype)


def draw_from(kind: str, shape: Sequence[int], key: int, start: int, dtype: torch.dtype, device: Device) -> Tensor:
    """The elements from `start` on, of what `normal` or `uniform` gives for `key` and a larger shape."""
    key = derive(key, 0)
    low = (key + start) % 2**32  # `random_bits` adds each element's index to the low half of the key
    return draw(kind, shape, key - key % 2**32 + low, dtype, device)


def _kernel(kind: str, backend: str) -> Kernel:
    return kernel_for(_LOOPS[kind], backend)


def _with_torch(kind: str, like: Tensor, key: int) -> Tensor:
    parts = []
    for start in range(0, max(like.numel(), 1), MAX_ELEMENTS):  # each stretch that an int32 can count has its own key
        index = torch.arange(min(like.numel() - start, MAX_ELEMENTS), dtype=torch.int32, device=like.device)
        words: Sequence[Any] = halves(derive(key, start) if start else key)
        if isinstance(key, GraphKey) and key.fresh.device == like.device:
            words = [fresh ^ word for fresh, word in zip(key.fresh, words, strict=True)]
        parts.append(DISTRIBUTIONS[kind](random_bits(index, *words)))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(like.shape)


class Noise:
    """A formula's source of noise. Each call of a method is an independent draw for every element.

    Args:
        like: The tensor whose shape and device the draws have.

    Example:
        >>> ann.kernels.Noise(torch.ones(2, 3)).normal().shape
        torch.Size([2, 3])
    """

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._key: int | None = None
        self._draws = 0

    def normal(self) -> Tensor:
        """Draw from the standard normal distribution."""
        return self._next("normal")

    def uniform(self) -> Tensor:
        """Draw uniformly from the open interval (0, 1)."""
        return self._next("uniform")

    def _next(self, kind: str) -> Tensor:
        if self._key is None:
            self._key = next_key()
        self._draws += 1
        like = self._like
        dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
        return draw(kind, like.shape, derive(self._key, self._draws - 1), dtype, like.device)
