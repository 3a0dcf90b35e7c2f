"""A plan as a table of layers, for people to read."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from analognn._display import Part, Table, Tabular, as_text
from analognn.graph.chip import LayerFacts
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.kinds import Detach, Route, Rule, Splice
from analognn.graph.edit.sites import Edge, module_path
from analognn.graph.engines.plan import Plan
from analognn.graph.errors import display
from analognn.graph.lower.program import Program
from analognn.graph.model.reads import Obstacle
from analognn.graph.recording.trace import ModuleCall
from analognn.graph.views.networkx_graphs import describe, hardware_of


class Summary(Tabular, str):
    """The table of layers from `net.summary()`, as text.

    Attributes:
        analog_share: The fraction of the multiply-accumulates that are on chips.
    """

    analog_share: float
    _shown: tuple[Part, ...] = ()  # an older pickle has only the text

    def _parts(self) -> tuple[Part, ...]:
        return self._shown or (str(self),)


def summarise(plan: Plan, obstacle: Obstacle | None) -> Summary:
    program, trace = plan.program, plan.program.trace
    kinds: dict[str, str] = {}
    chips: dict[str, str] = {}
    edits: dict[str, dict[str, None]] = defaultdict(dict)
    notes: dict[str, dict[str, None]] = defaultdict(dict)
    applied = _note_edits(program, edits)
    for call in trace.root.walk():
        if isinstance(call, ModuleCall) and call in program.edge_table.entering:
            row, reason = display(call.path), program.opacity.reasons.get(call)
            reason = reason or (obstacle.reason if obstacle is not None and obstacle.path == call.path else call.doubt)
            if reason:
                notes[row][f"opaque: {reason}"] = None
            if call.module is not trace.index.modules[call.path]:
                notes[row][f"replaces {type(trace.index.modules[call.path]).__name__}"] = None
            if getattr(call.module, "is_hardware", False):
                notes[row]["runs on its own device"] = None
            if call.leaf or reason or row in edits:
                kinds[row] = type(call.module).__name__
        for found in call.products:
            kinds.setdefault(found.product.name, "product")
    for step in program.steps:
        chips.update({name: type(hardware).__name__ for name, hardware in hardware_of(step).items()})
    facts = {layer.name: layer.facts() for layer in program.edit_list.layers()}
    layouts = {
        layer.name: (f"{layer.product.rows} × {layer.product.outputs}", *facts[layer.name][:2])
        for layer in program.edit_list.layers()
    }
    for name in chips:
        notes[name].update(dict.fromkeys(facts[name].notes))
    analog, total = _note_digital_work(program, facts, notes)
    headers = ["layer", "type", "hardware", *(("matrix", "tiles", "range") if chips else ()), "edits", "notes"]
    rows = []
    for row in {**kinds, **chips, **edits, **notes}:
        layout = layouts[row] if row in chips else ("", "", "") if chips else ()
        rows.append((row, kinds.get(row, ""), chips.get(row, ""), *layout, *map("\n".join, (edits[row], notes[row]))))
    lines = sorted({repr(hardware) for step in program.steps for hardware in hardware_of(step).values()})
    share = analog / total if total else 0.0
    shown = f"{min(share, 0.999):.1%}" if analog < total else f"{share:.1%}"  # never round up to all
    lines.append(f"Analog multiply-accumulates: {shown} ({analog:,} of {total:,} for the recorded input).")
    idle = (edit for edit in program.edit_list.edits if isinstance(edit, Splice | Detach | Route | Rule))
    lines += [f"{edit.text} meets nothing in this recording." for edit in idle if edit not in applied]
    lines += [f"{edit} is applied, but the graphs and analyses cannot show it." for edit in program.out_of_reach]
    if obstacle is not None:
        lines.append(f"The model's own code runs, with the edits applied as it goes, because {obstacle}.")
    elif plan.why_stepwise is not None:
        lines.append(f"Runs on the stepwise engine, because {plan.why_stepwise}.")
    parts = Table(headers, rows), "\n".join(lines)
    summary = Summary(as_text(parts))
    summary.analog_share, summary._shown = share, parts
    return summary


def _note_edits(program: Program, edits: dict[str, dict[str, None]]) -> set[object]:
    applied: set[object] = set()
    layers = [layer for step in program.steps if step.node is not None for layer in step.node.layers]
    for edge in (*(edge for _, edge in program.edge_table), *(edge for layer in layers for edge in layer.edges())):
        row, where = _row(edge)
        for edit in program.edit_list.near(edge.lookup):
            if isinstance(edit, Splice | Detach | Route) and edit.edges.covers(edge):
                applied.add(edit)
                what = ", ".join(describe(added.module) for added in edit.added.get(edge.key, ()))
                if isinstance(edit, Route):
                    what = f"route from {edit.source.text} {what}".rstrip()
                gradient = not isinstance(edit, Splice) or edit.edges.backward
                edits[row][f"{'grad ' if gradient else ''}{where}: {what or 'detached'}"] = None
    for event in program.edge_table.entering:
        rules = [e for e in program.edit_list.near(event.path) if isinstance(e, Rule) and e.selection.matches(event)]
        applied.update(rules[-1:])
        if rules and (runner := program.edit_list.rule_for(event, getattr(event, "module", None), None)) is not None:
            edits[event.name if event.is_operation else display(event.path)][f"backward: {describe(runner.rule)}"] = (
                None
            )
    return applied


def _row(edge: Edge) -> tuple[str, str]:
    frame = edge.frame
    if edge.point:
        return frame.path, f"on chip, {edge.point}"
    if edge.kind == "param":
        path, _, name = frame.path.rpartition(".")
        return display(path), name
    where = f"from {edge.producers[-1].name}" if edge.kind == "between" else edge.kind
    if frame.is_operation:
        return frame.name, where
    return display(module_path(frame)), where + (f" #{frame.number}" if frame.number > 1 else "")


def _note_digital_work(
    program: Program, facts: dict[str, LayerFacts], notes: dict[str, dict[str, None]]
) -> tuple[int, int]:
    conversions = program.edit_list.of(Conversion)
    analog = total = 0
    for frame, found, count in program.trace.work:
        total += count
        if found is not None and any(conversion.covers(found.parameter, frame) for conversion in conversions):
            product, own = found.product, facts.get(found.product.name, LayerFacts())
            vectors = count // max(product.rows * product.outputs, 1)
            analog += count - vectors * own.digital_rows * product.outputs
            total += round(vectors * own.extra_work)
        elif found is None:
            notes[display(frame.path)]["digital: a product without a plain weight matrix"] = None
        else:
            skipped = any(conversion.skips(found.parameter, frame) for conversion in conversions)
            why = "skipped" if skipped else "outside only=" if conversions else "not converted"
            notes[found.product.name][f"digital: {why}"] = None
    for use in program.trace.digital:
        if use.kind != "exported" or not conversions:
            weight = (
                use.parameter
                or f"a weight that is {'not registered' if use.kind == 'unregistered' else f'an {use.kind}'}"
            )
            notes[display(module_path(use.operation))][f"digital: {weight} is used in {use.label}"] = None
    for path, module in program.trace.index.modules.items() if conversions else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            notes[display(path)]["digital: a table look-up"] = None
    return analog, total
