"""What the nodes of one program share while they run."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import Action, EditList
from analognn.graph.edit.sites import ON_CHIP, Edge
from analognn.graph.model.index import ModelIndex
from analognn.graph.recording.provenance import Origin, TensorMap
from analognn.graph.recording.trace import ModuleCall
from analognn.graph.runtime.readings import HostReads
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Named, SplicedChain, at_edge
from analognn.kernels import fusible


class ProgramContext:
    """The model, the edits, and the chains of spliced modules that are joined while a program runs."""

    def __init__(self, index: ModelIndex, edit_list: EditList, calls: Sequence[ModuleCall] = ()) -> None:
        self.index, self.edit_list = index, edit_list
        self.converts, self.edits_chips = bool(edit_list.of(Conversion)), bool(edit_list.near(ON_CHIP))
        sites = [site for edit in edit_list.edits for site in edit.sites()]
        self.edits_between = any(site.kind == "between" for site in sites)
        self.edits_operations = self.edits_between or any(site.selection.calls for site in sites)
        weights = (*(held for held in index.held if held.kind == "parameter"), *index.computed)
        named = {name for site in sites for name in site.parameters}
        self.spliced = [held for held in weights if held.name in named]  # the weights that edits name
        self.cached_weights: TensorMap[Origin] = TensorMap()  # that the model computed and has kept for later calls
        self.layer_names = {layer.name for layer in edit_list.layers()}
        self.calls = Counter(call.path for call in calls)  # how often each module ran in the recording
        # A chip's layer keeps this until the next step, which must not keep the network alive.
        self.parameters: Callable[[], Iterable[Tensor]] = partial(_parameters, index.model, weakref.ref(edit_list))
        self.readings = HostReads()
        self._chains: dict[tuple[Any, ...], SplicedChain] = {}

    def chain(self, modules: Named, keeps_shape: bool, *neighbours: tuple[nn.Module, ...]) -> SplicedChain:
        """The same chain at each call, since it keeps its kernels."""
        if (key := (keeps_shape, *modules, *neighbours)) not in self._chains:
            self._chains[key] = SplicedChain(modules, keeps_shape, *neighbours)
        return self._chains[key]

    def apply(self, actions: Sequence[Action], edge: Edge, run: RunState, x: Tensor) -> Tensor:
        """Do at once what a program would have steps for."""
        for kind, modules in actions:
            # Someone else's module may write to its input, so each gets a chain, and with it a copy, of its own.
            groups = [modules] if all(fusible(module) for _, module in modules) else [[one] for one in modules]
            for group in reversed(groups) if kind == "grad" else groups:
                x = at_edge(kind, edge, self.chain(group, kind == "grad") if group else None)(run, x)
        return x


def _parameters(model: nn.Module, edit_list: weakref.ref[EditList]) -> Iterator[Tensor]:
    yield from model.parameters()
    for _, _, added in (edit_list() or EditList()).added():
        yield from added.module.parameters()
