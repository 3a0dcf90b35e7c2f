"""The state of one call of a network, and the key from which all its noise follows."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from analognn._torch_private import in_backward
from analognn.graph.model.pytree import TENSOR, Spec
from analognn.kernels import derive, noise_scope
from analognn.kernels.rng.keys import drawn_key

if TYPE_CHECKING:
    from analognn.graph.edit.sites import Edge
    from analognn.graph.runtime.readings import Verified

Probe = Callable[["Edge", Tensor], Tensor]

_fixed_key: ContextVar[int | None] = ContextVar("noise_key", default=None)
# Which fixed key stood in for which draw. `checkpoint` repeats the draw in the backward pass, by when the
# `noise_key` block may have ended.
_stood_in: dict[int, int] = {}
_REMEMBERED = 1024


@contextmanager
def noise_key(key: int) -> Iterator[None]:
    """Fix the noise: inside this context, every call of a network draws the noise that belongs to one key.

    Args:
        key: Any whole number.

    Raises:
        TypeError: `key` is no whole number.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> with ann.noise_key(7):
        ...     torch.equal(net(x), net(x))
        True
    """
    try:
        key = operator.index(key)
    except TypeError:
        raise TypeError(f"noise_key({key!r}): the key must be an integer, as in noise_key(7).") from None
    with key_in_force(key):
        yield


@contextmanager
def key_in_force(key: int | None) -> Iterator[None]:
    """Like `noise_key`, where None undoes an enclosing one."""
    token = _fixed_key.set(key)
    try:
        yield
    finally:
        _fixed_key.reset(token)


def fixed_key() -> int | None:
    """The key of the enclosing `noise_key`."""
    return _fixed_key.get()


def draw_key(noisy: bool) -> int | None:
    """The key for one call. A network without noise leaves torch's generator alone."""
    fixed = _fixed_key.get()
    if not noisy:
        return fixed
    drawn = drawn_key()
    if in_backward() and drawn in _stood_in:
        return _stood_in[drawn]
    _stood_in.pop(drawn, None)
    if fixed is not None:
        _stood_in[drawn] = fixed
        if len(_stood_in) > _REMEMBERED:
            del _stood_in[next(iter(_stood_in))]
        return fixed
    # Ranks are often seeded alike, yet each stands for a chip of its own.
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else 0
    return derive(drawn, rank) if rank else drawn


class RunState:
    """What belongs to one call of a network: its noise key, how often each layer has run, and who is watching.

    Nothing about a call is kept on modules, so several forward passes may precede a backward pass.
    """

    __slots__ = ("kept", "key", "observer", "probe", "result_spec", "spec", "uses", "verified", "wants_gradients")

    def __init__(self, key: int | None, spec: Spec, probe: Probe | None = None, observer: Any = None) -> None:
        self.key = key
        self.spec = spec
        self.wants_gradients = torch.is_grad_enabled()
        self.probe = probe
        self.observer = observer
        self.result_spec: Spec = TENSOR
        self.uses: dict[object, int] = {}
        self.kept: dict[object, Any] = {}  # what a layer makes once, however often it runs in this call
        self.verified: Verified | None = None  # shared by the calls that one `generate` makes

    def copy(self) -> RunState:
        other = copy.copy(self)
        other.uses, other.kept = dict(self.uses), dict(self.kept)
        return other

    def noise_scope(self, stream: int) -> AbstractContextManager[None]:
        return nullcontext() if self.key is None else noise_scope(derive(self.key, stream))

    def keys(self, streams: Sequence[int | None]) -> list[int | None] | None:
        key = self.key
        return None if key is None else [None if stream is None else derive(key, stream) for stream in streams]
