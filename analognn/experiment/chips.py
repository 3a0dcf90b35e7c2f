"""From an experiment's [hardware] table to a converted network. The descriptions alone list their settings."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import analognn
from analognn._wording import suggest
from analognn.experiment.errors import ExperimentError
from analognn.experiment.names import HARDWARE

if TYPE_CHECKING:
    from torch import Tensor, nn

    from analognn.experiment.config import HardwareTable

_PRESETS = ("isaac", "prime", "hermes")
_CROSSBARS = ("pcm", "reram", *_PRESETS)
_CLASSES = {"signal-chain": "SignalChain", "mzi": "MZIMesh", "ring": "RingBank", "pulsed": "PulsedCrossbar"}
_CLASSES |= dict.fromkeys(_CROSSBARS, "Crossbar")
PHOTONIC, CONVERTERS = ("mzi", "ring"), ("dac_bits", "adc_bits")
_DAY = 86_400.0
_DEVICES = {"pcm": "PCM", "reram": "ReRAM"}


def resolve(table: HardwareTable) -> HardwareTable:
    """The same table, checked, with every setting written out."""
    if table.name not in HARDWARE:
        raise ExperimentError(f'The hardware "{table.name}" is unknown. {suggest(table.name, HARDWARE)}')
    if table.name == "digital":
        if given := [key for key in table.model_dump(exclude_none=True) if key != "name"]:
            raise ExperimentError(f'hardware.{given[0]} has no effect on "digital". Remove it, or name other hardware.')
        return table
    settings = describe(table).to_dict()
    del settings["kind"]
    return type(table)(**{key: getattr(table, key) for key in type(table).model_fields}, **settings)


def describe(table: HardwareTable) -> Any:
    kind, settings = _kind(table.name), dict(table.model_extra or {})
    ideal = settings.pop("ideal", False)
    if not isinstance(ideal, bool):
        raise ExperimentError(f"hardware.ideal = {ideal!r}: should be true or false.")
    known = [*_settings(table.name), *type(table).model_fields, "ideal"]
    for key in settings:
        if key not in known:
            raise ExperimentError(f'The key "hardware.{key}" is unknown to "{table.name}". {suggest(key, known)}')
    if table.name in _DEVICES and (not ideal or "device" in settings):
        device = settings.get("device", {})
        settings["device"] = {"kind": _DEVICES[table.name], **device} if isinstance(device, Mapping) else device
    if table.name in _PRESETS:
        if ideal:
            raise ExperimentError(f'hardware.ideal would leave nothing of "{table.name}". Use it with "pcm".')
        preset = getattr(kind, table.name)().to_dict()
        for key in settings.keys() & {"device", "wires"}:  # a table there changes only the keys that it has
            if isinstance(settings[key], Mapping) and isinstance(preset[key], Mapping) and "kind" not in settings[key]:
                settings[key] = {**preset[key], **settings[key]}
        settings = preset | settings
    try:
        description = kind.from_dict(settings)
        return kind.ideal(**{key: getattr(description, key) for key in settings}) if ideal else description
    except (TypeError, ValueError) as error:
        message = str(error).replace("or None", 'or "off"').replace("True or False", "true or false")
        raise ExperimentError(f"[hardware] {message}") from error


def convert(model: nn.Module, table: HardwareTable, example: Tensor, seed: int, *, quiet: bool = False) -> nn.Module:
    """`model` on the table's hardware. Each seed gets its own chip. `quiet` is for weights that will be replaced."""
    from analognn.graph.introspect import LOST_WEIGHTS

    if table.name == "digital":
        return model
    try:
        with warnings.catch_warnings():
            if quiet:
                warnings.filterwarnings("ignore", LOST_WEIGHTS)
            net = analognn.convert(model, describe(table), example, only=table.only, skip=table.skip or None)
    except analognn.GraphError as error:
        raise ExperimentError(f"[hardware] {error}") from error
    program(net, table, seed)
    return net


def program(net: nn.Module, table: HardwareTable, seed: int) -> None:
    if table.name not in ("digital", "signal-chain"):
        analognn.hardware.program(net, seed)


def set_age(net: nn.Module, table: HardwareTable) -> None:
    if table.age is not None:
        try:
            analognn.hardware.drift(net, table.age)
        except ValueError as error:
            raise ExperimentError(f"hardware.age = {table.age:g}: {error}") from error


def ages_to_test(table: HardwareTable, asked: list[float] | None) -> list[float] | None:
    """None for a chip that does not age."""
    setting = "ageing" if table.name == "pulsed" else "device"
    device = getattr(describe(table), setting) if table.name in (*_CROSSBARS, "pulsed") else None
    if device is None or not device.ages:
        return None
    if asked is not None:
        for age in asked:
            try:
                device.check_age(age)
            except ValueError as error:
                raise ExperimentError(f"evaluation.ages has {age:g}: {error}") from error
        return sorted(set(asked))
    oldest = next((age for age in (365 * _DAY, 2 * _DAY) if device.covers(age)), device.earliest_age)
    usual = (device.earliest_age, _DAY, oldest, *([] if table.age is None else [table.age]))
    return sorted({float(age) for age in usual if device.covers(age)})


def with_fixed_recipe(table: HardwareTable) -> HardwareTable:
    """A crossbar's settings for training, where they are not given, are a plain clip and no thought of drift."""
    given = table.model_extra or {}
    if table.name not in _DEVICES or given.get("ideal") is True:
        return table
    return table.model_copy(update={"clip_sigma": 2.5, "train_age": "off"} | given)


def portable_settings(old: str, name: str) -> set[str]:
    """The keys of another hardware's table that still mean something on this one."""
    # A preset's own settings are what its name asks for, and a pulsed crossbar's are in other units.
    if name not in _CLASSES or name in _PRESETS or "pulsed" in (old, name):
        return {"only", "skip"} if name in _CLASSES else set()
    # A photonic core's converters have other ranges than a crossbar's, so their bits do not carry over.
    return {*_settings(name), "only", "skip", "ideal"} - {"device", *(CONVERTERS if {old, name} & {*PHOTONIC} else ())}


def all_settings() -> list[str]:
    return [key for name in _CLASSES for key in _settings(name)]


def _settings(name: str) -> list[str]:
    return [field.name for field in dataclasses.fields(_kind(name))]


def _kind(name: str) -> Any:
    return getattr(analognn.hardware, _CLASSES[name])
