"""Following one call's tensors from operator to operator, to find its longest path and its digital products.

It watches below torch's Python functions, so it sees the same whether the model is replayed or runs its own code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import WatchingMode, memory, mode_stacks, without_function_modes
from analognn.graph import is_recording
from analognn.graph.introspect import WorkCounter

OTHER_PRODUCTS = "(products of two signals)"
_MASKING = "mul", "mul_", "masked_fill", "masked_fill_", "where"


class Timeline(WatchingMode):
    """Knows when each tensor is ready, by its memory. An operator's result is ready when its last operand is.

    `weights` names the model's parameters. What is computed from them alone is a weight too, and costs nothing.
    One of the `buffers` may hold a signal, so a product with it counts. A weight that it only masks stays a weight.
    """

    def __init__(
        self, weights: Iterable[tuple[str, Tensor]], buffers: Iterable[tuple[str, Tensor]], digital_rate: float | None
    ) -> None:
        super().__init__()
        weights = list(weights)
        self._weights = {memory(weight): name for name, weight in weights if memory(weight)}
        self._buffers = {memory(buffer): name for name, buffer in buffers if memory(buffer)}
        self._matrices = {name for name, weight in weights if weight.ndim > 1}
        self._rate, self._counter = digital_rate, WorkCounter()
        self._trained = {memory(weight) for _, weight in weights if weight.requires_grad}  # and all that follows
        self._ready: dict[int, float] = {}
        self._free: dict[Any, float] = {}  # when each layer has finished its last use
        self._decided = 0.0  # when Python last read a value, on which all that follows may depend
        self._is_paused = False
        self.end = 0.0
        self.digital: Counter[str] = Counter()  # multiply-adds, by the name of the weight
        self.uncounted: dict[str, None] = {}  # the weight matrices that met a signal outside a product

    @contextmanager
    def watching(self) -> Iterator[None]:
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # its one operator would hide a whole layer's products
        try:
            with self._counter, self:
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a chip's simulation. Off torch's stack of modes, the chip can use its fused kernels."""
        with ExitStack() as stack:
            for mode in (self, self._counter):
                if mode_stacks()[1][-1:] == [mode]:
                    mode.__exit__(None, None, None)
                    stack.callback(mode.__enter__)
            self._is_paused = True
            stack.callback(setattr, self, "_is_paused", False)
            yield

    def occupy(self, layer: Any, operands: Sequence[Tensor], seconds: float, results: Iterable[Tensor]) -> None:
        """One use of a layer, which begins when its operands are ready and its last use is over."""
        start = max(self._start(operands), self._free.get(layer, 0.0))
        self._free[layer] = start + seconds
        self._finish(results, start + seconds, self.needs_gradient(operands))

    def needs_gradient(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one of them depends on a trainable parameter."""
        return not self._trained.isdisjoint(map(memory, tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            result = func(*args, **(kwargs or {}))
            work = sum(count for count, _ in self._counter.take())
            if not (self._is_paused or is_recording()):
                operands = _tensors([*args, *(kwargs or {}).values()])
                self._note(func.__name__.partition(".")[0], operands, _tensors([result]), work)
        return result

    def _note(self, operator: str, operands: list[Tensor], results: list[Tensor], work: int) -> None:
        if operator == "lift_fresh":  # it was made outside torch, and an array may have come from any earlier result
            is_data = bool(results and results[0].ndim and results[0].is_floating_point())
            self._finish(results, self.end if is_data else 0.0, False)
            return
        if operator == "_local_scalar_dense":
            self._decided = self._start(operands)
        weights = [(self._weights[memory(one)], one) for one in operands if memory(one) in self._weights]
        others = [one for one in operands if memory(one) not in self._weights]
        buffers = [(self._buffers[memory(one)], one) for one in others if memory(one) in self._buffers]
        is_masking = operator in _MASKING and len(buffers) == len(others)
        if weights and (not others or is_masking):
            self._finish(results, 0.0, self.needs_gradient(operands))
            self._weights.update({memory(one): weights[0][0] for one in results if memory(one)})
            return
        matrices = [(name, one) for name, one in weights if name in self._matrices]
        if "rnn" in operator:  # a fused recurrent layer
            counts = [(name, operands[0].numel() // operands[0].shape[-1] * one.numel()) for name, one in matrices]
        else:
            factors = matrices or [one for one in buffers if one[1].ndim > 1] or weights
            counts = [(next((name for name, _ in factors), OTHER_PRODUCTS), work)] if work else []
        for name, count in counts:
            self.digital[name] += count
        if counts:
            self.occupy(counts[0][0], operands, sum(count for _, count in counts) / (self._rate or torch.inf), results)
        else:
            self.uncounted.update(dict.fromkeys(name for name, _ in matrices if "embedding" not in operator))
            self._finish(results, self._start(operands), self.needs_gradient(operands))
            if buffers and len(buffers) == len(operands):
                self._buffers.update({memory(one): buffers[0][0] for one in results if memory(one)})

    def _start(self, operands: Iterable[Tensor]) -> float:
        return max([self._decided, *(self._ready.get(memory(one), 0.0) for one in operands)])

    def _finish(self, results: Iterable[Tensor], time: float, needs_gradient: bool) -> None:
        self.end = max(self.end, time)
        for place in map(memory, results):
            self._ready[place] = time if place else max(time, self._ready.get(0, 0.0))  # all sparse ones share 0
            self._weights.pop(place, None)
            self._buffers.pop(place, None)
            (self._trained.add if needs_gradient else self._trained.discard)(place)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    flat = (one for value in values for one in (value if isinstance(value, list | tuple) else [value]))
    return [one for one in flat if isinstance(one, Tensor) and one.numel()]
