"""The state that edits add, as a tree of modules under `analog.<kind of site>.<node>.<place>`.

The names follow from where a module sits, not from the order of the edits, so a checkpoint fits any network with
the same modules in the same places.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from analognn._torch_private import children_by_name
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Added
from analognn.graph.errors import display

PREFIX = "analog"


def placed(edit_list: EditList) -> Iterator[tuple[tuple[str, ...], Added]]:
    counts: dict[tuple[str, str], int] = {}
    for edit, key, added in edit_list.added():
        # A dot would read as another level, to `get_submodule` for one.
        node = edit.group, display(key).replace(".", "/")
        counts[node] = position = counts.get(node, -1) + 1
        yield (node if isinstance(edit, Conversion) else (*node, str(position))), added


def build_tree(edit_list: EditList) -> nn.Module:
    tree = nn.Module()
    for (*branches, leaf), added in placed(edit_list):
        module = tree
        for name in branches:
            module = children_by_name(module).setdefault(name, nn.Module())
        children_by_name(module)[leaf] = added.module
    return tree


def shared_keys(tree: nn.Module, source: nn.Module) -> dict[str, Tensor]:
    """The entries of the tree's state that are the source's own tensors, as when a replacement wraps its layer."""
    own = {id(tensor) for tensor in (*source.parameters(), *source.buffers())}
    return {key: value for key, value in tree.state_dict(keep_vars=True).items() if id(value) in own}


def initial_state(edit_list: EditList) -> dict[str, Any]:
    return {
        ".".join((*names, key)): value for names, added in placed(edit_list) for key, value in added.initial.items()
    }


class Children(Mapping[str, Any]):
    """A network's submodules: the source's as they are now, and then the tree, if it holds anything."""

    def __init__(self, source: nn.Module, edit_list: EditList) -> None:
        self._source, self._edits = children_by_name(source), edit_list
        self._tree: tuple[Any, nn.Module] = (None, nn.Module())

    @property
    def tree(self) -> nn.Module:
        state = tuple(self._edits.edits), self._edits.size()
        if self._tree[0] != state:
            self._tree = state, build_tree(self._edits)
        return self._tree[1]

    def __getitem__(self, name: str) -> Any:
        return self.tree if name == PREFIX and self._edits.size() else self._source[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._source, *[PREFIX] * bool(self._edits.size())])

    def __len__(self) -> int:
        return len(self._source) + bool(self._edits.size())
