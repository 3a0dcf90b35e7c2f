"""Edits as dicts of their parts, and back. The keys are those of a saved network, so they must keep their meaning."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Added, Detach, Edit, Replace, Route, Rule, Splice
from analognn.graph.edit.sites import LayerSelection


def to_records(edit_list: EditList) -> list[dict[str, Any]]:
    return [_of_conversion(edit) if isinstance(edit, Conversion) else _of_edit(edit) for edit in edit_list.edits]


def _of_conversion(edit: Conversion) -> dict[str, Any]:
    """A chip's layers are left out: they follow from its settings, and their state is in the `state_dict`."""
    settings = dict(edit.state.settings)
    for layer in edit.layers.values():  # one that has been renamed is no longer selected by what configured it
        expected = edit.hardware_for(layer.name, layer.path, settings)
        if dataclasses.is_dataclass(expected) and layer.hardware != expected:
            for name in (field.name for field in dataclasses.fields(expected)):
                if (value := getattr(layer.hardware, name)) != getattr(expected, name):
                    settings.pop(key := (LayerSelection(frozenset([layer.name])), name), None)
                    settings[key] = value
    return {
        "edit": "convert",
        "chip": edit.hardware,
        "only": edit.only,
        "skip": edit.skip,
        "strict": edit.strict,
        "settings": [{"only": only, "name": name, "value": value} for (only, name), value in settings.items()],
        "names": edit.saved_names | {key: one.name for key, one in edit.layers.items() if one.name != key[0]},
        "seed": edit.state.seed,
        "age": edit.state.age,
    }


def _of_edit(edit: Edit) -> dict[str, Any]:
    record: dict[str, Any] = {"edit": type(edit).__name__.lower(), "text": edit.text}
    if isinstance(edit, Splice | Detach | Route):
        record["site"] = edit.edges
    if isinstance(edit, Route):
        record["source"] = edit.source
    if isinstance(edit, Rule):
        record |= {"selection": edit.selection, "function": edit.function}
    copies = {
        key: [
            {"module": one.module, "path": one.path, "following": one.following, "initial": dict(one.initial)}
            for one in group
        ]
        for key, group in edit.added.items()
    }
    return record | {"modules": edit.templates, "shared": edit.shared, "copies": copies}


def from_records(records: Sequence[Mapping[str, Any]]) -> EditList:
    edit_list = EditList()
    for record in records:
        edit_list.add(_conversion(record) if record["edit"] == "convert" else _edit(record))
    return edit_list


def _conversion(record: Mapping[str, Any]) -> Conversion:
    edit = Conversion(record["chip"], record["only"], record["skip"], record["strict"])
    for name in (one["name"] for one in record["settings"]):
        if name not in [field.name for field in dataclasses.fields(record["chip"])]:
            raise ValueError(f"{type(edit.hardware).__name__} has no setting {name!r:.80}")
    edit.saved_names = record["names"]
    edit.state.settings = {(one["only"], one["name"]): one["value"] for one in record["settings"]}
    return edit


def _edit(record: Mapping[str, Any]) -> Edit:
    edit: Edit
    match record["edit"]:
        case "splice":
            edit = Splice(record["site"], record["modules"])
        case "detach":
            edit = Detach(record["site"])
        case "route":
            edit = Route(record["source"], record["site"], record["modules"])
        case "rule":
            edit = Rule(record["text"], record["selection"], record["function"] or record["modules"][0])
        case "replace":
            edit = Replace(record["text"])
        case other:
            raise ValueError(f"{other!r} is no kind of edit")
    edit.shared = list(record["shared"])
    for key, group in record["copies"].items():
        edit.added[key] = [Added(one["module"], one["path"], one["following"]) for one in group]
        for added, one in zip(edit.added[key], group, strict=True):
            added.initial = one["initial"]
    return edit


def calls_named(edit_list: EditList) -> set[str]:
    """The globs on single calls and loose operations, such as "add#1", that edits are attached to."""
    return {glob for edit in edit_list.edits for site in edit.sites() for glob in site.selection.calls}
