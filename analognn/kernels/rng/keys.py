"""64-bit keys. Noise is a function of a key and an element's index, so equal keys give equal noise anywhere."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from analognn._torch_private import in_backward, outside_compiler
from analognn.kernels import context
from analognn.kernels.context import local
from analognn.kernels.ir.random_bits import GraphKey

_MASK = 2**64 - 1


def derive(key: int, stream: int) -> int:
    """Derive an independent noise key from another.

    Args:
        key: A whole number.
        stream: A whole number that tells this use of the key from the others.

    Returns:
        A key in [0, 2**63), so that it fits an int64 tensor.

    Example:
        >>> ann.kernels.derive(7, 0) != ann.kernels.derive(7, 1)
        True
    """
    # The output function of SplitMix64. The key is scrambled before the stream joins it, so that neither small
    # keys nor nested derivations can trade one for the other.
    z = (key + 0x9E3779B97F4A7C15) * 0xD1342543DE82EF95 & _MASK
    z = (z ^ z >> 32) + stream * 0x9E3779B97F4A7C15 & _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    z = (z ^ z >> 31) >> 1
    return GraphKey(z, key.fresh) if type(key) is GraphKey else z


def stream_id(name: str) -> int:
    """Turn a name into a stream for `derive`.

    Args:
        name: Any text.

    Returns:
        A hash that is the same in every process.

    Example:
        >>> key = ann.kernels.derive(7, ann.kernels.stream_id("drift"))
    """
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 1


def checked_key(key: int) -> int:
    try:
        return key if type(key) is GraphKey else operator.index(key)
    except TypeError:
        raise TypeError(f"A noise key must be an integer, not {key!r}. Pass one such as 7, or next_key().") from None


class noise_scope:
    """Make the noise of effects repeatable inside this context, on this thread.

    Each effect that draws noise, and each `next_key()`, takes the next of the keys `derive(key, 0)`, `derive(key, 1)`
    and so on. For a whole network, use `ann.noise_key`.

    Args:
        key: A whole number.

    Raises:
        TypeError: `key` is no whole number.

    Example:
        >>> with ann.kernels.noise_scope(7):
        ...     ann.kernels.next_key() == ann.kernels.derive(7, 0)
        True
    """

    __slots__ = ("_key", "_outer")

    def __init__(self, key: int) -> None:
        self._key = key if type(key) is int else checked_key(key)
        self._outer: list[list[int] | None] = []

    def __enter__(self) -> None:
        self._outer.append(local.scope)
        local.scope = [self._key, 0]

    def __exit__(self, *exception: object) -> None:
        local.scope = self._outer.pop()


ScopePosition = tuple[int, ...] | None


def scope_position() -> ScopePosition:
    """How far the enclosing scope has counted."""
    return None if local.scope is None else tuple(local.scope)


@contextmanager
def scope_from(position: ScopePosition) -> Iterator[None]:
    """Hand out again the keys that followed `position`. The enclosing scope does not move."""
    outer, local.scope = local.scope, None if position is None else list(position)
    try:
        yield
    finally:
        local.scope = outer


def drawn_key() -> int:
    """From torch's CPU generator. In a CUDA graph, the GPU's adds a part that each replay draws again."""
    key = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    if not context.is_capturing():
        return key
    if in_backward():
        raise RuntimeError(
            "Noise that is drawn in a backward pass, as under activation checkpointing, cannot be captured in a CUDA "
            "graph: a replay would not repeat the forward pass's. Turn checkpointing off, or do not capture."
        )
    return GraphKey(key, _fresh_words())


def _fresh_words() -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device="cuda")


def take_key(scope: list[int] | None) -> int:
    if scope is None:
        return drawn_key()
    scope[1] += 1
    return derive(scope[0], scope[1] - 1)


def next_key() -> int:
    """Take a key for noise that should be fresh at each call, and yet follow `noise_key`.

    Returns:
        The enclosing scope's next sub-key or, outside any scope, a draw from torch's CPU generator.

    Example:
        >>> noise = ann.kernels.normal((3,), ann.kernels.next_key())
    """
    if torch.compiler.is_dynamo_compiling():
        return _next_key_uncompiled()
    if local.tracing:
        raise NotImplementedError("next_key()")
    return take_key(local.scope)


_next_key_uncompiled = outside_compiler(next_key)
