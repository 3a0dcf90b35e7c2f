"""One design that a search has scored: putting it on a network, and keeping it in a file."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analognn import _files
from analognn._text import read_text
from analognn._wording import in_units, quoted, suggest
from analognn.graph import GraphError, Network, converted_layers
from analognn.graph.introspect import Conversion, display, planner_of, warn
from analognn.hardware.control import configure
from analognn.hardware.deployment.ranges import write_ranges
from analognn.hardware.description import Description
from analognn.hardware.searching.ranking import working_copy

FORMAT = 1
MAX_BYTES = 2**24


@dataclass(frozen=True)
class DesignPoint:
    """Settings for each layer, with the metric and the cost that `search` found for them.

    Attributes:
        metric: The mean over the chips of the final scoring.
        std: Its standard deviation over those chips, or None if there was one.
        energy: Of the search's call, in J.
        latency: In s.
        area: In m².
        settings: By each layer's name, a dict of its settings, or None if it is digital.
        ranges: The input ranges with which it was scored.
        adc_ranges: Each crossbar layer's `out_bound`, if the search has fitted it.
        parameters: The name of each layer's weight, by which it is kept digital.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> def metric(net):
        ...     return -(net(x) - model(x)).norm()
        >>> ann.hardware.search(net, metric, x, {"adc_bits": [4, 8]}, trials=2, progress=False)[0].save("point.json")
        >>> net = ann.hardware.DesignPoint.load("point.json").apply(net)
    """

    metric: float
    std: float | None
    energy: float
    latency: float
    area: float
    settings: dict[str, dict[str, Any] | None]
    ranges: dict[str, float]
    adc_ranges: dict[str, float]
    parameters: dict[str, str]

    def apply(self, net: Network) -> Network:
        """Give a network these settings and ranges, and take its digital layers off their chip.

        Another point of the same search can be applied afterwards, and `ann.save` keeps the result. If anything is
        refused, nothing changes. The output gains of `adapt` are taken off, as they were when the point was scored.

        Args:
            net: The network that was searched, or one that was converted like it and has the same weights.

        Returns:
            The same network.

        Raises:
            GraphError: It lacks one of the layers.
            ValueError: A layer's chip refuses a setting.
        """
        planner_of(net).follow_model()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be given twice
            self._put_on(working_copy(net))
        if stale := forget_output_gains(net):
            warn(
                f"The point was scored without the output gains that adapt measured in {quoted(stale, limit=3)}, so "
                "they are taken off. Call adapt again for the new settings and ranges."
            )
        self._put_on(net)
        return net

    def _put_on(self, net: Network) -> None:
        planner = planner_of(net)
        with planner.lock:
            homes = {name: _conversion_of(net, name, self.parameters[name]) for name in self.settings}
            for name, conversion in homes.items():
                _keep_digital(conversion, name, self.parameters[name], self.settings[name] is None)
            planner.replan()
            planner.example_plan()  # builds those that have come back
            for name, conversion in homes.items():
                if (settings := self.settings[name]) is None:
                    continue
                if name not in conversion.added:  # the example call does not reach it
                    possible = conversion.possible_layers(planner.current_index())
                    if name not in possible:
                        raise GraphError(f'This network has no layer "{name}". {suggest(name, conversion.added)}')
                    conversion.stand_in(name, *possible[name])
                fitted = {"out_bound": self.adc_ranges[name]} if name in self.adc_ranges else {}
                configure(net, only=name, **settings | fitted)
            planner.follow_training_flags()
            if self.ranges:
                write_ranges(net, self.ranges)

    def in_words(self) -> str:
        """The settings on one line."""
        layers: dict[str, list[str]] = {}
        for name, settings in self.settings.items():
            shown = (f"{key}={_short(value)}" for key, value in (settings or {}).items())
            layers.setdefault("digital" if settings is None else " ".join(shown) or "analog", []).append(display(name))
        if len(layers) == 1:
            return f"all: {next(iter(layers))}"
        return "; ".join(f"{', '.join(names)}: {text}" for text, names in layers.items())

    def __repr__(self) -> str:
        return f"DesignPoint({self.metric:.4g} at {in_units(self.energy, 'J')}; {self.in_words()})"

    def to_dict(self) -> dict[str, Any]:
        """Give it as values that JSON can hold."""
        figures = {name: getattr(self, name) for name in _FIGURES}
        figures = {name: one if one is not None and math.isfinite(one) else None for name, one in figures.items()}
        settings = {
            name: own and {key: one.to_dict() if isinstance(one, Description) else one for key, one in own.items()}
            for name, own in self.settings.items()
        }
        return figures | {"settings": settings} | {name: getattr(self, name) for name in (*_RANGES, "parameters")}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a JSON file. That holds no weights: for the whole network, `apply` it and call `ann.save`."""
        _files.write(Path(path), (json.dumps({"format": FORMAT} | self.to_dict(), indent=2) + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> DesignPoint:
        """Read what `save` wrote.

        Args:
            path: A JSON file of at most 16 MiB.

        Returns:
            The point.

        Raises:
            ValueError: The file is too large, damaged, or from a newer release.
            OSError: It cannot be opened.
        """
        text = read_text(Path(path), MAX_BYTES, f"{path} is over 16 MiB, so it is not a saved point.")
        try:
            saved = json.loads(text)
            if int(saved["format"]) > FORMAT:
                raise ValueError(f"it has the newer format {saved['format']}; upgrade analognn")
            figures = {name: math.nan if saved[name] is None else float(saved[name]) for name in _FIGURES}
            settings = {
                name: None if own is None else {key: _setting(value) for key, value in own.items()}
                for name, own in saved["settings"].items()
            }
            parameters = {name: str(saved["parameters"][name]) for name in settings}
            ranges, adc_ranges = (dict(saved[name]) for name in _RANGES)
            point = cls(**figures, settings=settings, ranges=ranges, adc_ranges=adc_ranges, parameters=parameters)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a point as DesignPoint.save writes it: {reason}.") from None
        return dataclasses.replace(point, std=None if saved["std"] is None else point.std)


_FIGURES = "metric", "std", "energy", "latency", "area"
_RANGES = "ranges", "adc_ranges"


def forget_output_gains(net: Network) -> list[str]:
    """Take off what `adapt` has measured for one chip, and name the layers that had any."""
    adapted = ((one.name, getattr(one.module, "digital_corrections", None)) for one in converted_layers(net))
    return [display(name) for name, corrections in adapted if corrections is not None and corrections.forget_measured()]


def _setting(value: Any) -> Any:
    return Description.from_dict(value) if isinstance(value, Mapping) else value


def _short(value: Any) -> str:
    return type(value).__name__ if isinstance(value, Description) else str(value)


def _conversion_of(net: Network, name: str, parameter: str) -> Conversion:
    """The one that has the layer, or had it until a point made it digital."""
    planner = planner_of(net)
    conversions = planner.edit_list.of(Conversion)
    has_weight = any(parameter in held.names for held in planner.current_index().held)
    for conversion in conversions if has_weight else ():
        if name in conversion.added or conversion.covers(parameter):
            return conversion
    for conversion in conversions if has_weight else ():
        if parameter in conversion.skip.paths:
            return conversion
    layers = [layer.name for layer in planner.edit_list.layers()]
    raise GraphError(
        f'The point has settings for "{name}", which this network does not have on a chip. {suggest(name, layers)} '
        "Apply it to a network that was converted like the one that was searched."
    )


def _keep_digital(conversion: Conversion, name: str, parameter: str, is_digital: bool) -> None:
    """As `convert(skip=...)` does. A layer that comes back gets the state that it left with."""
    paths = conversion.skip.paths
    conversion.skip = dataclasses.replace(
        conversion.skip, paths=paths | {parameter} if is_digital else paths - {parameter}
    )
    if is_digital:
        conversion.retire({key: name for key, layer in conversion.layers.items() if layer.name == name})
