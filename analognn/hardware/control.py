"""Operating the chips of a converted network. Each function reaches any chip through the hooks of `ChipLayer`."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analognn import graph
from analognn._wording import suggest
from analognn.graph.introspect import Conversion, chosen_conversions, display
from analognn.hardware import after_step
from analognn.hardware.batches import call_with
from analognn.hardware.chip_row import ChipRow
from analognn.hardware.layer import ChipLayer, ProgrammedLayer
from analognn.kernels import derive, stream_id


def calibrate(net: nn.Module, batches: Iterable[Any]) -> None:
    """Set each layer's input range from typical inputs.

    The network runs in evaluation mode, without gradients. If a batch fails, no range changes. A layer that no batch
    reaches gets no range, and warns when it runs.

    Args:
        net: A converted network, or a module that contains one.
        batches: Each is a tensor, a tuple of arguments or a dict of keywords for `net`. Leave the labels out.
            A list, tuple or dict that is like the first argument of the example call is passed as that argument.

    Raises:
        TypeError: `batches` is a single batch, or a batch does not fit the model's arguments.
        ValueError: There are no batches, or no converted layers.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.calibrate(net, [x])
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(f"calibrate takes a list of batches, not one {type(batches).__name__}. Pass [batch].")
    conversions = _conversions(net, "calibrate")
    with ExitStack() as stack, evaluating(net):
        for conversion in conversions:
            conversion.state.calibration = stack  # for the layers that these batches are the first to reach
            stack.callback(setattr, conversion.state, "calibration", None)
        for layer in _hooked(conversions):
            stack.enter_context(layer.module.calibration())
        count = 0
        for count, batch in enumerate(batches, 1):
            try:
                call_with(net, batch)
            except TypeError as error:
                error.add_note(
                    f"calibrate passed all of batch {count} to the network. "
                    "If it holds labels, leave them out: calibrate(net, (x for x, y in loader)). "
                    "If the model takes it as one argument, wrap it in a tuple: calibrate(net, [(batch,)])."
                )
                raise
        if not count:
            raise ValueError("calibrate got no batches. Pass at least one; an iterator can be used only once.")
    for conversion in conversions:
        conversion.state.calibrated = True
        conversion.expect_ranges()


def configure(net: nn.Module, only: Any = None, **fields: Any) -> None:
    """Change the settings of a converted network's chips, also for layers that have yet to run.

    Ranges, seeds and ages stay, but another kind of device starts new. If any value is refused, nothing changes.

    Args:
        net: A converted network, or a module that contains one.
        only: Modules with their descendants, as for `ann.before`, or the name of a layer. None means all layers.
        **fields: The new settings, named as in the chip's description. Each goes to the chips that have it.

    Raises:
        ValueError: No chip has such a setting, a value is out of its limits, or `only` selects no converted layer.
        TypeError: A value is of the wrong type.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.configure(net, only="2", adc_bits=6, out_noise=0.1)
    """
    targets = _targets(net, "configure", only)
    known = sorted({name for _, conversion, _ in targets for name in _settings(conversion)})
    if unknown := [name for name in fields if name not in known]:
        hint = suggest(unknown[0], known) if known else "A chip needs a dataclass description and a ChipLayer for that."
        raise ValueError(f"configure found no setting {unknown[0]!r} on {_kinds(one[1] for one in targets)}. {hint}")
    changes, kept = [], []
    for planner, conversion, chosen in targets:
        own = {name: value for name, value in fields.items() if name in _settings(conversion)}
        # The newest come last, so that they win over an earlier call with another selection.
        older = {key: old for key, old in conversion.state.settings.items() if key[0] != chosen or key[1] not in own}
        kept.append(older | {(chosen, name): value for name, value in own.items()})
        for name, path in _waiting(planner, conversion, chosen).items():
            conversion.hardware_for(name, path, kept[-1])  # refuses now what such a layer could not be built with
        for layer in _hooked([conversion], chosen) if own else ():
            changes.append((layer, hardware := dataclasses.replace(layer.module.hardware, **own)))
            layer.module.check_settings(hardware)
    for layer, hardware in changes:
        layer.configure(hardware)
    for (planner, conversion, _), settings in zip(targets, kept, strict=True):
        conversion.state.settings = settings
        planner.reconfigured(conversion)


def program(net: nn.Module, seed: int = 0) -> None:
    """Write the weights to one simulated chip, at its earliest age. The trained weights stay as they are.

    Args:
        net: A converted network, or a module that contains one.
        seed: Picks the chip, and so its programming errors and faults. From 0 to 2**63 - 1.

    Raises:
        TypeError: The seed is no whole number.
        ValueError: It is out of range, or there are no converted layers.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.program(net, seed=3)
    """
    seed = _checked_seed(seed)
    conversions = _conversions(net, "program")
    for layer in _hooked(conversions):
        layer.module.program(seed, layer.product)
    for conversion in conversions:
        conversion.state.seed, conversion.state.age, conversion.state.loaded = seed, None, frozenset()


def drift(net: nn.Module, seconds: float) -> None:
    """Set the age of the chip, which applies in evaluation mode. A layer whose weights change afterwards is new again.

    Args:
        net: A converted network, or a module that contains one.
        seconds: The time since programming. It does not add to an earlier age.

    Raises:
        TypeError: `seconds` is no number.
        ValueError: It is negative, the device's model does not cover it, or nothing in the network ages.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.drift(net, 86_400)
        >>> y = net.eval()(x)
    """
    seconds = _checked_age(seconds)
    for layer in _ageing(net, [seconds]):
        layer.module.drift(seconds, layer.product)
    for conversion in _conversions(net, "drift"):
        conversion.state.age, conversion.state.loaded = seconds, frozenset()
        conversion.state.aged_with = conversion.state.settings


def step(net: nn.Module) -> None:
    """Do what follows an optimiser's step: set input ranges, move gains, and clip weights.

    A `torch.optim` optimiser that holds the network's parameters does this by itself. Call it after a hand-written
    update, or after copying master weights back. It concerns the layers that have run in training mode since the last
    step, so a second call does nothing. Frozen weights are not clipped. Under DDP, every rank must call it.

    Args:
        net: A converted network, or a module that contains one.

    Raises:
        GraphError: There are no converted layers.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> net(x).square().mean().backward()
        >>> with torch.no_grad():
        ...     for parameter in net.parameters():
        ...         parameter -= 0.1 * parameter.grad
        >>> ann.hardware.step(net)
    """
    _conversions(net, "step")
    modules = set(net.modules())
    after_step.fire(lambda module, _: module in modules)


def evaluate_chips(
    net: nn.Module,
    metric: Callable[[Any], Any],
    *,
    chips: int | Iterable[int] = 10,
    ages: Iterable[float] | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Measure a network on many simulated chips, at many ages.

    A row keeps its seed and age even if the metric changes, swaps or loads the weights. Afterwards the chips, the
    training flags and torch's generator are as they were. What the metric did to the model's own weights stays.

    Args:
        net: A converted network, or a module that contains one.
        metric: A function of the network that returns a number, or a dict of them. It runs in evaluation mode, without
            gradients, and with noise that depends only on the chip's seed.
        chips: The number of chips, or their seeds.
        ages: Times since programming, in seconds. None measures each chip when it is new.
        progress: Whether to show a progress bar.

    Returns:
        A row for each chip and age. It holds `seed`, `age`, and the metric's number as `value` or its dict's entries.

    Raises:
        TypeError: `chips` or `ages` is of the wrong type.
        ValueError: Either is empty, the device does not cover an age, or the metric returns nothing. Or the metric last
            ran a layer at another seed or age, or in a training mode that passes the devices by.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> rows = ann.hardware.evaluate_chips(net, lambda net: net(x).std(), chips=2, ages=[0, 3600], progress=False)
        >>> [(row["seed"], row["age"]) for row in rows]
        [(0, 0.0), (0, 3600.0), (1, 0.0), (1, 3600.0)]
    """
    from tqdm.auto import tqdm

    if isinstance(chips, bool) or not isinstance(chips, numbers.Integral | Iterable):
        raise TypeError(f"chips is {chips!r}. Give the number of chips, or a list of their seeds.")
    if ages is not None and not isinstance(ages, Iterable):
        raise TypeError(f"ages is {ages!r}. Give a list of seconds, such as [{ages!r}].")
    seeds = [_checked_seed(seed) for seed in (chips if isinstance(chips, Iterable) else range(chips))]
    times = None if ages is None else [_checked_age(age) for age in ages]
    if not seeds or times == []:
        raise ValueError(f"evaluate_chips got chips={chips!r} and ages={ages!r}. It needs at least one of each.")
    if times:
        _ageing(net, times)
    moments: list[Any] = times or [None]
    rows = []
    bar = tqdm(total=len(seeds) * len(moments), desc="chips", disable=not progress)
    with bar, _restoring(net), torch.random.fork_rng(devices=[]):
        for seed, age in itertools.product(seeds, moments):
            with evaluating(net), _on_one_chip(net, ChipRow(seed, age)):
                torch.default_generator.manual_seed(derive(seed, stream_id("evaluation")))
                rows.append({"seed": seed, "age": age} | _columns(metric(net)))
            bar.update()
    return rows


@contextmanager
def _on_one_chip(net: nn.Module, row: ChipRow) -> Iterator[None]:
    """Program and age the chip of one row, and afterwards refuse the row if something else was measured."""
    program(net, row.seed)
    if row.age is not None:
        drift(net, row.age)
    conversions = _conversions(net, "evaluate_chips")
    try:
        for conversion in conversions:
            conversion.state.row = row  # for the layers that the metric is the first to reach
        for layer in _hooked(conversions):
            if isinstance(layer.module, ProgrammedLayer):
                layer.module.chip_row = row
        yield
    finally:
        mismatches = row.close()
    if row.age is not None:
        _ageing(net, [row.age])  # the metric may have changed the device, or built the first layers
    for layer in _hooked(conversions):
        if mismatch := mismatches.get(layer.module):
            raise ValueError(
                f"The row for seed {row.seed} and age {row.age} would be mislabelled: the metric last ran "
                f'"{display(layer.name)}" {mismatch}.'
            )


def _conversions(net: nn.Module, caller: str) -> list[Conversion]:
    return [conversion for _, conversion, _ in _targets(net, caller, None)]


def _targets(net: nn.Module, caller: str, only: Any) -> list[tuple[Any, Conversion, Any]]:
    """Each conversion in which `only` selects a layer, built or not, with its planner and the selection."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"{caller} takes a converted network first, not {type(net).__name__}.")
    found = [one for one in chosen_conversions(net, only) if one[1].chosen(one[2]) or _waiting(*one)]
    if not found:
        among = "" if only is None else f" among {only!r}"
        raise graph.GraphError(f"{caller} found no converted layer{among}. Pass the network that ann.convert returned.")
    return found


def _waiting(planner: Any, conversion: Conversion, chosen: Any) -> dict[str, str]:
    """The names and paths of the chosen layers that may yet be built."""
    possible = conversion.possible_layers(planner.current_index()).items()
    return {n: p for n, (p, _) in possible if n not in conversion.added and (chosen is None or chosen.includes(n, p))}


def _hooked(conversions: list[Conversion], chosen: Any = None) -> list[Any]:
    """A chip may build plain modules, if it has nothing to calibrate, configure, program or age."""
    return [layer for one in conversions for layer in one.chosen(chosen) if isinstance(layer.module, ChipLayer)]


def _ageing(net: nn.Module, ages: list[float]) -> list[Any]:
    conversions = _conversions(net, "drift")
    ageing = [layer for layer in _hooked(conversions) if layer.module.ages]
    if not ageing and any(conversion.layers for conversion in conversions):
        chips = _kinds(conversions)
        raise ValueError(f"Nothing in this network can age: its {chips} has no device that drifts, such as PCM().")
    for layer in ageing:
        for age in ages:
            layer.module.check_age(age)
    return ageing


def _kinds(conversions: Iterable[Conversion]) -> str:
    return " or ".join(sorted({type(conversion.hardware).__name__ for conversion in conversions}))


def _settings(conversion: Conversion) -> list[str]:
    chip = conversion.hardware
    configurable = dataclasses.is_dataclass(chip) and (_hooked([conversion]) or not conversion.layers)
    return [field.name for field in dataclasses.fields(chip)] if configurable else []  # type: ignore[arg-type]


def _checked_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"The seed of a chip must be a whole number, not {seed!r}.")
    if not 0 <= int(seed) < 2**63:
        raise ValueError(f"The seed of a chip must be from 0 to 2**63 - 1, not {seed}.")
    return int(seed)


def _checked_age(seconds: Any) -> float:
    if isinstance(seconds, Tensor) and seconds.numel() == 1:
        seconds = seconds.item()
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"An age is a number of seconds, not {seconds!r}.")
    if not 0 <= float(seconds) < math.inf:
        raise ValueError(f"An age must be finite and at least 0 seconds, not {seconds}.")
    return float(seconds)


def _columns(result: Any) -> dict[str, Any]:
    columns = dict(result) if isinstance(result, Mapping) else {"value": result}
    if result is None or columns.keys() & {"seed", "age"}:
        raise ValueError(f'The metric returned {result!r}. Return a number, or a dict without "seed" and "age".')
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in columns.items()}


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module has the training flag that it had."""
    flags = [(module, module.training) for module in net.modules()]
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, flag in flags:  # parents come first, so a child that differed from its parent differs again
            if module.training != flag:
                module.train(flag)


@contextmanager
def _restoring(net: nn.Module) -> Iterator[None]:
    """Afterwards each layer is the chip that it was. One that was built meanwhile is the same chip as the others."""
    saved = []
    for planner, one, _ in _targets(net, "evaluate_chips", None):
        layers = {layer.name: copy.deepcopy(layer.module.state_dict()) for layer in one.layers.values()}
        saved.append((planner, one, copy.copy(one.state), layers, {x.name: x.hardware for x in one.layers.values()}))
    try:
        yield
    finally:
        for planner, conversion, state, layers, chips in saved:
            if conversion.state.settings is not state.settings:  # the metric has called `configure`
                for layer in _hooked([conversion]):
                    layer.configure(
                        chips.get(layer.name) or conversion.hardware_for(layer.name, layer.path, state.settings)
                    )
                planner.reconfigured(conversion)
            vars(conversion.state).update(vars(state))
            for layer in conversion.layers.values():
                layer.module.load_state_dict(layers.get(layer.name, conversion.added[layer.name][0].initial))
                if layer.name not in layers:
                    layer.take_state(state)
