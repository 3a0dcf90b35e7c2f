"""Values that the layers of a network need on the host, fetched from a GPU together.

In evaluation, each layer on a programmed chip asks whether its weights are still those that it holds. Each answer
would make the host wait for all the work that it has sent. So at a call's first question, all the questions of the
last call are put again at once. Such an answer is used if nothing has written to its tensors since they were last
asked about. Any other question is put when it arises.

`Imprint` is how a layer asks about its weights, on any device. `Verified` spares it most of that during `generate`.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from analognn._torch_private import is_plain_eager, memory, version
from analognn.graph.chip import current_host
from analognn.kernels.backends.kernel import is_plain
from analognn.kernels.reductions import bits_of, digest_of, same_bits


class _Place(NamedTuple):
    """A tensor that is not kept alive."""

    memory: weakref.ref[UntypedStorage]
    size: int  # in bytes, which sharding changes
    dtype: torch.dtype
    layout: tuple[Any, ...]
    version: int

    @classmethod
    def of(cls, x: Tensor) -> _Place:
        storage, layout = x.untyped_storage(), (x.storage_offset(), x.shape, x.stride())
        return cls(weakref.ref(storage), storage.nbytes(), x.dtype, layout, version(x))

    def tensor(self) -> Tensor | None:
        if (storage := self.memory()) is None or storage.nbytes() != self.size:
            return None
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


Question = tuple[Callable[..., Tensor], tuple[_Place, ...]]


class HostReads:
    """The questions of one network."""

    def __init__(self) -> None:
        self._asked: dict[Question, None] = {}

    def ask(self, kept: dict[object, Any], function: Callable[..., Tensor], *tensors: Tensor) -> list[Any]:
        """`function(*tensors)`, which is one-dimensional, as a list. `kept` belongs to the call."""
        if (answers := kept.get(self)) is None:
            answers = kept[self] = self._answer_all()
        question = function, tuple(map(_Place.of, tensors))
        self._asked[question] = None
        return answers[question] if question in answers else function(*tensors).tolist()

    def note_write(self, kept: dict[object, Any], tensor: Tensor) -> None:
        """The model's own code writes to `tensor`. If that came from `.data`, no version has counted it."""
        written = memory(tensor)
        places = (place for _, places in kept.get(self, ()) for place in places)
        if any((storage := place.memory()) is not None and storage.data_ptr() == written for place in places):
            kept[self] = {}

    def _answer_all(self) -> dict[Question, list[Any]]:
        asked, self._asked = self._asked, {}
        groups: dict[object, dict[Question, Tensor]] = defaultdict(dict)
        for function, places in asked:
            tensors = [place.tensor() for place in places]
            if not any(tensor is None for tensor in tensors):
                result = function(*tensors)
                groups[result.device, result.dtype][function, places] = result
        answers: dict[Question, list[Any]] = {}
        for results in groups.values():
            values = iter(torch.cat(list(results.values())).tolist())
            answers |= {question: [next(values) for _ in range(len(one))] for question, one in results.items()}
        return answers


def makes_the_host_wait(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _can_ask(*tensors: Tensor) -> bool:
    if not makes_the_host_wait(tensors[0]) or current_host.get() is None:
        return False
    return is_plain_eager() and all(is_plain(tensor) and not tensor.is_conj() for tensor in tensors)


def values_of(tensor: Tensor) -> list[Any]:
    """The elements of a small tensor."""
    host = current_host.get()
    if host and _can_ask(tensor):
        return host.read(Tensor.flatten, tensor.detach())
    return [one.item() for one in tensor.flatten()] if tensor.ndim else [tensor.item()]  # `tolist` fails in torch.func


class Imprint:
    """Tells whether a tensor still holds what it did. Version counters miss fused optimisers and writes to `.data`.

    Of a large tensor on the CPU it keeps a hash, which takes almost no memory, and a check then reads one tensor and
    not two. Of any other it keeps a copy, which `copy` makes.
    """

    def __init__(self, tensor: Tensor, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> None:
        self.digest = digest_of(tensor)
        self.copy = copy(tensor.detach()) if self.digest is None else None

    def matches(self, tensor: Tensor) -> bool:
        """After a no, the caller must drop this imprint and take a new one."""
        host = current_host.get()
        verified = host.verified if host is not None and is_plain_eager() and is_plain(tensor) else None
        if verified is not None and verified.vouches_for(self, tensor):
            return True
        if self.copy is None:
            same = digest_of(tensor) == self.digest
        elif (
            host and (self.copy.shape, self.copy.dtype) == (tensor.shape, tensor.dtype) and _can_ask(self.copy, tensor)
        ):
            same = self.copy.device == tensor.device and host.read(_same, self.copy, tensor)[0]
        else:
            same = same_bits(self.copy, tensor)
        if same and verified is not None:
            verified.add(self, tensor)
        return same


class Verified:
    """The imprints that have matched during one `generate`.

    They are not checked again for each token, unless their tensor's version has moved or the network has seen an
    operation write to it. A write can escape both, as one from another thread through `.data` does. So
    `missed_a_write` checks them once more at the end.
    """

    def __init__(self) -> None:
        self._places: dict[int, weakref.WeakKeyDictionary[Imprint, _Place]] = {}  # by their memory
        self._exported: set[int] = set()
        self._unchecked: weakref.WeakKeyDictionary[Imprint, Tensor] = weakref.WeakKeyDictionary()

    def vouches_for(self, imprint: Imprint, tensor: Tensor) -> bool:
        """Whether the check may be left out this time."""
        if is_known := self._has(imprint, tensor):
            self._unchecked[imprint] = tensor
        return is_known

    def missed_a_write(self) -> bool:
        """Whether a tensor that was vouched for has changed unseen."""
        unchecked = list(self._unchecked.items())
        return any(self._has(imprint, tensor) and not imprint.matches(tensor) for imprint, tensor in unchecked)

    def _has(self, imprint: Imprint, tensor: Tensor) -> bool:
        return (known := self._places.get(memory(tensor))) is not None and known.get(imprint) == _Place.of(tensor)

    def add(self, imprint: Imprint, tensor: Tensor) -> None:
        if memory(tensor) in self._exported:
            return
        if memory(tensor) not in self._places:
            self._places[memory(tensor)] = weakref.WeakKeyDictionary()
        self._places[memory(tensor)][imprint] = _Place.of(tensor)

    def note_write(self, tensor: Tensor) -> None:
        self._places.pop(memory(tensor), None)

    def note_export(self, tensor: Tensor) -> None:
        """NumPy now has its memory, and may write to it at any time."""
        self.note_write(tensor)
        self._exported.add(memory(tensor))


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (bits_of(a) == bits_of(b)).all().view(1)
