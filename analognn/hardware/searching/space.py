"""What a search may choose for each layer."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from analognn._wording import suggest
from analognn.graph import Network, converted_layers
from analognn.graph.introspect import MappedLayer, layer_name, planner_of
from analognn.hardware.layer import ChipLayer

MAX_COMBINATIONS = 10_000

Option = tuple[int, ...]  # for each setting of the space, the number of its value
Candidate = tuple[Option | None, ...]  # for each `Choosable`. None keeps it digital


class Choosable(NamedTuple):
    """The layers that multiply by one parameter. Most have their own, but attention's projections may share one."""

    name: str
    parameter: str
    layers: list[MappedLayer]
    settings: tuple[str, ...]  # those of the space that its chip has


class SearchSpace:
    """The values of each setting, and the combinations of them that each layer's chip accepts."""

    def __init__(self, net: Network, values: Mapping[str, list[Any]], digital: bool) -> None:
        self.values, self.may_be_digital, self.layers = values, digital, _choosables(net, values)
        known = sorted({name for one in self.layers for name in _settings_of(one.layers[0])})
        for name in (name for name in values if name not in known):
            raise ValueError(
                f"The space has {name!r}, which is no setting of this network's chips. {suggest(name, known)}"
            )
        self._all = list(itertools.product(*(range(len(one)) for one in values.values())))
        by_chip: dict[Any, list[Option]] = {}
        self.options = []
        for one in self.layers:
            if (chip := repr(getattr(one.layers[0].module, "hardware", None))) not in by_chip:
                by_chip[chip] = self._accepted(one)
            self.options.append(by_chip[chip])

    def _accepted(self, choosable: Choosable) -> list[Option]:
        """A value that no combination can use is a mistake. One that only suits some of the others is not."""
        module: Any = choosable.layers[0].module
        accepted, refusals = list[Option](), dict[tuple[int, int], ValueError]()
        for option in dict.fromkeys(self.own(choosable, option) for option in self._all):
            try:
                if choosable.settings:
                    module.check_settings(dataclasses.replace(module.hardware, **self.settings(choosable, option)))
                accepted.append(option)
            except ValueError as error:
                refusals |= dict.fromkeys(enumerate(option), error)
        for (place, number), refusal in refusals.items():
            if not any(option[place] == number for option in accepted):
                name = list(self.values)[place]
                raise ValueError(
                    f'The space has {name}={self.values[name][number]!r}, which "{choosable.name}" '
                    f"cannot take. {refusal}"
                )
        return accepted

    def own(self, choosable: Choosable, option: Option) -> Option:
        """With 0 for the settings that its chip lacks."""
        return tuple(at if name in choosable.settings else 0 for name, at in zip(self.values, option, strict=True))

    def settings(self, choosable: Choosable, option: Option) -> dict[str, Any]:
        chosen = zip(self.values.items(), option, strict=True)
        return {name: values[at] for (name, values), at in chosen if name in choosable.settings}

    def allows(self, candidate: Candidate) -> bool:
        return all(option is None or option in own for option, own in zip(candidate, self.options, strict=True))

    def uniform(self) -> list[Candidate]:
        """Those in which all layers have the same settings."""
        every = (tuple(self.own(one, option) for one in self.layers) for option in self._all)
        return list(filter(self.allows, dict.fromkeys(every)))

    def choices(self) -> list[list[Option | None]]:
        return [[*options, *([None] if self.may_be_digital else [])] for options in self.options]

    def size(self) -> int:
        return math.prod(map(len, self.choices()))

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """Those that differ in one layer."""
        for place, choices in enumerate(self.choices()):
            yield from ((*candidate[:place], option, *candidate[place + 1 :]) for option in choices)


def checked_values(space: Any) -> dict[str, list[Any]]:
    if not isinstance(space, Mapping):
        raise TypeError(f'space is {space!r:.100}. Give the values of each setting, as in {{"adc_bits": [4, 6, 8]}}.')
    found: dict[str, list[Any]] = {}
    for name, values in space.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"space[{name!r}] is {values!r:.100}. Give a list of values, such as [{values!r:.100}].")
        values = values.tolist() if hasattr(values, "tolist") else list(itertools.islice(values, MAX_COMBINATIONS + 1))
        found[name] = list({repr(value): value for value in values}.values())
        if not found[name]:
            raise ValueError(f"space[{name!r}] is empty. Give at least one value, or leave the setting out.")
        if all(type(value) in (int, float) for value in found[name]):
            found[name].sort()  # so that the sampler's neighbours are those in size
    if (count := math.prod(map(len, found.values()))) > MAX_COMBINATIONS:
        raise ValueError(f"The space has {count:,} combinations for a layer. Give at most {MAX_COMBINATIONS:,}.")
    return found


def _settings_of(layer: MappedLayer) -> Sequence[str]:
    chip = layer.module.hardware if isinstance(layer.module, ChipLayer) else None
    return [field.name for field in dataclasses.fields(chip)] if dataclasses.is_dataclass(chip) else []


def _choosables(net: Network, settings: Iterable[str]) -> list[Choosable]:
    held = {one.owners[0]: one for one in planner_of(net).current_index().held}
    groups: dict[str, list[MappedLayer]] = {}
    for layer in converted_layers(net):
        names = held[layer.product.storage.sources[0]].names  # a tied weight has one for each of its users
        groups.setdefault(next((n for n in names if layer_name(n)[1] == layer.path), names[0]), []).append(layer)
    return [
        Choosable(
            layers[0].name if len(layers) == 1 else parameter,
            parameter,
            layers,
            tuple(name for name in settings if name in _settings_of(layers[0])),
        )
        for parameter, layers in groups.items()
    ]
