"""What a chip's layer and the network round it tell each other, beside the product itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

if TYPE_CHECKING:
    from analognn.graph.runtime.readings import Verified

T = TypeVar("T")


class ChipPoint(NamedTuple):
    """One point of a layer that `on_chip` can name, as the layer's `chip_points` gives it."""

    before: nn.Module | None = None  # the chip's effects that lead up to it
    after: nn.Module | None = None  # and those that follow it
    tensors: int = 1  # one for each tile that has its own; with 0 it is only drawn
    scaled: bool = True  # whether the layer gives its site a scale
    note: str = ""  # what holds the tensor there, for the drawings
    backward: nn.Module | None = None  # what an analog backward pass does there, in place of `before` and `after`


class LayerFacts(NamedTuple):
    """What `summary` says of a layer on a chip."""

    tiles: str = ""
    range: str = ""
    notes: tuple[str, ...] = ()
    digital_rows: int = 0  # of its matrix, which are multiplied digitally
    extra_work: float = 0.0  # digital multiply-accumulates for each input vector, beside those


class ChipSite:
    """One tensor's way through a point of a chip. This base class serves a point that nothing edits or reads."""

    is_open = False  # whether anything is spliced there, or an analysis reads it
    changes_values = False  # whether anything is spliced into the forward pass
    stops = False  # whether it is detached

    def __call__(
        self, x: Tensor, scale: Tensor | None, before: nn.Module | None, after: nn.Module | None, /, **operands: Any
    ) -> Tensor:
        """Take `x` through the chip's effects `before` the point, or those `after` it, which get the `operands`.

        `x` and the result are in the model's units. A splice sees them divided by `scale`, if that is not None.
        """
        effects = after if before is None else before
        return x if effects is None else effects(x, **operands)

    def once_per_call(self) -> ChipSite:
        """The same site for a tensor that follows from the layer's weight alone, as in `Host.made_once`.

        Forward splices then give every use of the layer one result. Gradient splices and analyses still see each use.
        """
        return self

    def with_gradient_unit(self, unit: Callable[[], Tensor]) -> ChipSite:
        """The same site in an analog backward pass. Splices and analyses see its gradient divided by `unit()`."""
        return self


class Host(Protocol):
    """The call of a network in which a chip's layer is running."""

    parameters: Callable[[], Iterable[Tensor]]  # of the whole network
    wants_gradients: bool  # as the call does. They are off inside the `forward` of a user's `autograd.Function`
    verified: Verified | None  # the weights that need not be checked again, during `generate`. Otherwise None
    said: set[str]  # the warnings that this network gives only once, and has given

    @property
    def layers(self) -> Callable[[], list[tuple[nn.Module, Any]]]:
        """It lists the network's layers on a chip, each with its product, and keeps nothing of this call."""
        ...

    def site(self, point: str, tile: int) -> ChipSite: ...

    def shared_key(self, name: str) -> int:
        """A noise key that all layers get alike in this call."""
        ...

    def read(self, function: Callable[..., Tensor], *tensors: Tensor) -> list[Any]:
        """`function(*tensors).tolist()`, fetched from the device together with what the other layers read."""
        ...

    def drawn_once(self, name: str, make: Callable[[], T]) -> T:
        """`make()`, with the noise that it drew when the layer first asked for `name` in this call."""
        ...

    def made_once(self, name: str, make: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """`drawn_once` for tensors that follow from the layer's weight alone, reused while that is the same."""
        ...


CLOSED = ChipSite()
current_host: ContextVar[Host | None] = ContextVar("host", default=None)


@dataclass
class ChipState:
    """What has been done to all layers of one conversion. A layer that is built later is given the same."""

    settings: dict[tuple[Any, str], Any] = field(default_factory=dict)  # by selection (None for all) and name
    seed: int | None = None
    age: float | None = None  # None for a new chip
    aged_with: dict[tuple[Any, str], Any] | None = None  # the settings when the age was set
    calibrated: bool = False
    calibration: ExitStack[Any] | None = None  # open while `calibrate` runs its batches
    calibrating: Any = None  # what it was asked for
    row: Any = None  # the one that `evaluate_chips` is measuring
    loaded: frozenset[str] = frozenset()  # layers that have yet to run, whose seed and age came from a checkpoint
