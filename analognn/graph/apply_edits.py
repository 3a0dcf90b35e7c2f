"""Making edits: resolving what the user wrote, checking it against the recording, and undoing what fails."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from analognn._wording import quoted
from analognn.graph.edit.handle import Handle
from analognn.graph.edit.kinds import Added, Detach, Edit, Replace, Route, Rule, Splice
from analognn.graph.edit.mapped_layer import MappedLayer
from analognn.graph.edit.sites import (
    Edge,
    ResolvedSite,
    Selection,
    Selector,
    Site,
    listed,
    module_path,
    no_match,
    select,
    select_layers,
    show,
)
from analognn.graph.engines.plan import Plan
from analognn.graph.engines.planner import Planner, Recording
from analognn.graph.errors import GraphError
from analognn.graph.lower.program import Program, RouteEdge
from analognn.graph.model.index import within
from analognn.graph.model.rng_state import generators_restored
from analognn.graph.recording.trace import Event, Frame, ModuleCall, TracedValue


def splice(planner: Planner, site: Site, modules: Sequence[nn.Module]) -> Handle:
    if not modules:
        raise TypeError(f"splice({site}) has nothing to insert. Pass one or more modules after the site.")
    edit = Splice(planner.resolve(site), _checked_modules("splice", modules))
    with _adding(planner, edit) as handle:
        for value, edge in matching_edges(planner, edit.edges, site):
            edit.copies(edge.key, edge.path, value.device)
        if _may_be_out_of_reach(edit.edges):
            _check_reach(planner, edit)
    return handle


def detach(planner: Planner, site: Site) -> Handle:
    edit = Detach(planner.resolve(site))
    with _adding(planner, edit) as handle:
        matching_edges(planner, edit.edges, site)
        if _may_be_out_of_reach(edit.edges):
            _check_reach(planner, edit)
    return handle


def route(planner: Planner, source: Site, target: Site, modules: Sequence[nn.Module]) -> Handle:
    edit = Route(planner.resolve(source), planner.resolve(target), _checked_modules("route", modules))
    if source.point or target.point:
        raise GraphError(f"{edit.text}: a route cannot begin or end inside a chip. Use before() or after() the layer.")
    with _adding(planner, edit) as handle:
        matching_edges(planner, edit.source, source)
        for value, edge in matching_edges(planner, edit.edges, target):
            edit.copies(edge.key, edge.path, value.device)
        plan = _check_reach(planner, edit)
        for back in plan.backward:  # building it finds a cycle
            if back.link is not None and back.link.route is edit:
                _check_shape(plan.program, back.link)
    return handle


def set_backward(planner: Planner, selector: Selector, rule: Callable[..., Any]) -> Handle:
    text = f"set_backward({show(selector)})"
    if not callable(rule) or isinstance(rule, type):
        raise TypeError(f"{text}: the rule is {show(rule)}. Pass a function of (grad, call), or a module instance.")
    edit = Rule(text, select(selector, planner.current_index(), text), rule)
    with _adding(planner, edit) as handle:
        for event in matching_calls(planner, edit.selection, text, selector):
            module = event.module if isinstance(event, ModuleCall) else None
            planner.edit_list.rule_for(event, module, event.inputs[0].device if event.inputs else None)
        _check_reach(planner, edit)
    return handle


def replace(planner: Planner, selector: Selector, factory: Callable[[nn.Module], nn.Module]) -> Handle:
    text = f"replace({show(selector)})"
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"{text} takes a function from the old module to the new one: lambda module: {show(factory)}.")
    index, edit = planner.current_index(), Replace(text)
    selection = select(selector, index, text)
    for event in matching_calls(planner, selection, text, selector):
        if event.is_operation:
            raise GraphError(f'{text}: "{event.name}" is a loose operation, not a module. Use splice() round it.')
        key = event.path if event.path in selection.paths else f"{event.path}#{event.number}"
        if key not in edit.added:
            module = factory(index.modules[event.path])
            if not isinstance(module, nn.Module):
                raise GraphError(f'{text}: the factory returned {show(module)} for "{event.name}". Return a module.')
            edit.added[key] = [Added(module, event.path)]
    with _adding(planner, edit) as handle:
        planner.example_plan()
    return handle


@contextmanager
def _adding(planner: Planner, edit: Edit) -> Iterator[Handle]:
    def changed() -> None:
        (planner.reset if isinstance(edit, Replace) else planner.replan)()

    def remove(edit: Edit) -> None:
        with planner.lock:
            planner.edit_list.remove(edit)
            changed()

    with planner.lock:
        edit.adopt_templates(planner.source)
        planner.edit_list.add(edit)
        changed()
        try:
            yield Handle(edit, remove)
        except BaseException:
            remove(edit)
            raise
        planner.follow_training_flags()


def _checked_modules(edit: str, modules: Sequence[nn.Module]) -> Sequence[nn.Module]:
    for module in modules:
        if not isinstance(module, nn.Module):
            fix = f"Write {show(module)}(...)." if isinstance(module, type) else "Wrap it in an nn.Module."
            raise TypeError(f"{edit}() takes module instances, not {show(module)}. {fix}")
    return modules


def _may_be_out_of_reach(edges: ResolvedSite) -> bool:
    """Only some edits can fall where they cannot work. Others skip the planning, so many edits stay cheap."""
    return edges.kind == "between" or bool(edges.selection.calls)


def _check_reach(planner: Planner, edit: Edit) -> Plan:
    plan = planner.example_plan()
    if edit.text in plan.program.out_of_reach:
        raise plan.program.out_of_reach[edit.text]
    return plan


def _recordings(planner: Planner) -> Iterator[Recording]:
    example = planner.example_recording()
    yield example
    yield from (recording for recording in planner.all_recordings() if recording is not example)


def matching_calls(planner: Planner, selection: Selection, what: str, selector: Selector) -> list[Event]:
    """The selected calls, in running order; then stand-ins for those on branches that no recording has taken."""
    found: dict[str, Event] = {}
    for recording in _recordings(planner):
        for event in recording.edge_table.entering:
            if selection.matches(event):
                found.setdefault(event.name, event)
    for event in _unseen(planner, selection, list(found.values())):
        found[event.name] = event
    if not found:
        raise no_match(what, selector, (event.name for event in planner.example_recording().edge_table.entering))
    return list(found.values())


def _unseen(planner: Planner, selection: Selection, seen: Sequence[Frame]) -> list[Event]:
    recording = planner.example_recording()
    trace, ran = recording.trace, {event.path for event in recording.edge_table.entering}
    waiting = sorted(selection.paths.intersection(trace.index.modules) - ran - {frame.path for frame in seen})
    if not waiting:
        return []
    branching = {
        module_path(event)
        for event in trace.root.walk()
        if trace.sketch or any(getattr(event, name, None) is not None for name in ("reason", "doubt", "answer"))
    }
    taken = [frame.path for frame in seen if not frame.is_operation]
    events: list[Event] = []
    for path in waiting:
        module = trace.index.modules[path]
        runnable = type(module).forward is not nn.Module.forward
        may_run = path in planner.has_run or any(within(path, outer) for outer in branching)
        if runnable and may_run and not any(within(path, p) for p in taken):
            events.append(ModuleCall(path, 1, None, module=module))
            taken.append(path)
    return events


def matching_edges(planner: Planner, edges: ResolvedSite, site: Site) -> list[tuple[TracedValue, Edge]]:
    if site.point:
        layers = [layer for layer in _on_chips(planner, site) if edges.layers.includes(layer.name, layer.path)]
        for layer in layers:
            layer.check_point(edges)
        return [(TracedValue(None, device=one.device), e) for one in layers for e in one.edges() if edges.covers(e)]
    found: dict[str, tuple[TracedValue, Edge]] = {}
    for recording in _recordings(planner):
        for value, edge in recording.edge_table:
            if edges.covers(edge):
                found.setdefault(edge.name, (value, edge))
    if edges.kind in ("before", "after"):
        for event in _unseen(planner, edges.selection, [edge.frame for _, edge in found.values()]):
            found[event.name] = TracedValue(None), Edge(edges.kind, event)
    if found:
        return list(found.values())
    if edges.kind == "param":
        raise GraphError(f"{edges.text} matches no floating-point parameter that the model uses.")
    for selection, selector in zip((edges.selection, edges.sources), reversed(site.selectors), strict=False):
        matching_calls(planner, selection, edges.text, selector)
    if edges.kind == "between":
        raise GraphError(
            f"{edges.text} matches no edge: nothing passes directly from one to the other. "
            "net.forward_graph shows what lies between them."
        )
    other = "after" if edges.kind == "before" else "before"
    raise GraphError(
        f"{edges.text} matches no floating-point tensor. Integers carry no noise: try {other}() or param()."
    )


def _on_chips(planner: Planner, site: Site) -> list[MappedLayer]:
    """All converted layers. Each of the site's selectors must match one, or one that has yet to run."""
    known = planner.known_layers()
    for one in listed(site.selectors[0]):
        chosen = select_layers(one, planner.index, known, repr(site))
        if not any(map(chosen.includes, known, known.values())):
            fix = f"The converted layers are {quoted(known)}." if known else "Convert the model first."
            raise GraphError(f"{site}: {show(one)} is on no chip. {fix}")
    return planner.edit_list.layers()


def _check_shape(program: Program, link: RouteEdge) -> None:
    source, target = program.slots[link.tap.outputs[0]], program.slots[link.target]
    if source.shape is None or target.shape is None:
        return
    grad = torch.zeros(source.shape, dtype=source.dtype, device=source.device)
    try:
        with generators_restored(), torch.no_grad():
            shape = grad.shape if link.effects is None else copy.deepcopy(link.effects.chain)(grad).shape
    except RuntimeError as error:
        raise GraphError(
            f'The modules of "{link.name}" fail on a gradient of shape {tuple(grad.shape)}: {error}'
        ) from error
    if shape != target.shape:
        raise link.mismatch(shape, target.shape)
