"""The protocol between `convert` and a chip: every layer kind reaches the chip as one matrix product."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analognn._torch_private import parameter_store
from analognn.graph.chip import CLOSED, ChipSite, current_host
from analognn.graph.model.sharding import change_whole, gathered, is_sharded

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
        return None if self.owner is None else parameter_store(self.owner)[self.attribute]

    def view(self, tensor: Tensor) -> Tensor:
        for method, args, index in self.views:
            result = getattr(tensor, method)(*args)
            tensor = result if index is None else result[index]
        return tensor


@dataclass
class Product:
    """One layer's multiplication, with its weight seen as a matrix of `outputs` x `rows`.

    Linear, convolution, attention and recurrent layers all reach a chip as one of these, so a chip is written once for
    all of them. `product(x, matrix, bias)` is the digital operation. A convolution has a row for each input channel of
    a group and each kernel position, channel by channel.

    Example:
        >>> product = ann.hardware.Product("conv", shape=(8, 3, 5, 5))
        >>> product.outputs, product.rows
        (8, 75)
        >>> product(torch.ones(1, 3, 5, 5), torch.ones(8, 75)).shape
        torch.Size([1, 8, 1, 1])
    """

    name: str
    shape: tuple[int, ...]  # of the weight operand, in torch's layout
    groups: int = 1
    transposed: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # stride, padding and the like
    storage: Storage = field(default_factory=Storage, repr=False, compare=False)

    @cached_property
    def outputs(self) -> int:
        """The number of outputs, which for a convolution is that of its output channels."""
        if self.transposed:
            return self.shape[1] * self.groups
        return self.shape[0]

    @cached_property
    def rows(self) -> int:
        """The number of inputs that each output adds up."""
        return (self.shape[0] // self.groups if self.transposed else self.shape[1]) * self.rows_per_channel

    @cached_property
    def channels(self) -> int:
        """The number of input channels, in all groups together."""
        return self.shape[0] if self.transposed else self.shape[1] * self.groups

    @cached_property
    def rows_per_channel(self) -> int:
        """Tiles that start and end at multiples of this waste no arithmetic."""
        return math.prod(self.shape[2:])

    @cached_property
    def channel_dim(self) -> int:
        """The negative axis of the input that holds channels, and of the result that holds outputs."""
        return 1 - len(self.shape)

    def __call__(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, *, start: int = 0) -> Tensor:
        """Multiply digitally. A narrower `matrix` is a tile: it takes the rows of `x` from `start` on.

        `matrix` may have any number of outputs that is a multiple of `groups`, ordered group by group.
        """
        if matrix.shape[1] != self.rows:
            x, matrix = self.tile_operands(x, matrix, start)
        if len(self.shape) == 2:
            return F.linear(x, matrix, bias)
        convolve = getattr(F, f"conv{'_transpose' if self.transposed else ''}{len(self.shape) - 2}d")
        return convolve(x, self.to_weight(matrix), bias, groups=self.groups, **self.options)

    def tile_operands(self, x: Tensor, tile: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """The channels of `x` that the tile from row `start` on reads, and the tile padded to whole channels."""
        size, dim, stop = self.rows_per_channel, self.channel_dim, start + tile.shape[1]
        first, count = start // size, -(-stop // size) - start // size
        if self.groups == 1:
            x = x.narrow(dim, first, count)
        else:
            x = x.unflatten(dim, (self.groups, -1)).narrow(dim, first, count).flatten(dim - 1, dim)
        return x, tile if tile.shape[1] == count * size else F.pad(tile, (start % size, -stop % size))

    def site(self, point: str, tile: int = 0) -> ChipSite:
        """The way through one of the layer's `chip_points`, with whatever `on_chip` has put there."""
        host = current_host.get()
        return CLOSED if host is None else host.site(point, tile)

    def per_output(self, vector: Tensor) -> Tensor:
        """Shape one value for each output so that it broadcasts against the result."""
        return vector if len(self.shape) == 2 and vector.ndim == 1 else vector.reshape(-1, *[1] * (len(self.shape) - 2))

    @property
    def parameter(self) -> Tensor | None:
        """The parameter that holds the weight, or None if the model computes the weight (as `parametrize` does)."""
        return self.storage.parameter

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """The parameters that the weight is, or is computed from."""
        return tuple(parameter_store(owner)[attribute] for owner, attribute in self.storage.sources)

    def read(self) -> Tensor:
        """The trained matrix, detached and before any splice. For a computed weight, the last one that was used."""
        parameter = self.parameter
        weight = (
            self.storage.computed if parameter is None else self.storage.view(gathered(parameter, self.storage.owner))
        )
        if weight is None:
            raise RuntimeError(f'"{self.name}" has no weight yet. Call the network once.')
        return self.to_matrix(weight)

    def write(self, matrix: Tensor) -> None:
        """Overwrite the trained weight, as clipping does. A computed weight cannot be written."""
        parameter = self.parameter
        if parameter is None:
            raise RuntimeError(f'The weight of "{self.name}" is computed by the model, so it cannot be written.')
        with torch.no_grad():
            if is_sharded(parameter):
                change_whole(parameter, [partial(self._write_to, matrix)])
            else:
                self._write_to(matrix, parameter)

    def _write_to(self, matrix: Tensor, parameter: Tensor) -> None:
        self.storage.view(parameter).copy_(self.to_weight(matrix))

    def report(self, matrix: Tensor, bias: Tensor | None = None) -> None:
        """Tell a backward rule on this layer which noisy weights the chip used, in the units of the trained ones."""
        if (reports := _reports.get()) is not None:
            reports.append((self, matrix.detach(), None if bias is None else bias.detach()))

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Rearrange a tensor that is shaped like the layer's weight into a matrix of `outputs` x `rows`."""
        if len(self.shape) == 2:
            return weight.T if self.transposed else weight
        if self.transposed:
            weight = weight.reshape(self.groups, -1, *weight.shape[1:]).transpose(1, 2)
        return weight.reshape(self.outputs, -1 if weight.numel() else self.rows)

    def to_weight(self, matrix: Tensor) -> Tensor:
        """Rearrange such a matrix into the shape of the layer's weight. This is the inverse of `to_matrix`."""
        if len(self.shape) == 2:
            return matrix.T if self.transposed else matrix
        weight = matrix.reshape(len(matrix), -1, *self.shape[2:])
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1) if self.transposed else weight


@contextmanager
def collecting_reports() -> Iterator[Reports]:
    reports: Reports = []
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)


@contextmanager
def reports_changed_by(change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """For a chip that is given other weights than the trained ones. `change` leads back from what it reports."""
    start = len(_reports.get() or [])
    yield
    reports = _reports.get() or []
    reports[start:] = [(product, change(matrix), bias) for product, matrix, bias in reports[start:]]
