"""The tensors that stand in for parameters while a module's own code runs, and how writes get past them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from analognn._torch_private import memory, version
from analognn.graph.model.overlay import overlaid, reader_of
from analognn.graph.model.pytree import Spec, flatten, unflatten
from analognn.graph.model.sharding import is_sharded
from analognn.graph.model.torch_modes import TorchModes, outside_checkpoint
from analognn.graph.model.weight_swap import HeldTensor, keeps_weights, substituted
from analognn.graph.recording.op_mode import ProductFinder
from analognn.graph.recording.op_tables import writes_first
from analognn.graph.recording.provenance import TensorMap, origin_of

Compute = Callable[[Any, Any, Any, list[Tensor]], Any]  # from an operation, its args, its kwargs and their tensors
_COPIES = ("detach", "data", "deepcopy", "reduce_ex")  # with which `state_dict` and pickling read a parameter


@dataclass(frozen=True, eq=False)
class _Fixed:
    value: Tensor

    def __call__(self) -> Tensor:
        return self.value


class StandIns:
    """A model reads a stand-in, such as a noisy weight, wherever it would read its parameter.

    What it *writes* to a parameter, as a max-norm constraint or a momentum encoder does, must reach the parameter
    itself and be free of noise. So each tensor that is computed from a stand-in keeps the way to compute it from the
    real parameters, and a write uses that.
    """

    def __init__(self, finder: ProductFinder) -> None:
        self._finder, self._modes = weakref.proxy(finder), TorchModes.now()  # a cycle would keep them all alive
        self._held: TensorMap[HeldTensor] = TensorMap()  # of each stand-in, and of each parameter that has one
        self._clean: TensorMap[Callable[[], Tensor]] = TensorMap()
        self._given: dict[HeldTensor, list[Tensor]] = {}  # stand-ins that cannot be made again
        self._made: dict[HeldTensor, dict[str, Any]] = {}  # those that can
        self._earlier: dict[HeldTensor, list[Tensor]] = {}  # and those that a write has outdated
        self.any = False

    @contextmanager
    def serving(self, finder: ProductFinder) -> Iterator[None]:
        """For the editor that repeats a checkpointed region."""
        first, self._finder = self._finder, finder
        try:
            yield
        finally:
            self._finder = first

    def note(self, held: Iterable[HeldTensor]) -> None:
        """Take what is in the parameters' places now for those parameters."""
        for one in held:
            self._finder.origins[real := one.real()] = origin_of(one)
            if (value := one.get()) is not real:
                self._adopt(one, value)
                self._given.setdefault(one, []).append(value)

    def _adopt(self, held: HeldTensor, stand_in: Tensor) -> None:
        real, self.any = held.real(), True
        if held.kind == "parameter":
            self._held[real] = self._held[stand_in] = held
            self._clean[stand_in] = held.real
        self._finder.origins[stand_in] = origin_of(held) if held.kind == "parameter" else self._finder.origin(real)
        if type(stand_in) is Tensor:
            stand_in.__dict__ = real.__dict__

    @contextmanager
    def given(self, held: Sequence[HeldTensor], values: Sequence[Tensor]) -> Iterator[None]:
        earlier = {one: self._given.get(one, []) for one in held}
        try:
            with substituted(held, values):
                with self._finder.pause():
                    for one, value in zip(held, values, strict=True):
                        if value is not one.real():
                            self._adopt(one, value)
                            self._given[one] = [*earlier[one], value]
                yield
        finally:
            self._given.update(earlier)

    def made_by(
        self, held: Sequence[HeldTensor], make: Callable[[HeldTensor, Tensor], Tensor]
    ) -> AbstractContextManager[None]:
        """Within it, `make` gives each stand-in when it is first read, and again after its parameter has changed."""
        readers = []
        for one in held:
            read = partial(self._read, one, reader_of(*one.owners[0]), make, made := {})  # type: ignore[var-annotated]
            readers += [(*owner, read) for owner in one.owners]
            self._made[one] = made
            if one.kind == "parameter":
                self._held[one.real()], self.any = one, True
        computed = {type(one.owners[0][0]) for one in held if one.kind == "computed"}
        return overlaid(readers, lambda cls: keeps_weights(cls) and cls not in computed)

    def _read(self, held: HeldTensor, outer: Any, make: Any, made: dict[str, Any], real: Tensor) -> Any:
        if not isinstance(real, Tensor) or real is made.get("stand_in") or is_sharded(real):  # FSDP is looking
            return real
        with self._finder.pause():
            if made.get("version") != version(real) or made["real"] is not real:
                # It serves the whole call, so it must not take the modes of the place where it is first read.
                with self._modes.entered(), outside_checkpoint():
                    made.update(stand_in=make(held, outer(real)), real=real, version=version(real))
                if made["stand_in"] is not real:
                    self._adopt(held, made["stand_in"])
        return made["stand_in"]

    def operation(self, func: Any, name: str, tensors: list[Tensor], spec: Spec, compute: Compute) -> Any:
        """Run one operation of the model with the stand-ins that are in force."""
        args, kwargs = unflatten(spec, tensors)
        if name.startswith("embedding") and kwargs.get("max_norm") is not None:  # it rescales the rows that it reads
            self._write([tensors[1]], func, tensors, spec)
        elif tensors and (name == "grad" or writes_first(func, kwargs) or kwargs.get("out") is not None):
            targets = flatten(kwargs.get("out"))[0] or (list(args[0]) if name.startswith("_foreach") else tensors[:1])
            if targets := list(filter(self._is_parameter, targets)):
                return self._write(targets, func, tensors, spec)
        if name not in _COPIES:
            tensors = [x if (held := self._held.get(x)) is None else held.get() for x in tensors]
            args, kwargs = unflatten(spec, tensors)
        ways = [self._clean.get(x) for x in tensors]
        result = compute(func, args, kwargs, tensors)
        if any(ways):
            self._note_way(func, tensors, ways, spec, result)
        return result

    def _is_parameter(self, tensor: Tensor) -> bool:
        """Whether writing to it would write to a parameter, or to its stand-in."""
        if self._held.get(tensor) is not None:
            return True
        origin = self._finder.origin(tensor)
        if origin.kind != "weight" or origin.views is None:
            return False
        held = origin.parameters[0]
        return memory(tensor) in set(map(memory, (held.real(), held.get(), *self._earlier.get(held, ())))) - {0}

    def _write(self, targets: list[Tensor], func: Any, tensors: list[Tensor], spec: Spec) -> Any:
        written = {self._held.get(x) or self._finder.origin(x).parameters[0]: x for x in targets}
        for x, clean in self._clean.items():  # a saved copy must keep the values that the parameter has now
            if self._held.get(x) is None and not isinstance(clean, _Fixed):
                self._clean[x] = _Fixed(clean())
        given = [(held, stand_in) for held in written for stand_in in self._given.get(held, ())]
        offsets = [None if memory(x) == memory(held.real()) else x.data - held.real().data for held, x in given]
        args, kwargs = unflatten(spec, [way() if (way := self._clean.get(x)) else x for x in tensors])
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            return result
        for (held, stand_in), offset in zip(given, offsets, strict=True):
            stand_in.data = held.real().data if offset is None else held.real().data + offset
        for held, target in written.items():
            made = self._made.get(held, {})
            self._earlier.setdefault(held, []).append(made.get("stand_in", target))
            made.clear()
            if isinstance(result, Tensor) and memory(result) == memory(held.real()):
                self._finder.origins[result] = self._finder.origin(target)
        return result

    def _note_way(self, func: Any, tensors: list[Tensor], ways: list[Any], spec: Spec, result: Any) -> None:
        shapes = {x.shape for x, way in zip(tensors, ways, strict=True) if way}
        sources = [way or _Fixed(x) for x, way in zip(tensors, ways, strict=True)]
        in_place = writes_first(func, unflatten(spec, tensors)[1])

        def clean(position: int) -> Tensor:
            operands = [source() for source in sources]
            args, kwargs = unflatten(spec, [operands[0].clone(), *operands[1:]] if in_place else operands)
            return flatten((func(*args, **kwargs), args[:1]))[0][position]

        for position, y in enumerate(flatten(result)[0] or tensors[: int(in_place)]):
            kind = self._finder.origin(y).kind
            # An update that mixes in the data has the weight's shape. An activation must not be kept alive.
            if self._held.get(y) is None and (kind == "weight" or (kind == "data" and y.shape in shapes)):
                self._clean[y] = partial(clean, position)
