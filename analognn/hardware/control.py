"""Operating the chips of a converted network. Each function reaches any chip through the hooks of `ChipLayer`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analognn._wording import suggest
from analognn.graph.introspect import Conversion, display
from analognn.hardware import after_step
from analognn.hardware.chip_row import ChipRow
from analognn.hardware.crossbar.circuit.measured import refuse_measured
from analognn.hardware.layer import ProgrammedLayer
from analognn.hardware.targets import (
    chip_layers,
    chip_names,
    conversions_of,
    evaluating,
    noticing_other_chips,
    restoring,
    targets_of,
    waiting_layers,
)
from analognn.kernels import derive, stream_id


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
    targets = targets_of(net, "configure", only)
    known = sorted({name for _, conversion, _ in targets for name in _settings(conversion)})
    if unknown := [name for name in fields if name not in known]:
        hint = suggest(unknown[0], known) if known else "A chip needs a dataclass description and a ChipLayer for that."
        raise ValueError(
            f"configure found no setting {unknown[0]!r} on {chip_names(one[1] for one in targets)}. {hint}"
        )
    changes, kept = [], []
    for planner, conversion, chosen in targets:
        own = {name: value for name, value in fields.items() if name in _settings(conversion)}
        # The newest come last, so that they win over an earlier call with another selection.
        older = {key: old for key, old in conversion.state.settings.items() if key[0] != chosen or key[1] not in own}
        kept.append(older | {(chosen, name): value for name, value in own.items()})
        for name, path in waiting_layers(planner, conversion, chosen).items():
            conversion.hardware_for(name, path, kept[-1])  # refuses now what such a layer could not be built with
        for layer in chip_layers([conversion], chosen) if own else ():
            changes.append((layer, hardware := dataclasses.replace(layer.module.hardware, **own)))
            layer.module.check_settings(hardware)
    with noticing_other_chips([conversion for _, conversion, _ in targets], "configure"):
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
    conversions = conversions_of(net, "program")
    for layer in chip_layers(conversions):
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
    for conversion in conversions_of(net, "drift"):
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
    conversions_of(net, "step")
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
    If it calls `adapt`, that lasts for its own row alone.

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
            ran a layer at another seed or age, or in a training mode that passes the devices by. Or a layer holds
            measured conductances.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> rows = ann.hardware.evaluate_chips(net, lambda net: net(x).std(), chips=2, ages=[0, 3600], progress=False)
        >>> [(row["seed"], row["age"]) for row in rows]
        [(0, 0.0), (0, 3600.0), (1, 0.0), (1, 3600.0)]
    """
    from analognn._progress import tqdm

    if isinstance(chips, bool) or not isinstance(chips, numbers.Integral | Iterable):
        raise TypeError(f"chips is {chips!r}. Give the number of chips, or a list of their seeds.")
    if ages is not None and not isinstance(ages, Iterable):
        raise TypeError(f"ages is {ages!r}. Give a list of seconds, such as [{ages!r}].")
    seeds = [_checked_seed(seed) for seed in (chips if isinstance(chips, Iterable) else range(chips))]
    times = None if ages is None else [_checked_age(age) for age in ages]
    if not seeds or times == []:
        raise ValueError(f"evaluate_chips got chips={chips!r} and ages={ages!r}. It needs at least one of each.")
    refuse_measured(net.modules(), "evaluate_chips", "draws simulated ones for each chip")
    if times:
        _ageing(net, times)
    moments: list[Any] = times or [None]
    rows = []
    bar = tqdm(total=len(seeds) * len(moments), desc="chips", disable=not progress)
    with bar, restoring(net, "evaluate_chips"), torch.random.fork_rng(devices=[]):
        for seed, age in itertools.product(seeds, moments):
            with (row := ChipRow(seed, age)).afterwards, evaluating(net), _on_one_chip(net, row):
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
    conversions = conversions_of(net, "evaluate_chips")
    try:
        for conversion in conversions:
            conversion.state.row = row  # for the layers that the metric is the first to reach
        for layer in chip_layers(conversions):
            if isinstance(layer.module, ProgrammedLayer):
                layer.module.chip_row = row
        yield
    finally:
        mismatches = row.close()
    if row.age is not None:
        _ageing(net, [row.age])  # the metric may have changed the device, or built the first layers
    for layer in chip_layers(conversions):
        if mismatch := mismatches.get(layer.module):
            raise ValueError(
                f"The row for seed {row.seed} and age {row.age} would be mislabelled: the metric last ran "
                f'"{display(layer.name)}" {mismatch}.'
            )


def _ageing(net: nn.Module, ages: list[float]) -> list[Any]:
    conversions = conversions_of(net, "drift")
    ageing = [layer for layer in chip_layers(conversions) if layer.module.ages]
    if not ageing and any(conversion.layers for conversion in conversions):
        chips = chip_names(conversions)
        raise ValueError(f"Nothing in this network can age: its {chips} has no device that drifts, such as PCM().")
    for layer in ageing:
        for age in ages:
            layer.module.check_age(age)
    return ageing


def _settings(conversion: Conversion) -> list[str]:
    chip = conversion.hardware
    configurable = dataclasses.is_dataclass(chip) and (chip_layers([conversion]) or not conversion.layers)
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
