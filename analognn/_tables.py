"""Reading a table of numbers. It never guesses: what has two readings is an error that names its line."""

from __future__ import annotations

import csv
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from analognn._requirements import one_of
from analognn._text import read_text

MAX_BYTES = 16 * 2**20

_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,]*(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ \u00a0\u202f'’\x92](?=\d{3}(\D|$))")  # \x92 is Windows's ’ read as Latin-1
_REMARK = re.compile(r"\s*#(?![^\sa-z;,|]+[\t;,| ]+[-+.\d#])")  # but not a spreadsheet's #DIV/0! beside a value
_DELIMITERS = ("\t", ";", "|", ",", " ")  # a comma may be a decimal mark, so the surer ones come first


class _Row(NamedTuple):
    line: int
    text: str
    cells: list[str]

    def is_data(self, width: int) -> bool:
        return len(self.cells) == width and all(map(_NUMBER.fullmatch, self.cells))


class _LineError(ValueError):
    def __init__(self, row: _Row, problem: str) -> None:
        super().__init__(f"line {row.line} ({row.text[:80]!r}) {problem}")


def read_points(
    path: str | os.PathLike[str], columns: tuple[str, str], decimal: str | None = None
) -> tuple[list[float], list[float]]:
    """Both columns, sorted by the first. `columns` is what the errors call them, and `decimal` is the decimal mark."""
    key, value = columns
    with _reading(path, 2, f"two columns, {key} and then {value}", decimal) as (rows, decimal):
        points: dict[float, tuple[float, int]] = {}
        for row in rows:
            x, y = (_value(cell, decimal, row) for cell in row.cells)
            earlier, line = points.setdefault(x, (y, row.line))
            if earlier != y:
                raise _LineError(row, f"gives another {value} for the {key} of line {line}. Keep one, or average them.")
        if len(points) < 2:
            raise _LineError(rows[0], "is the only point. A table needs at least 2.")
    return sorted(points), [points[x][0] for x in sorted(points)]


def read_grid(path: str | os.PathLike[str], height: int, width: int, decimal: str | None = None) -> list[list[float]]:
    """A table of a known size, row by row. It may have NaN for what was not measured."""
    layout = f"{height} row(s) of {width} number(s), without row or column numbers"
    with _reading(path, width, layout, decimal) as (rows, decimal):
        if len(rows) != height:
            raise ValueError(f"it has {len(rows)} rows of numbers, from line {rows[0].line} on. Save {layout}.")
        return [
            [math.nan if cell.lower() == "nan" else _value(cell, decimal, row) for cell in row.cells] for row in rows
        ]


@contextmanager
def _reading(
    path: str | os.PathLike[str], width: int, layout: str, decimal: str | None
) -> Iterator[tuple[list[_Row], str]]:
    """The rows of numbers, and their decimal mark. An error inside is given the file's name."""
    one_of(".", ",", None)("decimal", decimal)
    try:
        text = read_text(Path(path), MAX_BYTES, "the file is over the limit of 16 MiB. Keep fewer points.")
        if "\0" in text:
            raise ValueError("this is no text file. Save the sheet as CSV, in UTF-8.")
        rows, delimiter = _table(text, width, layout)
        yield rows, decimal or _decimal_mark(rows, delimiter)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _table(text: str, width: int, layout: str) -> tuple[list[_Row], str]:
    """The rows that hold points, and what separates their cells. `layout` describes the columns for an error."""
    lines = [
        (number, line.rstrip("".join(_DELIMITERS)) if width == 1 else line)
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text.replace("−", "-")), start=1)
        if line.strip(' \t;,|"\x1a\u00a0') and not _REMARK.match(line)
    ]
    best: tuple[int, str, list[_Row]] = (-1, ",", [])
    for delimiter in _DELIMITERS:
        rows = [_Row(number, line, _cells(line, delimiter)) for number, line in lines]
        score = sum(
            len(row.cells) >= min(width, 2) and all(map(_NUMBER.fullmatch, filter(None, row.cells))) for row in rows
        )
        if score > best[0]:
            best = (score, delimiter, rows)
    _, delimiter, rows = best
    if rows and all(row.cells[:1] == [""] for row in rows):  # a sheet whose table starts further right
        margin = min(next(i for i, cell in enumerate([*row.cells, "end"]) if cell) for row in rows)
        rows = [row._replace(cells=row.cells[margin:]) for row in rows]

    count = {1: "one number", 2: "two numbers"}.get(width, f"{width} numbers")
    first = next((i for i, row in enumerate(rows) if row.is_data(width)), len(rows))
    # A damaged first point must not pass for a title, so numbers right above the points count as data.
    while first and any(map(_NUMBER.fullmatch, rows[first - 1].cells)):
        first -= 1
    if first == len(rows):
        last = f" (line {rows[-1].line} is {rows[-1].text[:80]!r})" if rows else ""
        raise ValueError(f"no line holds {count} and nothing else{last}. Save {layout}.")
    for row in rows[first:]:
        if not row.is_data(width):
            raise _LineError(
                row,
                f"is not {count}, but {len(row.cells)} cell(s): {row.cells[:6]}. Keep {layout}; "
                "with decimal commas separate them by semicolons; and start a remark with #.",
            )
    return rows[first:], delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    line = line.strip() if delimiter == " " else line
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    if delimiter == ",":  # "1 200,5" is rather two cells with a space between them
        return cells
    return [_SPACED_THOUSANDS.sub("", cell) for cell in cells]


def _decimal_mark(rows: list[_Row], delimiter: str) -> str:
    """The mark that the numbers prove, as "0,5" does and "1,500" does not."""
    doubtful = None
    for row in rows:
        for cell in row.cells:
            marks = re.findall("[.,]", cell)
            if marks and not _GROUPED.fullmatch(cell):
                return marks[-1]
            if len(marks) > 1:
                return "." if marks[0] == "," else ","
            # Where commas separate the cells, a point is a decimal point.
            if marks and not (marks == ["."] and delimiter == ","):
                doubtful = doubtful or _LineError(
                    row, f'is ambiguous: the mark in {cell} may group thousands. Pass decimal="." or decimal=",".'
                )
    if doubtful:
        raise doubtful
    return "."


def _value(cell: str, decimal: str, row: _Row) -> float:
    group = "," if decimal == "." else "."
    whole, mark, rest = cell.partition(decimal)
    if _GROUPED.fullmatch(whole):
        whole = whole.replace(group, "")
    if group in whole + rest or decimal in rest:
        raise _LineError(row, f"has {cell}, but the decimal mark is {decimal!r}. Use one mark throughout.")
    value = float(f"{whole}.{rest}" if mark else whole)
    if not math.isfinite(value):
        raise _LineError(row, f"has {cell}, which is not finite. Remove that point.")
    return value
