"""The state that edits add, as a tree of modules under `analog.<kind of site>.<node>.<place>`.

The names follow from where a module sits, not from the order of the edits, so a checkpoint fits any network with
the same modules in the same places.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import Unsharded, children_by_name
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Added
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.errors import GraphError, display
from analognn.graph.model.child_view import without_views
from analognn.graph.model.index import ModelIndex

PREFIX = "analog"


def _node(key: str) -> str:
    return display(key).replace(".", "/")  # a dot would read as another level, to `get_submodule` for one


def placed(edit_list: EditList) -> Iterator[tuple[tuple[str, ...], Added]]:
    counts: dict[tuple[str, str], int] = {}
    for edit, key, added in edit_list.added():
        node = edit.group, _node(key)
        counts[node] = position = counts.get(node, -1) + 1
        yield (node if isinstance(edit, Conversion) else (*node, str(position))), added


def build_tree(edit_list: EditList) -> nn.Module:
    tree = Unsharded()
    for (*branches, leaf), added in placed(edit_list):
        module: nn.Module = tree
        for name in branches:
            module = children_by_name(module).setdefault(name, nn.Module())
        children_by_name(module)[leaf] = added.module
    return tree


def shared_keys(tree: nn.Module, source: nn.Module) -> dict[str, Tensor]:
    """The entries of the tree's state that are the source's own tensors, as when a replacement wraps its layer."""
    own = {id(tensor) for tensor in (*source.parameters(), *source.buffers())}
    return {key: value for key, value in tree.state_dict(keep_vars=True).items() if id(value) in own}


def fit_checkpoint(edit_list: EditList, index: ModelIndex, given: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Make ready to load `given`, a checkpoint's entries under `analog.`, which may have met other branches.

    A layer that only the checkpoint has met gets a stand-in. For one that only this network has met, and for
    everything if the checkpoint is a digital model's, the result has the initial state. It also names those layers.
    """
    nodes = dict.fromkeys(key.split(".")[1] for key in given if key.startswith(f"{Conversion.group}."))
    for conversion in edit_list.of(Conversion):
        built = {_node(layer.name) for layer in edit_list.layers()}
        possible = {_node(name): (name, *rest) for name, rest in conversion.possible_layers(index).items()}
        for node in nodes:  # in the checkpoint's order, which is that of its optimiser's parameters
            if node not in built and (known := possible.get(base := node.partition(":")[0])) is not None:
                _splice_like(edit_list, conversion.stand_in(known[0] + node[len(base) :], *known[1:]), given)
        conversion.state.loaded = frozenset(name for name in conversion.added if _node(name) in nodes)
    # An optimiser's state goes by the order of the parameters, which is the order in which the layers were met.
    order = {node: at for at, node in enumerate(dict.fromkeys(tuple(key.split(".")[:2]) for key in given))}
    for edit in edit_list.edits:
        edit.sort(lambda key, group=edit.group: order.get((group, _node(key)), len(order)))  # type: ignore[misc]
    absent = {layer.name for layer in edit_list.layers() if layer.late and _node(layer.name) not in nodes}
    skipped = set(map(_node, absent))
    initial = {
        ".".join((*names, key)): value
        for names, added in placed(edit_list)
        if not given or (("on_chip" in names[0] or len(names) == 2) and names[1].partition("[")[0] in skipped)
        for key, value in added.initial.items()
    }
    return initial, absent


def _splice_like(edit_list: EditList, layer: MappedLayer, given: Mapping[str, Any]) -> None:
    """A stand-in may have its rows and outputs the wrong way round, so the checkpoint says which tiles it has."""
    nodes = {tuple(key.split(".")[:2]) for key in given}
    for point in layer.points():
        for tile in itertools.count():
            edge = layer.edge(point, tile)
            if nodes.isdisjoint((f"{way}on_chip_{point}", _node(edge.key)) for way in ("", "grad_")):
                break
            edit_list.at(edge, layer.device)


class Children(MutableMapping[str, Any]):
    """A network's submodules: the source's as they are now, and then the tree, if it holds anything.

    `follow_model` is called before they are listed, so that a new layer's chip is among them.
    """

    def __init__(self, source: nn.Module, edit_list: EditList, follow_model: Callable[[], None]) -> None:
        self._source, self._edits, self._follow_model = children_by_name(source), edit_list, follow_model
        self._tree: tuple[Any, nn.Module] = (None, nn.Module())

    @property
    def tree(self) -> nn.Module:
        state = tuple(self._edits.edits), self._edits.size()
        if self._tree[0] != state:
            self._tree = state, build_tree(self._edits)
        return self._tree[1]

    def copy(self) -> dict[str, Any]:
        self._follow_model()
        return dict(self._source.items()) | ({PREFIX: self.tree} if self._edits.size() else {})

    def __getitem__(self, name: str) -> Any:
        return self.tree if name == PREFIX and self._edits.size() else self._source[name]

    def __setitem__(self, name: str, module: Any) -> None:
        if name != PREFIX:
            self._source[name] = without_views(module)
        elif module is not self.tree:  # code that walks the children may put each back
            raise GraphError(f'"{PREFIX}" is where edits keep their state, and cannot be replaced. Use another name.')

    def __delitem__(self, name: str) -> None:
        del self._source[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.copy())

    def __len__(self) -> int:
        return len(self._source) + bool(self._edits.size())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()
