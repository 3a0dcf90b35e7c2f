"""Copies of a network in which parts of its hardware can be turned off: by layer, or by effect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import nn

from analognn.analysis.grouping import Layers, acts_forward
from analognn.graph import Network
from analognn.graph.introspect import (
    Added,
    Conversion,
    Edit,
    MappedLayer,
    Replace,
    planner_of,
)
from analognn.hardware import ChipLayer, Description, ProgrammedLayer
from analognn.hardware.crossbar.circuit.measured import refuse_measured
from analognn.hardware.searching.ranking import scoring_a_copy, working_copy
from analognn.hardware.targets import one_number


class LayerSwitches:
    """A copy of a network's edits, on the same source, in which each layer's can be turned off."""

    note = ""  # how the copy differs from the network

    def __init__(self, net: Network) -> None:
        self._layers = Layers(planner_of(net).example_plan())
        self._original, self._net = net, working_copy(net)
        self._edits = planner_of(self._net).edit_list

    def names(self) -> list[str]:
        """Note what can be turned off. Ask only while all is turned on."""
        self._groups: dict[str, list[tuple[Edit, str, list[Added]]]] = defaultdict(list)
        for edit in filter(acts_forward, self._edits.edits):
            for key, group in edit.added.items():
                if (name := self._name(edit, key, group)) is not None:
                    self._groups[name].append((edit, key, group))
        return list(self._groups)

    def _name(self, edit: Edit, key: str, group: list[Added]) -> str | None:
        return self._layers.of(edit, key, group[0].path)

    def _turn_on_only(self, analog: Collection[str]) -> None:
        for name, groups in self._groups.items():
            for edit, key, group in groups:
                _switch(edit, key, group, name in analog)

    def score(self, analog: Collection[str], metric: Callable[[Network], Any]) -> float:
        self._turn_on_only(analog)
        planner = planner_of(self._net)
        (planner.reset if self._edits.of(Replace) else planner.replan)()
        with scoring_a_copy(self._original):
            return one_number(metric(self._net.eval()))


class EffectSwitches(LayerSwitches):
    """Each of a chip's imperfections is turned off in all layers at once. So is each splice or replacement."""

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        refuse_measured(net.modules(), 'sensitivity(by="effect")', "cannot take an effect out of them")
        self._chips: dict[MappedLayer, tuple[Description, float | None]] = {}  # with their ages
        for layer in self._edits.layers():
            adapted = getattr(layer.module, "digital_corrections", None)
            if adapted is not None and adapted.forget_measured():
                self.note = "The output gains of adapt are left out, since they were measured with all effects on."

    def names(self) -> list[str]:
        for layer in self._edits.layers():
            if isinstance(module := layer.module, ChipLayer) and isinstance(module.hardware, Description):
                self._chips[layer] = module.hardware, module.age if isinstance(module, ProgrammedLayer) else None
        self._chips = {layer: one for layer, one in self._chips.items() if one[0].imperfections()}
        effects = dict.fromkeys(name for chip, _ in self._chips.values() for name in chip.imperfections())
        return [*effects, *super().names()]

    def _name(self, edit: Edit, key: str, group: list[Added]) -> str | None:
        """A chip that names no imperfections is turned off as a whole."""
        if not isinstance(edit, Conversion):
            return edit.text
        return None if _layer(edit, key) in self._chips else type(edit.hardware).__name__

    def _turn_on_only(self, analog: Collection[str]) -> None:
        super()._turn_on_only(analog)
        for layer, (chip, age) in self._chips.items():
            off = [name for name in chip.imperfections() if name not in analog]
            layer.enabled = len(off) < len(chip.imperfections())
            if layer.enabled and (wanted := chip.without(off)) != layer.module.hardware:
                layer.configure(wanted)  # type: ignore[arg-type]
                if age is not None:  # another kind of device would start new
                    layer.module.age = age  # type: ignore[assignment]


def _layer(conversion: Conversion, name: str) -> MappedLayer:
    return next(layer for layer in conversion.layers.values() if layer.name == name)


def _switch(edit: Edit, key: str, group: list[Added], on: bool) -> None:
    if isinstance(edit, Conversion):
        _layer(edit, key).enabled = on
    elif on:
        edit.added[key] = group
    elif isinstance(edit, Replace):
        edit.added.pop(key, None)
    else:  # as many, so that the others at this site keep their streams of noise
        edit.added[key] = [replace(added, module=nn.Identity()) for added in group]
