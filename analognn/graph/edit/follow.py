"""Keeping edits and chips on a model that has been pruned, reparametrised, wrapped or given a new head."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import nn

from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Detach, Edit, Route, Rule, Splice
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import LayerSelection, ResolvedSite, Selection, param_site, weight_names
from analognn.graph.errors import display, warn
from analognn.graph.model.index import ModelIndex, join, within
from analognn.graph.recording.op_mode import layer_name

_LAYERS = nn.Linear, nn.modules.conv._ConvNd


def follow_model(edit_list: EditList, old: ModelIndex, new: ModelIndex) -> None:
    """The edits were made for the model as `old` shows it. Make them mean the same for `new`."""
    if old.outline == new.outline:
        return
    change = _Change(old, new)
    for edit in edit_list.edits:
        if isinstance(edit, Conversion):
            change.convert(edit)
        elif isinstance(edit, Rule):
            edit.selection = change.selection(edit.selection)
            change.move_copies(edit)
        elif isinstance(edit, Splice | Detach | Route):
            change.edit_sites(edit)
    edit_list.recurrent |= {change.name(name) for name in edit_list.recurrent}
    edit_list.sites_changed()
    for layer in edit_list.layers():
        edit_list.spliced_into(layer)


class _Change:
    """A name keeps its meaning while the model has something by that name. Otherwise it follows its module."""

    def __init__(self, old: ModelIndex, new: ModelIndex) -> None:
        self.old, self.new, self.known = old, new, weight_names(new)
        self.moved = {path: new.paths[id(module)] for path, module in old.modules.items() if id(module) in new.paths}
        self._renamed: dict[str, list[str]] = defaultdict(list)
        for held in old.held:
            if (held.kind == "parameter" and held.name not in self.known) or held.name in {
                one.name for one in new.computed
            }:
                for now, third in itertools.product(self.parameters(held.name)[-1:], range(3)):
                    if now not in new.modules:
                        self._renamed[layer_name(held.name, third)[0]].append(layer_name(now, third)[0])

    def path(self, path: str) -> str:
        moved = self.moved.get(path, path)
        is_renumbered = re.sub(r"\b\d+\b", "", moved) == re.sub(r"\b\d+\b", "", path)  # as by `Sequential.insert`
        return moved if is_renumbered or path not in self.new.modules else path

    def parameters(self, name: str) -> list[str]:
        """The parameters that a weight, or one of its own parameters, is held in now."""
        moved = self.name(name)
        for form in name, moved, *(moved.removesuffix(ending) for ending in ("_orig", "_v")):
            if (now := self.known.get(form)) is not None:
                return next((sources for held, sources in self.new.computed.items() if held.name == now), [now])
        return []

    def layer(self, name: str) -> list[str]:
        """The names of what a converted layer has become. Pruning renames it, unless its weight is called "weight"."""
        return self._renamed.get(name) or [self.name(name)]

    def name(self, name: str) -> str:
        """Of a weight or a layer, as its module has moved."""
        parts = [] if name == display("") else name.split(".")
        count = next(count for count in range(len(parts), -1, -1) if ".".join(parts[:count]) in self.old.modules)
        path = ".".join(parts[:count])
        return display(join(self.moved.get(path, path), ".".join(parts[count:])))

    def selection(self, selection: Selection) -> Selection:
        named = (self.parameters(path) if path not in self.old.modules else [] for path in selection.paths)
        return replace(selection, paths=frozenset(map(self.path, selection.paths)).union(*named))

    def weights(self, name: str) -> list[str]:
        """What has become of a weight. If nothing has, its name is kept, since it may come back."""
        path, _, attribute = name.rpartition(".")
        for form in join(self.path(path), attribute), self.name(name):
            if form in self.known:
                return [form]
        tensor = getattr(self.old.modules.get(path), attribute, None)
        parameters = [held for held in self.new.held if held.kind == "parameter"]
        same = [held.name for held in parameters if held.real() is tensor]
        # Another module has taken its module's place, such as a head of two layers.
        heirs = [held for held in parameters if within(held.name, path) and held.owners[0][1] == attribute and path]
        return same or [held.name for held in heirs if held.real().ndim == getattr(tensor, "ndim", 2)] or [name]

    def layers(self, chosen: LayerSelection) -> LayerSelection:
        # A layer that is a module stays chosen with whatever has taken its place, or has been wrapped round it.
        replaced = {
            self.path(name)
            for name in chosen.names
            if name in self.old.modules and self.moved.get(name) != self.path(name)
        }
        names = {new for name in chosen.names for new in self.layer(name)}
        return LayerSelection(frozenset(names), frozenset({*map(self.path, chosen.paths), *replaced}))

    def settings(self, settings: dict[tuple[Any, str], Any]) -> dict[tuple[Any, str], Any]:
        return {(only and self.layers(only), name): value for (only, name), value in settings.items()}

    def site(self, site: ResolvedSite) -> ResolvedSite:
        if site.kind != "param":
            sources, layers = self.selection(site.sources), self.layers(site.layers)
            return replace(site, selection=self.selection(site.selection), sources=sources, layers=layers)
        names = {new for name in _weights(site).values() for new in self.weights(name)}
        found = param_site(site.text, names, self.new, site.backward)
        return replace(found, parameters=found.parameters | (names - self.known.keys()))

    def edit_sites(self, edit: Splice | Detach | Route) -> None:
        before, edit.edges = edit.edges, self.site(edit.edges)
        if isinstance(edit, Route):
            edit.source = self.site(edit.source)
        site = edit.edges
        if site.kind == "param":
            keys = {name: key for key, name in _weights(site).items()}
            successors = {key: self.weights(name)[0] for key, name in _weights(before).items()}
            targets = {key: keys.get(name) for key, name in successors.items() if name in self.known}
            edit.move({key: (targets.get(key), (targets.get(key) or key).rpartition(".")[0]) for key in edit.added})
            for held in self.new.held if edit.templates else ():  # now, so that an optimiser or a checkpoint has them
                if held.name in site.parameters:
                    edit.copies(held.name, held.name.rpartition(".")[0], held.real().device)
        elif site.point:
            places = {key: (key.partition("["), group[0].path) for key, group in edit.added.items()}
            edit.move(
                {
                    key: (self.layer(name)[0] + "".join(tile), self.moved.get(path, path))
                    for key, ((name, *tile), path) in places.items()
                }
            )
        else:
            self.move_copies(edit)
        if _is_empty(site, self.new) and not _is_empty(before, self.old):
            warn(f"The model has changed, and {edit.text} no longer matches anything in it. Make the edit again.")

    def move_copies(self, edit: Edit) -> None:
        moves: dict[str, tuple[str | None, str]] = {}
        for key, group in edit.added.items():
            if group and "#" not in key and "->" not in key:  # the others are made again where they are next met
                path = self.path(group[0].path)
                moves[key] = (
                    display(path) + key.removeprefix(display(group[0].path)) if path in self.new.modules else None,
                    path,
                )
        edit.move(moves)

    def convert(self, conversion: Conversion) -> None:
        conversion.skip = self.selection(conversion.skip)
        conversion.only = conversion.only and self.selection(conversion.only)
        state = conversion.state
        state.settings, state.aged_with = (
            self.settings(state.settings),
            state.aged_with and self.settings(state.aged_with),
        )
        changed = {
            key: layer for key, layer in conversion.layers.items() if not self._is_intact(conversion, key, layer)
        }
        names = {key: self.layer(layer.name)[0] for key, layer in changed.items()}
        conversion.retire(names)
        # These are built now, so that an optimiser which is made before the next call has their parameters.
        for name, (path, held) in conversion.possible_layers(self.new).items():
            module = self.new.modules.get(path)
            is_new = isinstance(module, _LAYERS) and id(module) not in self.old.paths
            if name not in conversion.added and (is_new or name in names.values()):
                conversion.stand_in(name, path, held)

    def _is_intact(self, conversion: Conversion, key: tuple[Any, ...], layer: MappedLayer) -> bool:
        """Whether its weight is still made from the same parameters of the same module, under the same names."""
        outlines = self.old.outline.parameters, self.new.outline.parameters
        places = [(id(owner), attribute) for owner, attribute in layer.product.storage.sources]
        is_same = all(
            place in outlines[1] and outlines[0].get(place, outlines[1][place]) == outlines[1][place]
            for place in places
        )
        return is_same and (conversion.covers(layer.path) or not conversion.skips(layer.path))


def _weights(site: ResolvedSite) -> dict[str, str]:
    """For the key of each weight at a `param` site, the name that the model's code knows it by."""
    parametrized = {path: path.replace("parametrizations.", "") for path in site.selection.paths}
    return {name: name for name in site.parameters} | parametrized


def _is_empty(site: ResolvedSite, index: ModelIndex) -> bool:
    is_named = site.parameters.intersection(weight_names(index)) or site.selection.calls or site.point
    return not is_named and not site.selection.paths.intersection(index.modules)
