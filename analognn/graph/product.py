"""The protocol between `convert` and a chip: every layer kind reaches the chip as one matrix product."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn.graph.model.weight_swap import real_parameter

Reports = list[tuple["Product", Tensor, Tensor | None]]
_reports: ContextVar[Reports | None] = ContextVar("reports", default=None)


@runtime_checkable
class Hardware(Protocol):
    """A description of a chip, as `convert` takes it."""

    def build(self, product: Product) -> nn.Module:
        """Make the module that computes one layer.

        It is called as `module(x, matrix, bias, product)` and returns what `product(x, matrix, bias)` would on a
        perfect chip. `matrix` is `[outputs, rows]` and has passed its `param` splices; `bias` may be None.
        """
        ...


@dataclass
class Storage:
    """Where a product's weight lives: a parameter and the indexing that leads from it to the operand."""

    owner: nn.Module | None = None
    attribute: str = ""
    views: tuple[tuple[str, tuple[Any, ...], int | None], ...] = ()
    sources: tuple[tuple[nn.Module, str], ...] = ()  # every parameter that the weight depends on
    computed: Tensor | None = None  # the last operand, when it is no mere view of a parameter

    @property
    def parameter(self) -> Tensor | None:
        return None if self.owner is None else real_parameter(self.owner, self.attribute)

    def view(self, tensor: Tensor) -> Tensor:
        for method, args, index in self.views:
            result = getattr(tensor, method)(*args)
            tensor = result if index is None else result[index]
        return tensor


@dataclass
class Product:
    """One layer's multiplication, with its weight seen as a matrix of `outputs` x `rows`.

    A convolution has a row for each input channel of a group and each kernel position, channel by channel.
    """

    name: str
    shape: tuple[int, ...]  # of the weight operand, in torch's layout
    groups: int = 1
    transposed: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # stride, padding and the like
    storage: Storage = field(default_factory=Storage, repr=False, compare=False)

    @property
    def outputs(self) -> int:
        if self.transposed:
            return self.shape[1] * self.groups
        return self.shape[0]

    @property
    def rows(self) -> int:
        return (self.shape[0] // self.groups if self.transposed else self.shape[1]) * self.rows_per_channel

    @property
    def rows_per_channel(self) -> int:
        """Tiles that start and end at multiples of this waste no arithmetic."""
        return math.prod(self.shape[2:])

    @property
    def channel_dim(self) -> int:
        """The negative axis of the input that holds channels, and of the result that holds outputs."""
        return 1 - len(self.shape)

    def __call__(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, *, start: int = 0) -> Tensor:
        """Multiply digitally. A narrower `matrix` is a tile: it takes the rows of `x` from `start` on.

        `matrix` may have any number of outputs that is a multiple of `groups`, ordered group by group.
        """
        width = matrix.shape[1]
        if width != self.rows:
            size = self.rows_per_channel
            first, last = start // size, -(-(start + width) // size)
            x = self._channels(x, first, last)
            if width != (last - first) * size:
                matrix = F.pad(matrix, (start - first * size, last * size - start - width))
        if len(self.shape) == 2:
            return F.linear(x, matrix, bias)
        convolve = getattr(F, f"conv{'_transpose' if self.transposed else ''}{len(self.shape) - 2}d")
        return convolve(x, self.to_weight(matrix), bias, groups=self.groups, **self.options)

    def per_output(self, vector: Tensor) -> Tensor:
        """Shape one value for each output so that it broadcasts against the result."""
        return vector.reshape(-1, *[1] * (len(self.shape) - 2))

    @property
    def parameter(self) -> Tensor | None:
        """The parameter that holds the weight, or None if the model computes the weight (as `parametrize` does)."""
        return self.storage.parameter

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """The parameters that the weight is, or is computed from."""
        return tuple(real_parameter(owner, attribute) for owner, attribute in self.storage.sources)

    def read(self) -> Tensor:
        """The trained matrix, detached and before any splice. For a computed weight, the last one that was used."""
        parameter = self.parameter
        weight = self.storage.computed if parameter is None else self.storage.view(parameter.detach())
        if weight is None:
            raise RuntimeError(f'"{self.name}" has no weight yet. Call the network once.')
        return self.to_matrix(weight)

    def write(self, matrix: Tensor) -> None:
        """Overwrite the trained weight, as clipping does. A computed weight cannot be written."""
        parameter = self.parameter
        if parameter is None:
            raise RuntimeError(f'The weight of "{self.name}" is computed by the model, so it cannot be written.')
        with torch.no_grad():
            self.storage.view(parameter).copy_(self.to_weight(matrix))

    def report(self, matrix: Tensor, bias: Tensor | None = None) -> None:
        """Tell a backward rule on this layer which noisy weights the chip used, in the units of the trained ones."""
        if (reports := _reports.get()) is not None:
            reports.append((self, matrix.detach(), None if bias is None else bias.detach()))

    def to_matrix(self, weight: Tensor) -> Tensor:
        if len(self.shape) == 2:
            return weight.T if self.transposed else weight
        if self.transposed:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2)
        return weight.reshape(self.outputs, self.rows)

    def to_weight(self, matrix: Tensor) -> Tensor:
        if len(self.shape) == 2:
            return matrix.T if self.transposed else matrix
        weight = matrix.reshape(len(matrix), -1, *self.shape[2:])
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1) if self.transposed else weight

    def _channels(self, x: Tensor, first: int, last: int) -> Tensor:
        dim = self.channel_dim
        if self.groups == 1:
            return x.narrow(dim, first, last - first)
        return x.unflatten(dim, (self.groups, -1)).narrow(dim, first, last - first).flatten(dim - 1, dim)


@contextmanager
def collecting_reports() -> Iterator[Reports]:
    reports: Reports = []
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)
