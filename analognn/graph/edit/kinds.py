"""Edits as data. They outlive recordings, and own the modules that they add."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from analognn.graph.edit.sites import ResolvedSite, Selection
from analognn.graph.model.torch_modes import outside_inference_mode


@dataclass(eq=False)
class Added:
    """A module that an edit added, with the state that it began with."""

    module: nn.Module
    path: str  # of the source's module whose training flag it follows
    following: bool | None = None  # the flag that it was last given
    initial: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.initial = copy.deepcopy(self.module.state_dict())


def parts_of(model: nn.Module) -> dict[int, Any]:
    """As the memo of `copy.deepcopy`, this makes a copy go on sharing whatever belongs to `model`."""
    return {id(part): part for part in (*model.modules(), *model.parameters(), *model.buffers())}


class Edit:
    """`group` and the keys of `added` make up the names of its state under `analog.`."""

    group = ""
    rebuilt = 0  # grows when modules in `added` give way or leave, so that `EditList.size` never comes back to a value

    def __init__(self, text: str, templates: Sequence[nn.Module] = ()) -> None:
        self.text = text
        self.templates = list(templates)
        self.shared: list[Any] = []  # parts of the source that the templates refer to, such as a surrogate's layer
        self.added: dict[str, list[Added]] = {}
        self.retired: dict[str, Any] = {}  # what was added for parts that the model has lost, and may get back

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update({"retired": {}} | attributes)

    def sites(self) -> list[ResolvedSite]:
        return []

    def move(self, moves: Mapping[str, tuple[str | None, str]]) -> None:
        """Give the copies for some matches other keys and paths. With None they retire, until their match is back."""
        leaving = {key: self.added.pop(key) for key, (target, _) in moves.items() if target != key}
        for key, group in leaving.items():
            (target, path), self.rebuilt = moves[key], self.rebuilt + 2
            if target is None or target in self.added:
                self.retired[key] = group
            else:
                self.added[target] = group
                for added in group:
                    added.path = path

    def sort(self, position: Callable[[str], int]) -> None:
        if (keys := sorted(self.added, key=position)) != list(self.added):
            self.added, self.rebuilt = {key: self.added[key] for key in keys}, self.rebuilt + 1

    def adopt_templates(self, model: nn.Module) -> None:
        """Take copies, so that the caller's modules are neither used nor changed."""
        parts = parts_of(model) if self.templates else {}
        self.templates = [copy.deepcopy(t, {} if id(t) in parts else dict(parts)) for t in self.templates]
        self.shared = [part for template in self.templates for key, part in parts_of(template).items() if key in parts]

    def modules(self) -> Iterator[nn.Module]:
        return (added.module for group in self.added.values() for added in group)

    def copies(
        self, key: str, path: str, device: torch.device | None, host: nn.Module | None = None
    ) -> list[nn.Module]:
        """The copies of the templates for one match, made when it is first met."""
        if key not in self.added and key in self.retired:
            self.added[key] = self.retired.pop(key)
        if key not in self.added:
            with outside_inference_mode():
                made = [
                    copy.deepcopy(template, {id(part): part for part in self.shared}) for template in self.templates
                ]
                for position, module in enumerate(made):
                    for name, inner in module.named_modules():
                        if (on_splice := getattr(inner, "on_splice", None)) is not None:
                            on_splice(f"{self.group}:{key}:{position}:{name}")
                    if host is not None and (on_attach := getattr(module, "on_attach", None)) is not None:
                        on_attach(host)
                    if device is not None and device.type != "cpu":
                        module.to(device)
                self.added[key] = [Added(module, path) for module in made]
        return [added.module for added in self.added[key]]


class Splice(Edit):
    def __init__(self, edges: ResolvedSite, templates: Sequence[nn.Module]) -> None:
        super().__init__(f"splice({edges.text})", templates)
        self.edges = edges
        self.group = "_".join(filter(None, ("grad" if edges.backward else "", edges.kind, edges.point)))

    def sites(self) -> list[ResolvedSite]:
        return [self.edges]


class Detach(Edit):
    def __init__(self, edges: ResolvedSite) -> None:
        super().__init__(f"detach({edges.text})")
        self.edges = edges

    def sites(self) -> list[ResolvedSite]:
        return [self.edges]


class Route(Edit):
    group = "route"

    def __init__(self, source: ResolvedSite, target: ResolvedSite, templates: Sequence[nn.Module]) -> None:
        super().__init__(f"route({source.text}, {target.text})", templates)
        self.source, self.edges = source, target

    def sites(self) -> list[ResolvedSite]:
        return [self.edges, self.source]


class Rule(Edit):
    group = "rule"

    def __init__(self, text: str, selection: Selection, rule: Callable[..., Any]) -> None:
        super().__init__(text, [rule] if isinstance(rule, nn.Module) else [])
        self.selection = selection
        self.function = None if isinstance(rule, nn.Module) else rule

    def sites(self) -> list[ResolvedSite]:
        return [ResolvedSite(self.text, "rule", self.selection)]


class Replace(Edit):
    group = "replace"
