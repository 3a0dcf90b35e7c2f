"""Reading TOML as people save it, and nested tables as dotted keys."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from analognn._text import read_text
from analognn.experiment.errors import ExperimentError

MAX_BYTES = 2**20
_BACKSLASH = "Write a Windows path in single quotes, as in 'C:\\data', or with forward slashes."


def read(path: Path) -> dict[str, Any]:
    try:
        text = re.sub("\r\n?", "\n", read_text(path, MAX_BYTES, "is over 1 MiB"))
    except OSError as error:
        raise ExperimentError(f"{path} cannot be read: {error.strerror}. Give the path of a TOML file.") from error
    except ValueError as error:
        raise ExperimentError(f"{path} {error}. Is it the TOML file that you meant?") from None
    if not text.strip():
        raise ExperimentError(f"{path} is empty. Was it saved? To use the defaults, give no file.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:100] if place else ""
        raise ExperimentError(f"{path} is not valid TOML: {error}{line and f': {line!r}'}. {_advice(line)}") from error
    for key, value in flatten(table).items():
        # "C:\temp" is valid TOML, and holds a tab.
        if isinstance(value, str) and re.search("[\0-\x1f]", value):
            raise ExperimentError(f"{path}: {key} = {value!r} holds a control character. {_BACKSLASH}")
    return table


def _advice(line: str) -> str:
    if "\xa0" in line:
        return "It holds a no-break space, as text copied from a web page may. Type an ordinary one."
    if "\\" in line:
        return _BACKSLASH
    if re.search(r"\b(None|null|off)\b", line):
        return 'To turn a setting off, write "off" in straight quotes.'
    return "Text needs straight quotes, true and false are lower-case, and numbers look like 0.5."


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def put(table: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `table` with `values` set, which are given by dotted key."""
    table = dict(table)
    for key, value in values.items():
        head, _, rest = key.partition(".")
        inner = table.get(head, {})
        if rest and not isinstance(inner, Mapping):
            raise ExperimentError(f"{key} cannot be set, because {head} = {inner!r} is not a table. Make it one.")
        table[head] = put(inner, {rest: value}) if rest else value
    return table
