"""`cost`: running one call, and asking each layer what its part of it took."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph import GraphError, Network, converted_layers
from analognn.graph.introspect import (
    LayerCall,
    MappedLayer,
    Splice,
    copy_tree,
    current_host,
    display,
    is_leaf,
    layer_name,
    layers_computed_by,
    planner_of,
)
from analognn.hardware.costs.record import Cost
from analognn.hardware.costs.timeline import OTHER_PRODUCTS, Timeline
from analognn.hardware.deployment.passes import only_looking
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import DIGITAL, Estimate, LayerUse, StepUse, digital_work, noting_attempts

_PARAMETRIZED = "parametrizations."
_STEP = "In a step, the layers go backward one after another, and each digital product counts three times."
_TABLES = nn.Embedding, nn.EmbeddingBag
_FREE = nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d


def cost(
    net: nn.Module, args: Any, kwargs: dict[str, Any] | None = None, *, technology: Technology | None = None
) -> Cost:
    """Estimate the energy, latency and area of one call of a network on its chips.

    The call runs once, in evaluation mode and on the chip as it is programmed now. The network and torch's generator
    are left as they were. The figures serve to compare designs, and not to predict a chip.

    Args:
        net: A converted network, or a module that contains one.
        args: The input: one tensor, or a tuple of positional arguments. Give real data, since an array's energy
            depends on it.
        kwargs: The keyword arguments of that call.
        technology: The circuits' constants. None is `Technology()`, which has bare components and no overhead.

    Returns:
        A `Cost`, which prints as a table. It has `energy` in J, `latency` in s, `area` in m², `tops_per_watt`, and
        `layers` as rows for a data frame. If a chip has no cost model, it is named, and the totals are NaN.

    Raises:
        TypeError: `net` is no module, `kwargs` is no dict, or `technology` is no `Technology`.
        GraphError: `net` holds no network.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> before = ann.hardware.cost(net, x).energy
        >>> ann.hardware.configure(net, adc_bits=4)
        >>> ann.hardware.cost(net, x).energy < before
        True
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"cost takes a converted network first, not {type(net).__name__}.")
    if not any(isinstance(module, Network) for module in net.modules()):
        raise GraphError("cost found no converted layer. Pass the network that ann.convert returned.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}. Give several inputs as one tuple, and a technology "
            "as technology=."
        )
    technology = checked_technology(technology)
    arguments = args if type(args) is tuple else (args,), dict(kwargs or {})
    with _forgetting_late_layers(net):
        for _ in range(2):  # a call that meets something new may start over, and would count its beginning twice
            with only_looking(net, at_edits=True):
                found, is_sure = _Meter(net, technology).measure(*copy_tree(arguments))
            if is_sure:
                break
    return found


def checked_technology(technology: Technology | None) -> Technology:
    if not isinstance(technology, Technology | None):
        raise TypeError(f"technology is {technology!r:.100}. Give one such as Technology() or Technology.hermes().")
    return technology or Technology()


@contextmanager
def _forgetting_late_layers(net: nn.Module) -> Iterator[None]:
    """What the call is the first to reach is built for it, and taken out again."""
    planners = [planner_of(module) for module in net.modules() if isinstance(module, Network)]
    sizes = [planner.edit_list.size() for planner in planners]
    edits = [edit for planner in planners for edit in planner.edit_list.edits]
    stores = [vars(edit)[name] for edit in edits for name in ("added", "retired", "layers") if name in vars(edit)]
    before = [dict(store) for store in stores]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* ran for the first time")
            yield
    finally:
        if sizes != [planner.edit_list.size() for planner in planners]:
            for edit in edits:
                edit.rebuilt += len(edit.added) + 1  # so that the list's size does not come back to an earlier one
            for store, contents in zip(stores, before, strict=True):
                store.clear()
                store.update(contents)
            for planner in planners:
                planner.replan()


@dataclass
class _Account:
    """All the uses of one layer."""

    estimate: Estimate | None  # None if it is unknown
    vectors: int = 0
    multiply_adds: int = 0
    vectors_back: int = 0  # those for which a training step would make a backward product


class _Entry(NamedTuple):
    name: str
    hardware: str
    account: _Account
    layer: MappedLayer | None = None


class _Meter:
    def __init__(self, net: nn.Module, technology: Technology) -> None:
        self._net, self._technology = net, technology
        self._networks = {path: one for path, one in net.named_modules() if isinstance(one, Network)}
        self._timeline = Timeline(_weights_of(net), net.named_buffers(), technology.digital_rate)
        self._accounts: dict[MappedLayer, _Account] = {}
        self._runs: set[Any] = set()

    def measure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Cost, bool]:
        """The cost, and whether the call is sure to have run just once."""
        learned = self._learned()
        with layers_computed_by(self._compute), self._timeline.watching():
            try:
                self._net(*args, **kwargs)
            except (TypeError, AttributeError) as error:
                if len(args) == 1 and isinstance(args[0], Mapping):
                    error.add_note("The dict was passed as one argument. For keywords, give args=() and kwargs=batch.")
                raise
        return self._record(), len(self._runs) < 2 and learned == self._learned()

    def _learned(self) -> list[tuple[int, int]]:
        return [(one.edit_list.size(), len(one.learned)) for one in map(planner_of, self._networks.values())]

    def _compute(self, call: LayerCall) -> Tensor:
        layer, product, seen = call.layer, call.product, list[Any]()
        self._runs.add(getattr(current_host.get(), "run", None))
        with self._timeline.paused():
            # The hook is inside the corrections of `adapt`, and so sees what the chip itself is given.
            hook = layer.module.register_forward_pre_hook(lambda _, given: seen.append(given))
            with hook, noting_attempts() as attempts:
                y = call.on_chip()
            vectors = y.numel() // max(product.outputs, 1)
            x, matrix, *_ = seen[-1]
            estimate = self._ask(layer, LayerUse(x, matrix, product, vectors, attempts))
            if estimate is not None and getattr(layer.module, "digital_corrections", None) is not None:
                facts = layer.facts()
                estimate += digital_work(
                    vectors * (facts.digital_rows * product.outputs + facts.extra_work), self._technology
                )
        useful = call.x.numel() // max(product.channels, 1) if product.transposed else vectors
        if (account := self._accounts.get(layer)) is None:
            account = self._accounts[layer] = _Account(estimate)
        else:
            account.estimate = account.estimate and estimate and account.estimate.then(estimate)
        account.vectors += vectors
        account.vectors_back += vectors if self._timeline.needs_gradient([call.x]) else 0
        account.multiply_adds += useful * product.rows * product.outputs
        operands = [one for one in (call.x, call.matrix, call.bias) if one is not None]
        self._timeline.occupy(layer, operands, 0.0 if estimate is None else estimate.time, [y])
        return y

    def _ask(self, layer: MappedLayer, use: LayerUse) -> Estimate | None:
        with torch.autocast(use.x.device.type, enabled=False):
            estimate = getattr(layer.module, "cost", lambda *_: None)(use, self._technology)
        if not isinstance(estimate, Estimate | None):
            raise TypeError(
                f"{type(layer.module).__name__}.cost returned {estimate!r:.100}. It must return an "
                "ann.hardware.Estimate, or None if the cost is not known."
            )
        return estimate

    def _idle(self, layer: MappedLayer) -> _Account:
        """A layer that the call has not reached still takes its area."""
        product = layer.product
        x = product.sources[0].new_empty(0, product.channels, *product.shape[2:])
        estimate = self._ask(layer, LayerUse(x, x.new_zeros(()).expand(product.outputs, product.rows), product, 0))
        return _Account(estimate and Estimate({}, 0.0, estimate.area, estimate.tiles, estimate.capacity))

    def _entries(self) -> list[_Entry]:
        entries = []
        for path, network in self._networks.items():
            for layer in (one for one in converted_layers(network) if one.enabled):
                name = f"{path}.{layer.name}" if len(self._networks) > 1 else display(layer.name)
                account = self._accounts.get(layer) or self._idle(layer)
                entries.append(_Entry(name, type(layer.hardware).__name__, account, layer))
        built = (layer.module for one in self._networks.values() for layer in planner_of(one).edit_list.layers())
        on_chips = {inner for module in built for inner in module.modules()}
        for path, module in self._net.named_modules():
            if getattr(module, "is_hardware", False) and module not in on_chips:
                entries.append(_Entry(display(path), type(module).__name__, _Account(None)))
        digital = defaultdict[str, int](int)
        for weight, count in self._timeline.digital.items():
            digital[weight if weight == OTHER_PRODUCTS else layer_name(weight)[0]] += count
        accounts = {name: _Account(digital_work(count, self._technology), 0, count) for name, count in digital.items()}
        return entries + [_Entry(name, DIGITAL, account) for name, account in accounts.items()]

    def _record(self) -> Cost:
        entries, end = self._entries(), self._timeline.end
        found = self._summed(entries, end if end or not self._timeline.digital else math.nan)
        added = [self._added_by_a_step(entry) for entry in entries]
        if not any(more and entry.layer for entry, more in zip(entries, added, strict=True)):
            return found
        steps = []
        for entry, more in zip(entries, added, strict=True):
            account, size = entry.account, entry.account.multiply_adds
            back = account.vectors_back / account.vectors if account.vectors else 1
            whole = replace(account, estimate=account.estimate and more and account.estimate + more)
            label = entry.hardware if more else f"training on {entry.hardware}"
            steps.append(_Entry(entry.name, label, replace(whole, multiply_adds=round(size * (2 + back))), entry.layer))
        step = self._summed(steps, end + sum(more.time for more in added if more))
        return replace(found, training=replace(step, notes=(*step.notes, _STEP)))

    def _added_by_a_step(self, entry: _Entry) -> Estimate | None:
        account, layer = entry.account, entry.layer
        if entry.hardware == DIGITAL:
            return digital_work(2 * account.multiply_adds, self._technology)
        if layer is None or account.estimate is None:
            return None
        use = StepUse(account.estimate, layer.product, account.vectors, account.vectors_back)
        return getattr(layer.module, "step_cost", lambda *_: None)(use, self._technology)

    def _summed(self, entries: list[_Entry], latency: float) -> Cost:
        estimates = [(one.name, one.account.estimate) for one in entries if one.account.estimate is not None]
        components = dict.fromkeys(name for _, estimate in estimates for name in estimate.energy)
        return Cost(
            [_row(entry, components) for entry in entries],
            latency if len(estimates) == len(entries) else math.nan,
            self._technology,
            self._left_out(),
            _notes(estimates, sum(entry.hardware != DIGITAL for entry in entries)),
        )

    def _left_out(self) -> tuple[str, ...]:
        inside = {module for network in self._networks.values() for module in network.modules()}
        around = (one for path, one in self._net.named_modules() if one not in inside and _PARAMETRIZED not in path)
        names = [type(one).__name__ for one in around if is_leaf(one) and not _is_counted(one)]
        for network in self._networks.values():
            leaves = (one for path, one in network.source.named_modules() if path and _PARAMETRIZED not in path)
            names += [type(one).__name__ for one in leaves if is_leaf(one) and not _is_counted(one)]
            splices = planner_of(network).edit_list.of(Splice)
            names += [edit.text for edit in splices if not edit.edges.backward]
        weights = [f'a use of "{name}" in no product' for name in self._timeline.uncounted]
        return tuple(dict.fromkeys(names + weights))


def _weights_of(net: nn.Module) -> list[tuple[str, Tensor]]:
    """With the buffers from which a spectral norm computes its weight. Any other may hold a signal."""
    buffers = ((n, one) for n, one in net.named_buffers() if _PARAMETRIZED in n or n.endswith(("weight_u", "weight_v")))
    return [*net.named_parameters(remove_duplicate=False), *buffers]


def _is_counted(module: nn.Module) -> bool:
    """Or costs nothing. A weight matrix that is in no product is listed by its own name."""
    has_matrix = any(one.ndim > 1 for one in module.parameters()) and not isinstance(module, _TABLES)
    return has_matrix or isinstance(module, _FREE) or getattr(module, "is_hardware", False)


def _row(entry: _Entry, components: Iterable[str]) -> dict[str, Any]:
    name, hardware, account, layer = entry
    estimate, product = account.estimate, None if layer is None else layer.product
    known = estimate or Estimate(dict.fromkeys(components, math.nan), math.nan, math.nan)
    return {
        "layer": name,
        "hardware": hardware,
        "vectors": None if product is None else account.vectors,
        "tiles": known.tiles or None,
        "use": product.rows * product.outputs / known.capacity if product and known.capacity else None,
        "multiply_adds": account.multiply_adds,
        "energy": math.nan if estimate is None else math.fsum(estimate.energy.values()),
        "time": known.time,
        "area": known.area,
        **{f"{component}_energy": known.energy.get(component, 0.0) for component in components},
    }


def _notes(estimates: list[tuple[str, Estimate]], layers: int) -> tuple[str, ...]:
    """Each once, with the layers that it is about."""
    about = defaultdict[str, list[str]](list)
    for name, estimate in estimates:
        for note in estimate.notes:
            about[note].append(name)
    return tuple(
        f"In {'all layers' if len(names) == layers > 1 else quoted(names, limit=3)}, {note.rstrip('.')}."
        for note, names in about.items()
    )
