"""The edit that `convert` makes, and the layers that it has put on a chip."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from analognn.graph.edit.kinds import Added, Edit
from analognn.graph.edit.sites import Selection
from analognn.graph.errors import GraphError
from analognn.graph.model.torch_modes import outside_inference_mode
from analognn.graph.product import Hardware, Product
from analognn.graph.recording.trace import Frame, ProductUse
from analognn.graph.runtime.run_state import RunState
from analognn.kernels import derive, stream_id


@dataclass(eq=False)
class MappedLayer:
    """One weight matrix on a chip."""

    name: str
    path: str
    hardware: Hardware
    module: nn.Module
    product: Product
    enabled: bool = True  # False runs it digitally, to measure what the chip costs

    def __post_init__(self) -> None:
        self._stream = stream_id(f"hardware:{self.name}")

    def run(self, run: RunState, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        matrix = product.to_matrix(weight)
        if product.storage.owner is None:
            product.storage.computed = weight.detach()
        if not self.enabled:
            return product(x, matrix, bias)
        use = run.uses[self] = run.uses.get(self, 0) + 1
        with run.noise_scope(self._stream if use == 1 else derive(self._stream, use)):
            return self.module(x, matrix, bias, product)


class Conversion(Edit):
    group = "hardware"

    def __init__(self, hardware: Hardware, only: Selection | None, skip: Selection) -> None:
        super().__init__(f"convert({type(hardware).__name__})")
        self.hardware, self.only, self.skip = hardware, only, skip
        self.warned: set[str] = set()
        self.layers: dict[tuple[object, ...], MappedLayer] = {}

    def covers(self, path: str, frame: Frame) -> bool:
        """Whether a product of the module at `path`, met during the call `place`, is this conversion's."""
        return (self.only is None or _selected(self.only, path, frame)) and not self.skips(path, frame)

    def skips(self, path: str, frame: Frame) -> bool:
        return _selected(self.skip, path, frame)

    def layer(self, found: ProductUse, weight: Tensor, taken: set[str]) -> MappedLayer:
        """Build the layer for a product that is new. Its name will differ from those `taken`."""
        product, base = found.product, found.product.name
        count = 1
        while product.name in taken:
            count += 1
            product.name = f"{base}:{count}"
        with outside_inference_mode():
            module = self.hardware.build(product)
            if not isinstance(module, nn.Module):
                raise GraphError(f"{type(self.hardware).__name__}.build returned {module!r}. It must return a module.")
            # Half precision is too coarse for a chip's state, so only float64 is followed.
            module.to(weight.device, torch.float64 if weight.dtype == torch.float64 else None)
            self.added[product.name] = [Added(module, found.path)]
        self.layers[found.key] = MappedLayer(product.name, found.path, self.hardware, module, product)
        return self.layers[found.key]


def _selected(selection: Selection, path: str, frame: Frame) -> bool:
    """Whether `selection` names the module at `path`, an ancestor of it, or a call round `place`."""
    parts = path.split(".")
    if any(".".join(parts[:count]) in selection.paths for count in range(len(parts) + 1)):
        return True
    return bool(selection.calls) and any(map(Selection(calls=selection.calls).includes, (frame, *frame.ancestors())))
