"""What one run of a model did: a tree of module calls and operations, and the values between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from analognn._torch_private import children_by_name
from analognn.graph.errors import display
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import TENSOR, Spec
from analognn.graph.model.torch_modes import TorchModes
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.product import Product
from analognn.graph.recording.provenance import DATA, Origin
from analognn.kernels import Chain, Elementwise


@dataclass(eq=False)
class Frame:
    """One call of a module, or one loose operation, among the calls that enclose it."""

    path: str  # of the module; for an operation, its module's path and its own name
    number: int
    parent: Frame | None = field(repr=False)
    is_operation: bool = False

    @property
    def name(self) -> str:
        return display(self.path) if self.number == 1 and not self.is_operation else f"{self.path}#{self.number}"

    def ancestors(self) -> Iterator[Frame]:
        frame = self.parent
        while frame is not None:
            yield frame
            frame = frame.parent


@dataclass
class ProductUse:
    """A product with a weight, as one call met it."""

    key: tuple[Any, ...]  # the same for every use of one matrix by one layer, in every recording
    path: str  # of the module that it counts as part of
    parameter: str  # the name, in that module, of the parameter that its weight is or comes from
    product: Product
    stack: Callable[[], list[ProductUse]] | None = None  # for an expert, the products of all in its stack


class DigitalUse(NamedTuple):
    """A weight that met the data outside a product for a chip.

    `kind` says what the weight is: a "parameter", an "argument", an "activation", or "unregistered". "exported" is a
    parameter whose values left torch, and "late" one whose product with a buffer proved to be a signal after it ran.
    """

    kind: str
    parameter: str | None
    operation: Frame

    @property
    def label(self) -> str:
        return self.operation.path.rpartition(".")[2].removesuffix("_op")


@dataclass(eq=False, repr=False)
class TracedValue:
    """One state of a tensor, as one module sees it. A write makes a new value, and so does crossing a call's edge."""

    call: ModuleCall | None  # None for the network's own inputs and for held tensors
    shape: torch.Size | None = None  # None in a hand-wired network that has not run yet
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    requires_grad: bool = True
    origin: Origin = DATA
    held: HeldTensor | None = None


@dataclass(eq=False, repr=False)
class Event(Frame):
    """A module's call or an operation, with the values that it read and made."""

    spec: Spec = TENSOR  # of (args, kwargs)
    inputs: list[TracedValue] = field(default_factory=list)
    result_spec: Spec = TENSOR
    outputs: list[TracedValue] = field(default_factory=list)  # the result's tensors, then the inputs written to
    results: int = 0  # how many of the outputs are in the result
    writes: list[int] = field(default_factory=list)  # positions among the inputs
    written: list[int] = field(default_factory=list)  # the writes that are outputs without being results
    modes: TorchModes | None = None  # only where it differs from the network's
    unsure: bool = False  # the shapes of the result may depend on the data
    products: list[ProductUse] = field(default_factory=list)
    order: int = 0  # when it ended


@dataclass(eq=False, repr=False)
class Operation(Event):
    func: Any = None
    label: str = ""
    answer: Any = None  # the Python value that it read from a tensor, as a branch does; None if it gives tensors


@dataclass(eq=False, repr=False)
class ModuleCall(Event):
    """A call of a module."""

    module: Any = None
    hooked: bool = True  # called as `module(x)`, not as `module.forward(x)`
    leaf: bool = False
    reason: str | None = None  # why its operations cannot be replayed
    doubt: str | None = None  # why a replay might not do all that it does, although it gives the same result
    ports: list[TracedValue] = field(default_factory=list)  # its inputs as it sees them, position by position
    returned: list[TracedValue] = field(default_factory=list)  # its outputs as it sees them
    events: list[Event] = field(default_factory=list)
    held: dict[HeldTensor, None] = field(default_factory=dict)  # the parameters that it read
    last_size_read: int = -1

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason

    def note_side_effect(self, what: str) -> None:
        """It leaves the recorded dataflow right, so a container can still be drawn and edited from the inside."""
        if self.leaf:
            self.refuse(what)
        else:
            self.doubt = self.doubt or what

    def walk(self) -> Iterator[Event]:
        """This call and everything in it, in the order in which they began."""
        pending: list[Event] = [self]
        while pending:
            event = pending.pop()
            yield event
            if isinstance(event, ModuleCall):
                pending += reversed(event.events)


@dataclass(eq=False, repr=False)
class Trace:
    """What one run of a model did, as a tree.

    `root` is the call of the model. Each `ModuleCall` holds its own calls and operations in running order, and each of
    those names the `TracedValue`s that it read and made. It holds no tensors.
    """

    index: ModelIndex
    root: ModuleCall
    # The maker and the user of each tensor that was not passed from one to the other.
    crossings: list[tuple[ModuleCall, ModuleCall]] = field(default_factory=list)
    work: list[tuple[Frame, ProductUse | None, int]] = field(default_factory=list)  # multiply-accumulates
    digital: list[DigitalUse] = field(default_factory=list)
    foreign: str | None = None  # a module that uses a trainable tensor which is no argument and no parameter
    cautious: bool = False  # it is replayed for an analysis, so a call with a doubt runs as one node
    sketch: bool = False  # drawn from a wiring diagram; it cannot run


def is_sealed(module: nn.Module) -> bool:
    """Whether a module is run as it is, with nothing inside it recorded, edited or converted."""
    return isinstance(module, Elementwise | Chain | torch.jit.ScriptModule) or getattr(module, "is_hardware", False)


def is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)


def is_leaf(module: nn.Module) -> bool:
    children = {name for name, child in children_by_name(module).items() if child is not None}
    return children <= {"parametrizations"} or isinstance(module, nn.MultiheadAttention) or is_sealed(module)


def runs_as_leaf(running: nn.Module, module: nn.Module, is_root: bool) -> bool:
    """Whether a call of `module` is one node. The user's own model is looked into even if it has no children."""
    return running is not module or (
        is_leaf(running) and not (is_root and not is_builtin(running) and not is_sealed(running))
    )


def common_call(first: ModuleCall, second: ModuleCall) -> ModuleCall:
    around = {first, *first.ancestors()}
    found = next(call for call in (second, *second.ancestors()) if call in around)
    assert isinstance(found, ModuleCall)
    return found
