"""What one call of a network costs, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from analognn._display import Part, Table, Tabular
from analognn._wording import in_units, quoted
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import DIGITAL

_SUFFIX = "_energy"
_LISTED = 12
_HEADERS = "layer", "hardware", "vectors", "tiles", "use", "energy", "time", "area"
_ALWAYS_LEFT_OUT = (
    "activations, normalisation, biases, scaling, buffers, links, and writing the weights in the first place"
)


@dataclass(frozen=True, repr=False)
class Cost(Tabular):
    """The energy, latency and area of one call of a network, from `cost`. It prints as a table.

    A figure that depends on a layer without a cost model is NaN.

    Attributes:
        energy: In J, with the allowance for digital products.
        latency: In s, along the longest path through the call.
        area: Of all tiles and cores, in m². It is NaN for a network that is all digital.
        multiply_adds: Those of the model, analog and digital.
        tops_per_watt: Trillions of operations for each joule. A multiply-add is two.
        throughput: Calls a second when the layers work as a pipeline, which the slowest of them sets.
        components: The energy by component, such as "ADC".
        layers: A dict for each layer, ready for `pandas.DataFrame`. It has `layer`, `hardware`, `vectors`, `tiles`,
            `use` (the share of the tiles that holds weights), `multiply_adds`, `energy`, `time` and `area`, and each
            component's energy, as in `ADC_energy`.
        unknown: The names of the layers that have no cost model.
        left_out: The kinds of module, the edits and the weights that were met and not counted.
        notes: What was assumed about single layers.
        technology: The constants.
        samples: The number that `per_sample` has divided by, or None.
        training: For a network that is trained on a `PulsedCrossbar`, the `Cost` of a whole step that begins with this
            call. Otherwise None.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> cost = ann.hardware.cost(ann.convert(model, ann.hardware.Crossbar(), x), x)
        >>> [row["vectors"] for row in cost.per_sample(16).layers]
        [1.0, 1.0]
    """

    layers: list[dict[str, Any]]
    latency: float
    technology: Technology
    left_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    samples: int | None = None
    training: Cost | None = None

    @property
    def energy(self) -> float:
        return self._total("energy")

    @property
    def area(self) -> float:
        is_all_digital = all(row["hardware"] == DIGITAL for row in self.layers)
        return math.nan if self.layers and is_all_digital else self._total("area")

    @property
    def multiply_adds(self) -> float:
        return self._total("multiply_adds")

    @property
    def tops_per_watt(self) -> float:
        return 2e-12 * self.multiply_adds / self.energy if self.energy else math.nan

    @property
    def throughput(self) -> float:
        slowest = max((row["time"] for row in self.layers), default=0.0)
        return 1 / slowest if slowest and not self.unknown else math.nan

    @property
    def components(self) -> dict[str, float]:
        keys = dict.fromkeys(key for row in self.layers for key in row if key.endswith(_SUFFIX))
        known = [row for row in self.layers if not math.isnan(row["time"])]
        return {key.removesuffix(_SUFFIX): math.fsum(row[key] for row in known) for key in keys}

    @property
    def unknown(self) -> list[str]:
        return [row["layer"] for row in self.layers if math.isnan(row["time"])]

    def _total(self, key: str) -> float:
        return math.fsum(row[key] for row in self.layers)

    def per_sample(self, samples: int) -> Cost:
        """Give the mean for one of the call's samples, which a chip takes one after another.

        Args:
            samples: The size of the batch.

        Returns:
            The cost, with its work, energy and times divided by that.

        Raises:
            ValueError: `samples` is no positive whole number.
        """
        if isinstance(samples, bool) or not isinstance(samples, int) or samples < 1:
            raise ValueError(f"per_sample got {samples!r}. Give the size of the batch, a whole number from 1.")
        grows = ("vectors", "multiply_adds", "time")
        layers = [
            {
                key: value / samples if value and (key in grows or key.endswith("energy")) else value
                for key, value in row
            }
            for row in map(dict.items, self.layers)
        ]
        step = self.training and self.training.per_sample(samples)
        whole = samples * (self.samples or 1)
        return replace(self, layers=layers, latency=self.latency / samples, samples=whole, training=step)

    def to_dict(self) -> dict[str, Any]:
        """Give the figures as values that JSON can hold. One that is not known is None."""
        names = "energy", "latency", "area", "tops_per_watt", "throughput", "multiply_adds", "components", "layers"
        values = {name: getattr(self, name) for name in (*names, "unknown", "left_out", "notes", "samples")}
        step = self.training and self.training.to_dict()
        return _plain(values) | {"technology": self.technology.to_dict(), "training": step}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Cost:
        """The inverse of `to_dict`."""

        def number(key: str, value: Any) -> Any:
            return math.nan if value is None and key.endswith(("energy", "time", "area", "latency")) else value

        return cls(
            [{key: number(key, value) for key, value in row.items()} for row in values["layers"]],
            number("latency", values["latency"]),
            Technology.from_dict(values["technology"]),
            tuple(values["left_out"]),
            tuple(values["notes"]),
            values["samples"],
            cls.from_dict(values["training"]) if values.get("training") else None,
        )

    def tables(self) -> dict[str, list[list[str]]]:
        """The tables of layers and of components as text, each with its header."""
        layers = [list(_HEADERS)]
        for row in self.layers:
            vectors, tiles = (f"{row[key]:,.10g}" if row[key] is not None else "" for key in ("vectors", "tiles"))
            time, area = in_units(row["time"], "s"), _area(row["area"])
            if row["hardware"] == DIGITAL:
                time, area = time if row["time"] else "", ""
            use = "" if row["use"] is None else f"{row['use']:.0%}"
            layers.append(
                [row["layer"], row["hardware"], vectors, tiles, use, in_units(row["energy"], "J"), time, area]
            )
        known = math.fsum(self.components.values())
        components = [["component", "energy", "share"]]
        for name, energy in self.components.items() if known else ():
            components.append([name, in_units(energy, "J"), f"{energy / known:.1%}" if math.isfinite(known) else ""])
        return {"layers": layers, "components": components}

    @property
    def why_unknown(self) -> str:
        """The reason why the energy is not known, as text. It is empty if the energy is known."""
        if chips := " or ".join(dict.fromkeys(row["hardware"] for row in self.layers if math.isnan(row["time"]))):
            return f"The totals are unknown, because there is no cost model for {chips}."
        if names := [row["layer"] for row in self.layers if math.isnan(row["energy"])]:
            return f"The energy of {quoted(names, limit=3)} is unknown. Check that the inputs and weights are finite."
        return ""

    @property
    def verdict(self) -> str:
        """The totals, in words."""
        each = "call" if self.samples is None else "sample"
        if self.why_unknown:
            known = math.fsum(self.components.values())
            others = f" The other layers take {in_units(known, 'J')} for each {each}." if known > 0 else ""
            return self.why_unknown + others
        energy = f"For each {each}: {in_units(self.energy, 'J')}, which is {self.tops_per_watt:.4g} TOPS/W."
        if math.isnan(self.throughput):
            return energy
        tops = 2e-12 * self.multiply_adds * self.throughput
        return (
            f"{energy} Latency {in_units(self.latency, 's')}, area {_area(self.area)}. "
            f"As a pipeline: {self.throughput:.4g} {each}s a second, or {tops:.4g} TOPS."
        )

    @property
    def remarks(self) -> list[str]:
        """What a reader must know of these figures."""
        technology = self.technology
        more = f" and {len(self.left_out) - _LISTED} more" if len(self.left_out) > _LISTED else ""
        met = f" Here that includes {', '.join(self.left_out[:_LISTED])}{more}." if self.left_out else ""
        lines = [*self.notes, f"Left out: {_ALWAYS_LEFT_OUT}.{met}"]
        if (step := self.training) is not None:
            parts = ", ".join(f"{name} {in_units(energy, 'J')}" for name, energy in step.components.items())
            energy = step.why_unknown or f"{in_units(step.energy, 'J')} and {in_units(step.latency, 's')} ({parts})."
            lines += [f"With the backward pass and the update of a training step: {energy}"]
            lines += [note for note in step.notes if note not in self.notes]
        if DIGITAL in (step or self).components:
            lines.append(allowance_remark(technology))
        return [*lines, overhead_remark(technology)]

    def _parts(self) -> list[Part]:
        tables = [Table(headers, rows) for headers, *rows in self.tables().values() if rows]
        return [*tables, "\n".join([self.verdict, *self.remarks])]


def allowance_remark(technology: Technology) -> str:
    rate, allowance = technology.digital_rate, in_units(technology.digital_energy, "J")
    time = "no time" if rate is None else f"a rate of {rate:.3g} a second"
    return f"Digital multiply-adds have an allowance of {allowance} each, with {time} and no area."


def overhead_remark(technology: Technology) -> str:
    """Every table of costs ends with this."""
    if technology.overhead_power:
        power = in_units(technology.overhead_power, "W")
        overhead = f"An overhead of {power} for each working tile is included, whatever its size."
    else:
        overhead = "No overhead is included, and measured chips take 3 to 19 times the energy of their components."
    return f"{overhead} Use these figures to compare designs, not to predict a chip."


def _area(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{1e6 * value:.4g} mm²"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
