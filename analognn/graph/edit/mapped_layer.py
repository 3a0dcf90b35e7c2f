"""One weight matrix on a chip, as the network sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph.chip import ChipPoint, ChipState, LayerFacts
from analognn.graph.edit.sites import Edge, ResolvedSite
from analognn.graph.errors import GraphError, warn
from analognn.graph.model.rng_state import generators_restored
from analognn.graph.product import Hardware, Product
from analognn.graph.recording.trace import Frame
from analognn.graph.runtime.run_state import RunState
from analognn.kernels import derive, stream_id


class LayerCall(NamedTuple):
    """One use of a converted layer, before it is computed."""

    layer: MappedLayer
    x: Tensor
    matrix: Tensor
    bias: Tensor | None
    product: Product

    def digital(self) -> Tensor:
        return self.product(self.x, self.matrix, self.bias)

    def on_chip(self) -> Tensor:
        return self.layer.module(self.x, self.matrix, self.bias, self.product)


_compute: ContextVar[Callable[[LayerCall], Tensor] | None] = ContextVar("compute", default=None)


@contextmanager
def layers_computed_by(compute: Callable[[LayerCall], Tensor]) -> Iterator[None]:
    """Inside, `compute` gives the result of every converted layer. It can measure a layer, or pass its chip by."""
    token = _compute.set(compute)
    try:
        yield
    finally:
        _compute.reset(token)


@dataclass(eq=False)
class MappedLayer:
    """Ties a product of the model to the module that a chip has built for it.

    `module` holds the physics. This gives it a stream of noise, finds its `on_chip` sites, and hands it the state of
    its conversion. A hook of `hardware.ChipLayer` that the module lacks is passed by.
    """

    name: str
    path: str
    hardware: Hardware
    module: nn.Module
    product: Product
    enabled: bool = True  # False runs it digitally, to measure what the chip costs
    late: bool = False  # it was built after `convert`, so a checkpoint of the same conversion may lack it
    ranged_with: ChipState | None = None  # set while the layer is expected to have a range, until its next call

    def __post_init__(self) -> None:
        self._stream = stream_id(f"hardware:{self.name}")

    def run(self, run: RunState, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        matrix = product.to_matrix(weight)
        if product.storage.owner is None:
            product.storage.computed = weight.detach()
        if not self.enabled:
            return product(x, matrix, bias)
        if (compute := _compute.get()) is None and self.ranged_with is not None:
            self._check_range(self.ranged_with)
        use = run.uses[self] = run.uses.get(self, 0) + 1
        with run.noise_scope(self._stream if use == 1 else derive(self._stream, use)):
            if compute is not None:
                return compute(LayerCall(self, x, matrix, bias, product))
            return self.module(x, matrix, bias, product)

    @property
    def has_range(self) -> bool | None:
        """None if its chip needs none."""
        return getattr(self.module, "has_input_range", None)

    def _check_range(self, state: ChipState) -> None:
        # Training gives a layer its range at the next step, but whoever has calibrated means the ranges to be set.
        if state.calibration is None and (state.calibrated or not self.module.training):
            self.ranged_with = None
            if self.has_range is False:
                warn(
                    f'"{self.name}" has no input range, since no signal reached it when the others got theirs. It '
                    "scales each input to fit, which a chip cannot do. Call calibrate with batches that reach it."
                )

    def take_state(self, state: ChipState) -> None:
        if hasattr(self.module, "take_chip_state"):
            self.module.take_chip_state(state, self.product)  # type: ignore[operator]

    def is_as_programmed(self) -> bool | None:
        """Whether it has the weights that it was last programmed with. None if it cannot age."""
        return getattr(self.module, "is_as_programmed", lambda product: None)(self.product)

    def configure(self, hardware: Hardware) -> None:
        """Change the chip's settings. Where that builds an effect or a part again, the new one goes on from the old."""
        old, before = self.hardware, _stateful(self.module)
        self.module.configure(hardware)  # type: ignore[operator]
        self.hardware = hardware
        rebuilt = {key: new for key, new in _stateful(self.module).items() if new is not before.get(key)}
        weight = self.product.sources[0]
        for new in rebuilt.values():
            new.to(weight.device, torch.float64 if weight.dtype == torch.float64 else None)
        if not rebuilt.keys() & before.keys():
            return
        # What is built the same under both settings does not follow from them. So it was trained or drawn, and is kept.
        first, second = self._built_afresh(old), self._built_afresh(hardware)
        for key in rebuilt.keys() & before.keys() & first.keys() & second.keys():
            state, one, other = (_own_state(modules[key]) for modules in (before, first, second))
            kept = {
                name: state[name]
                for name in state.keys() & one.keys() & other.keys()
                if torch.equal(one[name], other[name])
            }
            rebuilt[key].load_state_dict(kept, strict=False, assign=True)

    def _built_afresh(self, hardware: Hardware) -> dict[tuple[str, type, int], nn.Module]:
        with generators_restored():
            return _stateful(hardware.build(self.product))

    @property
    def device(self) -> torch.device:
        return self.product.sources[0].device

    def points(self) -> dict[str, ChipPoint]:
        return getattr(self.module, "chip_points", lambda product: {})(self.product)

    def facts(self) -> LayerFacts:
        return getattr(self.module, "summary_facts", lambda product: LayerFacts())(self.product)

    def edge(self, point: str, tile: int) -> Edge:
        return Edge("on_chip", Frame(self.name, 1, Frame(self.path, 1, None)), tile, point=point)

    def edges(self) -> list[Edge]:
        return [self.edge(name, tile) for name, point in self.points().items() for tile in range(point.tensors)]

    def check_point(self, site: ResolvedSite) -> None:
        points = dict.fromkeys(edge.point for edge in self.edges())
        if site.layers.includes(self.name, self.path) and site.point not in points:
            raise GraphError(
                f'{site.text}: "{self.name}" is on {type(self.hardware).__name__}, which has no point "{site.point}". '
                + (f"It has {quoted(points)}." if points else "It has none: use before(), after() or param().")
            )


def _own_state(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _stateful(layer: nn.Module) -> dict[tuple[str, type, int], nn.Module]:
    """The modules with state in a layer: by their chain or part, their class, and their place among their like."""
    found, counts = {}, Counter[tuple[str, type]]()
    for path, module in layer.named_modules():
        if _own_state(module):
            counts[kind := (path.partition(".")[0], type(module))] += 1
            found[*kind, counts[kind]] = module
    return found
