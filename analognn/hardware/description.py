"""The base of the frozen dataclasses that describe chips and devices."""

from __future__ import annotations

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any, Literal, Self, cast

from analognn._requirements import one_of, within
from analognn._wording import quoted, suggest

OFF = "off"  # TOML has no None

_kinds: dict[str, type[Description]] = {}


def setting(
    default: Any = dataclasses.MISSING,
    *,
    off: Any = dataclasses.MISSING,
    needs: tuple[str, ...] = (),
    brings: tuple[str, ...] = (),
    acts_through: tuple[str, ...] = (),
    idle: tuple[Any, ...] = (),
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    role: Literal["fault", "remedy", "recipe"] = "fault",
    kw_only: bool = False,
) -> Any:
    """Declare a field of a `Description`, with its default, its limits, and how it is turned off.

    Args:
        default: The value when none is given. Without one, the setting is required.
        off: The value that turns this imperfection off, which `ideal()` uses. Without one, `ideal()` keeps the default.
        needs: The names of settings that must be on while this one is. `ideal` turns them on with it.
        brings: The names of further settings that `ideal` turns on with it, although it is no mistake to turn them off.
        acts_through: For a setting without `off`, which only says how other imperfections act: their names. If it is
            given to `ideal` while all of those are off, the first is turned on.
        idle: The values of such a setting that ask for nothing.
        at_least: The lowest value that is allowed. All four limits are in the setting's own unit.
        above: A number that the value must be greater than.
        at_most: The highest value that is allowed.
        below: A number that the value must be less than.
        role: "recipe" marks a setting that acts only in training, and "remedy" one that has `off` but is no fault.
            `sensitivity(by="effect")` ranks neither.
        kw_only: Whether it can be given only by name, so that a subclass's own settings come before it.

    Returns:
        A dataclass field. A value outside its limits raises a `ValueError` when the description is made.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Amplifier(ann.hardware.Description):
        ...     noise: float = ann.hardware.setting(0.01, off=0.0, at_least=0)
        >>> Amplifier(noise=-1)
        Traceback (most recent call last):
        ValueError: Amplifier(noise=-1): noise must be at least 0.
    """
    limits = within(at_least=at_least, above=above, at_most=at_most, below=below)
    metadata: dict[str, Any] = {"limits": limits, "needs": needs, "brings": needs + brings}
    metadata |= {"acts_through": acts_through, "idle": idle, "role": role}
    if off is not dataclasses.MISSING:
        metadata["off"] = off
    by_name: Any = kw_only or dataclasses.MISSING  # False would overrule a class that takes all its settings by name
    return dataclasses.field(default=default, metadata=metadata, kw_only=by_name)


@dataclasses.dataclass(frozen=True)
class Description:
    """The base of chips and devices: a set of settings that is checked when it is made, and never changes.

    A description holds no weights and computes nothing. It says what the hardware is like, so it can be compared,
    printed, and saved as a plain dict. `ann.convert` builds simulated layers from the description of a chip.

    A subclass is a frozen dataclass. Each value is checked against its annotation (bool, int, float, str, a `Literal`,
    a tuple, a class, any of them with `| None`) and the limits of its `setting`. Rules that span several settings go in
    `check`.

    Raises:
        TypeError: A value does not have the type of its annotation.
        ValueError: A number is not finite or is outside its limits, or the settings do not fit together.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Converter(ann.hardware.Description):
        ...     bits: int | None = ann.hardware.setting(8, off=None, at_least=1)
        >>> Converter().replace(bits=4)
        Converter(bits=4)
        >>> Converter.ideal().to_dict()
        {'kind': 'Converter', 'bits': 'off'}
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        known = _kinds.get(cls.__name__)
        # A user's class of the same name must not change what a saved file means.
        if known is None or not known.__module__.startswith("analognn."):
            _kinds[cls.__name__] = cls

    def __post_init__(self) -> None:
        hints = _hints(cast(Any, type(self)))
        for field in dataclasses.fields(self):
            value, hint = getattr(self, field.name), hints.get(field.name, Any)
            label = f"{type(self).__name__}({field.name}={value!r})"
            try:
                value = _conform(value, hint)
            except TypeError:
                raise TypeError(f"{label}: {field.name} must be {_in_words(hint)}.") from None
            object.__setattr__(self, field.name, value)
            limits = field.metadata.get("limits", within())
            if isinstance(value, int | float) and not limits.holds(value):
                wanted = limits.wanted if math.isfinite(value) else "finite"
                raise ValueError(f"{label}: {field.name} must be {wanted}{', or None' if _allows_none(hint) else ''}.")
        for name, needed in self._unmet(vars(self), "needs"):
            default = self.__dataclass_fields__[needed].default
            wanted = f"{needed} a value" if default == self._off()[needed] else f"{needed}={default!r}"
            raise ValueError(
                f"{type(self).__name__}({name}={getattr(self, name)!r}) needs {needed}, which is off. "
                f"Give {wanted}, or {name}={self._off()[name]!r}."
            )
        self.check()

    def check(self) -> None:
        """Raise `ValueError` if the settings do not fit together."""

    @classmethod
    def ideal(cls, **settings: Any) -> Self:
        """Make a description with every imperfection off but for those given, to study them one at a time.

        Args:
            **settings: The settings to keep on, with their values. One that cannot act without another brings that
                one's default.

        Returns:
            The new description.

        Raises:
            ValueError: A name is unknown, or a value is not allowed.
            TypeError: A value has the wrong type.
        """
        cls._check_names(settings)
        for name in (given := dict(settings)):
            others = cls.__dataclass_fields__[name].metadata.get("acts_through", ())
            if others and cls._is_on(name, given) and not any(cls._is_on(one, given) for one in others):
                settings.setdefault(others[0], cls.__dataclass_fields__[others[0]].default)
        values = cls._off() | settings
        while missing := {needed for _, needed in cls._unmet(values, "brings")} - settings.keys():
            defaults = {name: cls.__dataclass_fields__[name].default for name in missing}
            settings |= defaults
            values |= defaults
        return cls(**values)

    def replace(self, **settings: Any) -> Self:
        """Make a copy with some settings changed.

        Args:
            **settings: The new values, by name.

        Returns:
            The copy. This description stays as it is.

        Raises:
            ValueError: A name is unknown, or a value is not allowed.
            TypeError: A value has the wrong type.
        """
        self._check_names(settings)
        return dataclasses.replace(self, **settings)

    def imperfections(self) -> list[str]:
        """Name the faults that are on in evaluation.

        Returns:
            Their settings. Those of a device are named as in "device.drift".
        """
        names: list[str] = []
        for name, off in self._off().items():
            if (value := getattr(self, name)) != off and self.__dataclass_fields__[name].metadata["role"] == "fault":
                has_parts = isinstance(value, Description) and value._off()
                names += [f"{name}.{part}" for part in value.imperfections()] if has_parts else [name]
        return names

    def evaluates_like(self, other: Description) -> bool:
        """Tell whether another description is the same chip.

        Args:
            other: A description of the same class.

        Returns:
            Whether they differ only in settings that act in training alone.
        """
        physical = (field.name for field in dataclasses.fields(self) if field.metadata.get("role") != "recipe")
        return all(getattr(self, name) == getattr(other, name) for name in physical)

    def without(self, names: Collection[str]) -> Self:
        """Make a copy with some faults off, and with them whatever needs them.

        Args:
            names: As `imperfections` gives them. Others are passed by.

        Returns:
            The copy.
        """
        off = self._off()
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, value in values.items():
            if name in names and name in off:
                values[name] = off[name]
            elif isinstance(value, Description):
                values[name] = value.without([one.partition(".")[2] for one in names if one.startswith(f"{name}.")])
        while unmet := self._unmet(values, "needs"):
            values |= {name: off[name] for name, _ in unmet}
        return self.replace(**values)

    def to_dict(self) -> dict[str, Any]:
        """Turn the settings into plain values that JSON and TOML can hold.

        Returns:
            A dict with every setting, in which "kind" names the class and None is written as "off".
        """
        values = {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}
        return {"kind": type(self).__name__} | values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Make a description from plain values. This is the inverse of `to_dict`.

        Args:
            values: The settings by name. Those that are left out keep their defaults. "kind" may name a subclass, and
                is required when this is called on `Description` itself.

        Returns:
            The new description.

        Raises:
            ValueError: The kind or a name is unknown, or a value is not allowed.
            TypeError: `values` is not a dict, a required setting is missing, or a value has the wrong type.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"{cls.__name__}.from_dict takes a dict of settings, not {values!r}.")
        values = dict(values)
        kind = cls._kind(values.pop("kind")) if "kind" in values else cls
        if kind is Description:
            raise ValueError(f'The settings need a "kind", one of {quoted(sorted(_kinds), limit=40)}.')
        kind._check_names(values)
        hints = _hints(cast(Any, kind))
        return kind(**{name: kind._from_plain(name, value, hints.get(name, Any)) for name, value in values.items()})

    @classmethod
    def _kind(cls, name: Any) -> type[Self]:
        kinds = {key: kind for key, kind in _kinds.items() if issubclass(kind, cls)} | {cls.__name__: cls}
        for key, kind in kinds.items():
            if key.lower() == str(name).lower():
                return kind
        others = sorted(kinds.keys() - {cls.__name__}) or [cls.__name__]
        raise ValueError(f"{name!r} is no kind of {cls.__name__}. {suggest(name, others)}")

    @classmethod
    def _from_plain(cls, name: str, value: Any, hint: Any) -> Any:
        if isinstance(value, str) and value == OFF and _allows_none(hint):
            return None
        nested = [kind for kind in _options(hint) if isinstance(kind, type) and issubclass(kind, Description)]
        if not nested or not isinstance(value, str | Mapping):
            return value
        value = {"kind": value} if isinstance(value, str) else value
        default = cls.__dataclass_fields__[name].default
        if "kind" not in value and isinstance(default, Description):  # it changes only the settings that it names
            return type(default).from_dict({**default.to_dict(), **value})
        return nested[0].from_dict(value)

    @classmethod
    def _check_names(cls, names: Iterable[str]) -> None:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in names:
            if not known and (kinds := [key for key, kind in _kinds.items() if issubclass(kind, cls) and kind != cls]):
                raise ValueError(f'The setting {name!r} of a {cls.__name__} needs a "kind", one of {quoted(kinds)}.')
            if name not in known:
                raise ValueError(f"{cls.__name__} has no setting {name!r}. {suggest(name, known)}")

    @classmethod
    def _off(cls) -> dict[str, Any]:
        return {field.name: field.metadata["off"] for field in dataclasses.fields(cls) if "off" in field.metadata}

    @classmethod
    def _is_on(cls, name: str, given: Mapping[str, Any]) -> bool:
        """Whether `ideal(**given)` asks for this setting to act."""
        metadata = cls.__dataclass_fields__[name].metadata
        return name in given and given[name] not in (
            [metadata["off"]] if "off" in metadata else metadata.get("idle", ())
        )

    @classmethod
    def _unmet(cls, values: Mapping[str, Any], relation: str) -> list[tuple[str, str]]:
        """Pairs of a setting that is on and one that it needs and that is off."""
        off = cls._off()
        return [
            (name, needed)
            for name in off
            for needed in cls.__dataclass_fields__[name].metadata[relation]
            if values[name] != off[name] and needed in off and values[needed] == off[needed]
        ]


@cache
def _hints(cls: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls)
    except NameError:  # annotations that name a local class
        return {}


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _allows_none(hint: Any) -> bool:
    return type(None) in _options(hint)


def _conform(value: Any, hint: Any) -> Any:
    """`value` as the plain Python type that `hint` asks for, so that NumPy's numbers and lists are accepted."""
    for option in _options(hint):
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if option in (int, float):
            if isinstance(value, numbers.Integral if option is int else numbers.Real) and not isinstance(value, bool):
                return option(value)
        elif origin is Literal:
            if value in arguments:
                return value
        elif origin is tuple:
            items = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(items, list | tuple | range):
                kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
                if len(kinds) == len(items):
                    return tuple(map(_conform, items, kinds))
        elif option is Any or not isinstance(option, type) or isinstance(value, option):
            return value
    raise TypeError


def _in_words(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", bool: "True or False", str: "text", type(None): "None"}

    def one(option: Any) -> str:
        if typing.get_origin(option) is Literal:
            return one_of(*typing.get_args(option)).wanted
        if typing.get_origin(option) is tuple:
            return f"a list, each item {_in_words(typing.get_args(option)[0])}"
        return words.get(option) or f"an instance of {getattr(option, '__name__', option)}"

    return " or ".join(map(one, _options(hint)))


def _plain(value: Any) -> Any:
    if isinstance(value, Description):
        return value.to_dict()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return OFF if value is None else value
