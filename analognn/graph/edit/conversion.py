"""The edit that `convert` makes, and the layers that it has put on a chip."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from analognn.graph.chip import ChipState
from analognn.graph.edit.kinds import Added, Edit
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import LayerSelection, Selection
from analognn.graph.errors import GraphError
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.torch_modes import outside_inference_mode
from analognn.graph.model.weight_swap import HeldTensor
from analognn.graph.product import Hardware, Product, Storage
from analognn.graph.recording.op_mode import layer_name
from analognn.graph.recording.trace import Frame, ProductUse

_NO_PRODUCTS = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm


class Conversion(Edit):
    """A chip, the modules that go on it, and what has been done to it since.

    A layer is built when its product is first met, which for an expert or a rare branch may be long after `convert`.
    So the settings, the seed and the age are kept here, in `state`, and every layer is given them.
    """

    group = "hardware"

    def __init__(self, hardware: Hardware, only: Selection | None, skip: Selection, strict: bool = False) -> None:
        super().__init__(f"convert({type(hardware).__name__})")
        self.hardware, self.only, self.skip, self.strict = hardware, only, skip, strict
        self.warned: set[str] = set()
        self.layers: dict[tuple[object, ...], MappedLayer] = {}
        self.saved_names: dict[
            tuple[object, ...], str
        ] = {}  # of layers that got a number in the network that was saved
        self.state = ChipState()
        self.is_made = False  # whether `convert` has returned

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__({"strict": False, "saved_names": {}} | attributes)
        if "state" not in attributes:  # in format 1, only the layers knew what had been done to them
            self.state, self.is_made, chips = ChipState(), True, [layer.hardware for layer in self.layers.values()]
            if chips and chips.count(chips[0]) == len(chips):
                self.hardware = chips[0]
            self.follow_layers()

    def covers(self, path: str, frame: Frame | None = None) -> bool:
        """Whether a product of the module or parameter at `path`, met during the call `frame`, is this conversion's."""
        return (self.only is None or _selected(self.only, path, frame)) and not self.skips(path, frame)

    def skips(self, path: str, frame: Frame | None = None) -> bool:
        return _selected(self.skip, path, frame)

    def chosen(self, only: LayerSelection | None, stand_ins: bool = True) -> list[MappedLayer]:
        layers = (layer for key, layer in self.layers.items() if stand_ins or key != (layer.name,))
        return [layer for layer in layers if only is None or only.includes(layer.name, layer.path)]

    def hardware_for(self, name: str, path: str, settings: Mapping[tuple[Any, str], Any]) -> Any:
        """The chip as those of `settings` have changed it that select this layer."""
        own = {key: value for (only, key), value in settings.items() if only is None or only.includes(name, path)}
        return dataclasses.replace(self.hardware, **own) if own else self.hardware  # type: ignore[type-var]

    def layer(self, found: ProductUse, taken: set[str]) -> MappedLayer:
        """Build the layer for a product that is new. Its name will differ from those `taken`."""
        product, base, count = found.product, found.product.name, 1
        product.name = self.saved_names.get(found.key, base)
        while product.name in taken and (product.name,) not in self.layers:
            count += 1
            product.name = f"{base}:{count}"
        return self._build(found.key, found.path, product)

    def _build(self, key: tuple[object, ...], path: str, product: Product) -> MappedLayer:
        name, weight = product.name, product.sources[0]
        state = self.state
        if state.age is not None and state.row is None and self._has_been_trained_since():
            state.age = None
        # It goes through what the others did: its age was set under the settings of that time, and the rest came later.
        final = self.hardware_for(name, path, state.settings)
        is_aged = state.age is not None and state.aged_with is not None and name not in state.loaded
        hardware = self.hardware_for(name, path, state.aged_with or {}) if is_aged else final
        with outside_inference_mode():
            module = hardware.build(product)
            if not isinstance(module, nn.Module):
                raise GraphError(f"{type(hardware).__name__}.build returned {module!r}. It must return a module.")
            # Half precision is too coarse for a chip's state, so only float64 is followed.
            module.to(weight.device, torch.float64 if weight.dtype == torch.float64 else None)
            layer, added = MappedLayer(name, path, hardware, module, product, late=self.is_made), Added(module, path)
            stand_in, retired = self.layers.pop((name,), None), self.retired.pop(name, None)
            if stand_in is not None:  # an optimiser may hold its parameters
                _take_over(module, stand_in.module.state_dict(keep_vars=True))
                self.rebuilt += 1
            elif retired is not None and retired.fits(product):
                _take_over(module, retired.state)
            layer.take_state(state)
            if hardware != final:
                layer.configure(final)
        self.layers[key], self.added[name] = layer, [added]
        if self.is_made:
            self.expect_ranges(layer)
        return layer

    def _has_been_trained_since(self) -> bool:
        """Whether the layers that were aged have other weights now, and so are new again."""
        answers = (layer.is_as_programmed() for layer in self.chosen(None, stand_ins=False))
        known = (answer for answer in answers if answer is not None)
        return (first := next(known, None)) is not None and not first and not any(known)

    def retire(self, names: Mapping[tuple[object, ...], str]) -> None:
        """Take out the layers with these keys. The next layer to have each new name gets that one's ranges."""
        for key, name in names.items():
            layer = self.layers.pop(key)
            self.retired[name] = _Retired(
                layer.product.rows, layer.product.outputs, layer.module.state_dict(keep_vars=True)
            )
            del self.added[layer.name]
            self.state.loaded -= {layer.name, name}
            self.rebuilt += 2

    def possible_layers(self, index: ModelIndex) -> dict[str, tuple[str, HeldTensor]]:
        """By name, the module's path and the parameter of each layer that the model's matrices could make."""
        possible: dict[str, tuple[str, HeldTensor]] = {}
        for held in index.held:
            if held.kind == "parameter" and held.real().ndim > 1 and held.name not in self.warned:
                for parameter in held.names:
                    for third in range(3) if parameter.endswith("in_proj_weight") else [None]:
                        name, path = layer_name(parameter, third)
                        is_largest = name not in possible or held.real().numel() > possible[name][1].real().numel()
                        if (
                            is_largest
                            and self.covers(parameter)
                            and not isinstance(index.modules.get(path), _NO_PRODUCTS)
                        ):
                            possible[name] = path, held
                            if held.real().ndim == 3 and not hasattr(held.owners[0][0], "kernel_size"):
                                possible |= {f"{name}.{expert}": (path, held) for expert in range(len(held.real()))}
        return possible

    def stand_in(self, name: str, path: str, held: HeldTensor) -> MappedLayer:
        """A layer that holds a checkpoint's state until its product is met, and is then built again."""
        owner, expert = held.owners[0][0], name.rpartition(".")[2]
        is_expert = expert.isdigit() and name != path and held.real().ndim == 3
        storage = Storage(
            *held.owners[0], (("__getitem__", (int(expert),), None),) if is_expert else (), (held.owners[0],)
        )
        shape = tuple(storage.view(held.real().detach()).shape)
        product = Product(name, shape, getattr(owner, "groups", 1), getattr(owner, "transposed", False), {}, storage)
        return self._build((name,), path, product)

    def follow_layers(self, absent: Collection[str] = ()) -> None:
        """Take the seed and the age from the layers, as after loading them, and give those to the `absent` ones."""
        layers = list(self.layers.values())
        instances = [one for layer in layers if layer.name not in absent if (one := _instance(layer))]
        if instances:  # an age only ever starts again, so the chip's is the greatest
            self.state.seed = instances[0][0]
            self.state.age = max((age for _, age in instances if age is not None), default=None)
            self.state.aged_with = self.state.settings
        for layer in layers:
            if layer.name in absent:
                layer.take_state(self.state)

    def expect_ranges(self, *only: MappedLayer) -> None:
        """From now on, a layer that lacks the range which others have says so when it runs."""
        if any(layer.has_range for layer in self.layers.values()):
            for layer in only or self.layers.values():
                layer.ranged_with = self.state


class _Retired(NamedTuple):
    rows: int
    outputs: int
    state: dict[str, Any]

    def fits(self, product: Product) -> bool:
        """A range suits any layer with the same input. A stand-in may have guessed its rows wrongly."""
        return self.rows == product.rows or self.rows * self.outputs == product.rows * product.outputs


def _take_over(module: nn.Module, state: Mapping[str, Any]) -> None:
    """That includes what a new module lacks, such as the corrections of `adapt`, in whose units the range is."""
    own = module.state_dict()
    fitting = {
        key: value
        for key, value in state.items()
        if key not in own or getattr(own[key], "shape", None) == getattr(value, "shape", None)
    }
    module.load_state_dict(own | fitting, strict=False, assign=True)


def _instance(layer: MappedLayer) -> tuple[int, float | None] | None:
    return getattr(layer.module, "chip_instance", None)


def _selected(selection: Selection, path: str, frame: Frame | None) -> bool:
    """Whether `selection` names the module at `path`, an ancestor of it, or a call round `frame`."""
    parts = path.split(".")
    if any(".".join(parts[:count]) in selection.paths for count in range(len(parts) + 1)):
        return True
    frames = (frame, *frame.ancestors()) if frame is not None and selection.calls else ()
    return any(map(Selection(calls=selection.calls).includes, frames))
