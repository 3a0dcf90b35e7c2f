"""What counts as a layer, and which layer each effect belongs to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from analognn.graph.introspect import Conversion, Edit, Plan, Replace, Splice, is_leaf
from analognn.kernels import Elementwise, StraightThrough


def acts_forward(edit: Edit) -> bool:
    return isinstance(edit, Conversion | Replace) or (isinstance(edit, Splice) and not edit.edges.backward)


@dataclass(frozen=True)
class EffectInfo:
    """One effect."""

    layer: str
    name: str  # such as "fc1 outputs.2 Quantize" or "before(fc1)[0] Clamp"
    forward: bool  # False if it acts on gradients
    straight_through: bool


class Layers:
    """A layer is a module with parameters or edits, or a loose product. Attention is one layer, with its children."""

    def __init__(self, plan: Plan) -> None:
        program = plan.program
        self._modules = program.trace.index.modules
        self.parameters: dict[str, dict[Tensor, None]] = {}
        self._loose: dict[str, str] = {}
        for event in program.edge_table.entering:
            if event.is_operation and event.products:
                self._add(event.path, [source for found in event.products for source in found.product.sources])
                self._loose.update((found.product.name, event.path) for found in event.products)
        claimed = {parameter for parameters in self.parameters.values() for parameter in parameters}
        for path, module in self._modules.items():
            if own := [parameter for parameter in module.parameters(recurse=False) if parameter not in claimed]:
                self._add(self._outermost_leaf(path), own)
        self.infos: dict[nn.Module, EffectInfo] = {}
        for path, module, through in _effects(program.trace.index.model, "", False):
            self.infos[module] = EffectInfo(
                self._outermost_leaf(path), f"{path} {type(module).__name__}", True, through
            )
        for edit in program.edit_list.edits:
            for key, group in edit.added.items():
                for position, added in enumerate(group):
                    layer = self.of(edit, key, added.path)
                    self._add(layer, [])
                    site = key if isinstance(edit, Conversion) else f"{edit.group}({key})[{position}]"
                    for path, module, through in _effects(added.module, "", False):
                        name = " ".join(filter(None, (site, path, type(module).__name__)))
                        self.infos[module] = EffectInfo(layer, name, acts_forward(edit), through)

    def of(self, edit: Edit, key: str, path: str) -> str:
        """The layer of what `edit` added under `key` to the module at `path`."""
        by_name = isinstance(edit, Conversion) or edit.group.endswith("param") or "on_chip" in edit.group
        loose = self._loose.get(key.partition("[")[0]) if by_name else None
        return loose or self._outermost_leaf(path)

    def info(self, effect: nn.Module) -> EffectInfo:
        """A chip may also make effects as it runs."""
        return self.infos.get(effect) or EffectInfo("", type(effect).__name__, True, False)

    def _add(self, layer: str, parameters: Sequence[Tensor]) -> None:
        self.parameters.setdefault(layer, {}).update(dict.fromkeys(parameters))

    def _outermost_leaf(self, path: str) -> str:
        names = path.split(".")
        outer = (".".join(names[:count]) for count in range(len(names)))
        return next((one for one in outer if one in self._modules and is_leaf(self._modules[one])), path)


def _effects(module: nn.Module, path: str, through: bool) -> Iterator[tuple[str, nn.Module, bool]]:
    if isinstance(module, Elementwise):
        yield path, module, through
    for name, child in module.named_children():
        yield from _effects(child, f"{path}.{name}".lstrip("."), through or isinstance(module, StraightThrough))


@dataclass
class EffectTally:
    """What one effect did, over all its calls."""

    operands: dict[str, Any]  # of its first call
    elements: int = 0
    clipped: int | None = None  # None for an effect that cannot clip

    @property
    def share(self) -> float | None:
        return None if self.clipped is None else self.clipped / max(self.elements, 1)


class EffectTallies(dict[nn.Module, EffectTally]):
    """An observer for `kernels.observe`."""

    def __call__(self, effect: Elementwise, x: Tensor, y: Tensor, operands: dict[str, Any]) -> None:
        tally = self.setdefault(effect, EffectTally(operands))
        tally.elements += x.numel()
        if (mask := effect.clipped(x.detach(), **operands)) is not None:
            tally.clipped = (tally.clipped or 0) + int(mask.expand_as(x).sum())
