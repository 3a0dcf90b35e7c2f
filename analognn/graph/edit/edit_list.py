"""A network's edits together, and what they attach to a given edge or call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.kinds import Added, Detach, Edit, Replace, Route, Rule, Splice
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import ON_CHIP, Edge, module_path
from analognn.graph.errors import GraphError
from analognn.graph.model.index import ModelIndex
from analognn.graph.recording.trace import Frame, ProductUse
from analognn.graph.runtime.backward_rule import RuleRunner
from analognn.graph.runtime.splices import Named

E = TypeVar("E", bound=Edit)


class Action(NamedTuple):
    kind: str  # "effect", "probe", "grad" or "stop"
    modules: Named


class Attached(NamedTuple):
    """What is on one edge, each in the order in which it was added."""

    forward: Named
    backward: Named
    detached: bool
    reading: list[Route]
    adding: list[Route]

    def actions(self, probed: bool) -> list[Action]:
        """What happens to the tensor, in the order of the forward pass. The gradient meets these in reverse."""
        present = {"effect": self.forward, "probe": probed, "grad": self.backward, "stop": self.detached}
        return [Action(kind, what if isinstance(what, list) else []) for kind, what in present.items() if what]

    def route_modules(self, route: Route, edge: Edge, device: torch.device | None) -> Named:
        return named(f"route({edge.name})[{self.adding.index(route)}]", route.copies(edge.key, edge.path, device))


def named(label: str, modules: list[nn.Module], start: int = 0) -> Named:
    # What precedes the last space names the module's stream of noise.
    return [(f"{label}[{at}] {type(module).__name__}", module) for at, module in enumerate(modules, start)]


class EditList:
    """All the edits of a network, in the order in which they were made.

    An edit is data: a site that has been resolved to paths, and the modules that it added. So it outlives recordings,
    and is pickled with the network. The list answers what is attached to a given edge, call or product.
    """

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self.recurrent: set[str] = set()  # the layers whose product with a buffer is a signal
        self.said: set[str] = set()  # the warnings that chips give once for a network, and have given
        self._by_path: dict[str | None, list[Edit]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"edits": self.edits, "recurrent": self.recurrent, "_by_path": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update({"recurrent": set(), "said": set()} | attributes)

    def sites_changed(self) -> None:
        self._by_path = None

    def add(self, edit: Edit) -> None:
        self.edits.append(edit)
        self._by_path = None

    def remove(self, edit: Edit) -> None:
        self.edits.remove(edit)
        self._by_path = None

    def of(self, kind: type[E]) -> list[E]:
        return [edit for edit in self.edits if isinstance(edit, kind)]

    def added(self) -> Iterator[tuple[Edit, str, Added]]:
        return ((edit, key, one) for edit in self.edits for key, group in edit.added.items() for one in group)

    def size(self) -> int:
        """Grows when an edit meets a new match."""
        return sum(len(edit.added) + edit.rebuilt for edit in self.edits)

    def follow_training_flags(self, index: ModelIndex) -> None:
        """What edits added is in training mode whenever the module that it is attached to is."""
        for _, _, added in self.added():
            flag = index.modules.get(added.path, index.model).training
            if added.following != flag:
                added.module.train(flag)
                added.following = flag

    def replacements(self) -> dict[str, nn.Module]:
        return {key: group[0].module for edit in self.of(Replace) for key, group in edit.added.items()}

    def layers(self) -> list[MappedLayer]:
        return [layer for conversion in self.of(Conversion) for layer in conversion.layers.values()]

    def chip_modules(self) -> list[tuple[nn.Module, Any]]:
        """With their products. One that only holds a checkpoint's state until it runs is left out."""
        layers = (layer for conversion in self.of(Conversion) for layer in conversion.chosen(None, stand_ins=False))
        return [(layer.module, layer.product) for layer in layers if layer.enabled]

    def near(self, path: str) -> list[Edit]:
        """The edits that might concern `path`, so that many edits on many nodes do not cost their product."""
        if self._by_path is None:
            self._by_path = defaultdict(list)
            self._order = {edit: position for position, edit in enumerate(self.edits)}
            for edit in self.edits:
                for key in _keys(edit):
                    self._by_path[key].append(edit)
        own, anywhere = self._by_path.get(path, []), self._by_path.get(None, [])
        return sorted({*own, *anywhere}, key=self._order.__getitem__) if anywhere else own

    def at(self, edge: Edge, device: torch.device | None) -> Attached:
        forward: Named = []
        backward: Named = []
        detached, reading, adding = False, [], []
        for edit in self.near(edge.lookup):
            if isinstance(edit, Route) and edit.source.covers(edge):
                reading.append(edit)
            if isinstance(edit, Rule) or not edit.edges.covers(edge):  # type: ignore[attr-defined]
                continue
            if isinstance(edit, Splice):
                label, target = (f"grad({edge.name})", backward) if edit.edges.backward else (edge.name, forward)
                target += named(label, edit.copies(edge.key, edge.path, device), len(target))
            elif isinstance(edit, Route):
                adding.append(edit)
            else:
                detached = True
        return Attached(forward, backward, detached, reading, adding)

    def spliced_into(self, layer: MappedLayer) -> list[nn.Module]:
        """The modules at the `on_chip` sites of a layer's forward pass. Refuses an edit at a point that it lacks."""
        if not (sites := [edit.edges for edit in self.near(ON_CHIP) if isinstance(edit, Splice | Detach)]):
            return []
        for site in sites:
            layer.check_point(site)
        return [module for edge in layer.edges() for _, module in self.at(edge, layer.device).forward]

    def rule_for(self, frame: Frame, module: nn.Module | None, device: torch.device | None) -> RuleRunner | None:
        rules = [edit for edit in self.near(frame.path) if isinstance(edit, Rule) and edit.selection.matches(frame)]
        if not rules:
            return None
        rule = rules[-1]
        copies = rule.copies(Edge("after", frame).key, module_path(frame), device, module)
        return RuleRunner(frame.name, rule.function or copies[0], module)

    def layer_for(self, found: ProductUse, frame: Frame, taken: set[str]) -> MappedLayer | None:
        """The chip's layer for a product, built if the product is new. `taken` has the names of all layers."""
        covering = [conversion for conversion in self.of(Conversion) if conversion.covers(found.parameter, frame)]
        if len(covering) > 1:
            raise GraphError(
                f'"{found.product.name}" is on {type(covering[0].hardware).__name__} already, and cannot be converted '
                "twice. Use only= or skip= so that each layer goes on one chip."
            )
        if not covering:
            return None
        if (layer := covering[0].layers.get(found.key)) is None:
            # All experts are built at once, so that an optimiser has their parameters before the data picks them.
            for use in [found] if found.stack is None else found.stack():
                if use.key not in covering[0].layers:
                    taken.add((built := covering[0].layer(use, taken)).name)
                    self.spliced_into(built)
            layer = covering[0].layers[found.key]
        kept, met = layer.product.storage, found.product.storage
        kept.owner, kept.sources = met.owner, met.sources  # the user may have swapped the module
        self.spliced_into(layer)  # a new layer, or a new tile, gets its copies
        return layer


def _keys(edit: Edit) -> set[str | None]:
    """The paths that an edit names, with None for a glob on calls, which may match anywhere."""
    sites = edit.sites()
    keys: set[str | None] = {path for edges in sites for path in (*edges.selection.paths, *edges.parameters)}
    keys |= {ON_CHIP for edges in sites if edges.point}
    for glob in (glob for edges in sites for glob in edges.selection.calls):
        path = glob.rpartition("#")[0]
        keys.add(None if set(path) & set("*?[") else path)
    return keys
