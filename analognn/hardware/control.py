"""Operating the chips of a converted network. Each function reaches any chip through the hooks of `ChipLayer`."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analognn import graph
from analognn._wording import suggest
from analognn.hardware.layer import ChipLayer
from analognn.kernels import derive, stream_id


def calibrate(net: nn.Module, batches: Iterable[Any]) -> None:
    """Set input ranges from `batches`: each a tensor, a tuple of arguments or a dict of keywords for `net`.

    The network runs in evaluation mode, without gradients. If a batch fails, no range changes.
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(f"calibrate takes a list of batches, not one {type(batches).__name__}. Pass [batch].")
    with ExitStack() as stack, _evaluating(net):
        for layer in _hooked(_layers(net, "calibrate")):
            stack.enter_context(layer.module.calibration())
        count = 0
        for count, batch in enumerate(batches, 1):
            try:
                _call(net, batch)
            except TypeError as error:
                error.add_note(
                    f"calibrate passed all of batch {count} to the network. "
                    "If it holds labels, leave them out: calibrate(net, (x for x, y in loader))."
                )
                raise
        if not count:
            raise ValueError("calibrate got no batches. Pass at least one; an iterator can be used only once.")


def configure(net: nn.Module, only: Any = None, **fields: Any) -> None:
    """Change settings on the converted layers that `only` selects. Each goes to the chips that have it.

    Ranges, seeds and ages stay. If any value is refused, nothing changes.
    """
    layers = _layers(net, "configure", only)
    settings = [(layer, _settings(layer.module.hardware)) for layer in _hooked(layers)]
    known = sorted({name for _, names in settings for name in names})
    for name in fields:
        if name not in known:
            hint = suggest(name, known) if known else "A chip needs a dataclass description and a ChipLayer for that."
            chips = " or ".join(sorted({type(layer.hardware).__name__ for layer in layers}))
            raise ValueError(f"configure found no setting {name!r} on {chips}. {hint}")
    changes = []
    for layer, names in settings:
        if own := {name: value for name, value in fields.items() if name in names}:
            hardware = dataclasses.replace(layer.module.hardware, **own)
            layer.module.check_settings(hardware)
            changes.append((layer, hardware))
    for layer, hardware in changes:
        layer.module.configure(hardware)
        layer.hardware = hardware


def program(net: nn.Module, seed: int = 0) -> None:
    """Write the weights to the simulated chip that `seed` picks, at its earliest age. The trained weights stay."""
    seed = _checked_seed(seed)
    for layer in _hooked(_layers(net, "program")):
        layer.module.program(seed, layer.product)


def drift(net: nn.Module, seconds: float) -> None:
    """Set the time since programming. It does not add up, and it applies in evaluation mode."""
    seconds = _checked_age(seconds)
    for layer in _ageing(net, [seconds]):
        layer.module.drift(seconds, layer.product)


def evaluate_chips(
    net: nn.Module,
    metric: Callable[[Any], Any],
    *,
    chips: int | Iterable[int] = 10,
    ages: Iterable[float] | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Call `metric(net)` on many simulated chips at many ages, and return one row for each pair.

    `chips` is a count or the seeds. A row holds `seed`, `age` (None without `ages`: a new chip), and the metric's
    number as `value` or the entries of its dict. The metric runs in evaluation mode, without gradients, and with noise
    that depends only on the seed. The network and torch's generator are left as they were.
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
    with bar, _evaluating(net), _restoring(_layers(net, "evaluate_chips")), torch.random.fork_rng(devices=[]):
        for seed in seeds:
            program(net, seed)
            for age in moments:
                if age is not None:
                    drift(net, age)
                torch.default_generator.manual_seed(derive(seed, stream_id("evaluation")))
                rows.append({"seed": seed, "age": age} | _columns(metric(net)))
                bar.update()
    return rows


def _layers(net: nn.Module, caller: str, only: Any = None) -> list[Any]:
    if not isinstance(net, nn.Module):
        raise TypeError(f"{caller} takes a converted network first, not {type(net).__name__}.")
    layers = graph.converted_layers(net, only)
    if not layers:
        among = "" if only is None else f" among {only!r}"
        raise graph.GraphError(f"{caller} found no converted layer{among}. Pass the network that ann.convert returned.")
    return layers


def _hooked(layers: list[Any]) -> list[Any]:
    """A chip may build plain modules, if it has nothing to calibrate, configure, program or age."""
    return [layer for layer in layers if isinstance(layer.module, ChipLayer)]


def _ageing(net: nn.Module, ages: list[float]) -> list[Any]:
    layers = _layers(net, "drift")
    ageing = [layer for layer in _hooked(layers) if layer.module.ages]
    if not ageing:
        chips = " or ".join(sorted({type(layer.hardware).__name__ for layer in layers}))
        raise ValueError(f"Nothing in this network can age: its {chips} has no device that drifts, such as PCM().")
    for layer in ageing:
        for age in ages:
            layer.module.check_age(age)
    return ageing


def _settings(hardware: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(hardware)] if dataclasses.is_dataclass(hardware) else []


def _call(net: nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        net(**batch)
    elif type(batch) in (tuple, list):  # a DataLoader makes lists of tuples; a PackedSequence is one argument
        net(*batch)
    else:
        net(batch)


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
def _evaluating(net: nn.Module) -> Iterator[None]:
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
def _restoring(layers: list[Any]) -> Iterator[None]:
    states = [(layer.module, copy.deepcopy(layer.module.state_dict())) for layer in layers]
    try:
        yield
    finally:
        for module, state in states:
            module.load_state_dict(state)
