"""Results that are made of tables and sentences: as text for `print`, and as HTML for a notebook."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

from analognn._wording import printable

MAX_ROWS = 40  # of a table or a text in a notebook
MAX_CHARACTERS = 1000  # of a cell or a line there

# The theme gives all other colours. These are translucent, so that they suit light and dark ones.
_MARKED = "background-color: rgba(255, 110, 40, 0.25); font-weight: bold"
_REMARK = "margin: 0; padding: 0.15em 0.7em; border-left: 3px solid rgba(128, 128, 128, 0.4); font-size: 0.9em"
_SHORTENED = "This is shortened. To see all of it, print the result, or a network's summary()."


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    formats: Sequence[str] = ()  # of each column's numbers. A column without one is text
    marked: int | None = None  # the row that a notebook highlights

    def column_formats(self) -> Sequence[str]:
        return self.formats or [""] * len(self.headers)


Part = Table | str


class Tabular:
    """A result that lists its `_parts`. A dataclass needs `repr=False`, or it would get a `__repr__` of its own."""

    def _parts(self) -> Sequence[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(as_text(self._short_parts()))

    def _repr_html_(self) -> str:
        shown = (_table_html(part) if isinstance(part, Table) else _lines_html(part) for part in self._short_parts())
        # The classes keep MathJax from reading a "$" in a name as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(shown)}</div>'

    def _short_parts(self) -> list[Part]:
        parts = list(self._parts())
        short = [_short_table(part) if isinstance(part, Table) else _short_lines(part) for part in parts]
        return parts if short == parts else [*short, _SHORTENED]


def as_text(parts: Sequence[Part]) -> str:
    return "\n\n".join(_table_text(part) if isinstance(part, Table) else part for part in parts)


def shortened(text: str) -> str:
    """Text of a size that suits a notebook, which says so if anything is left out."""
    short = _short_lines(text)
    return text if short == text else f"{short}\n\n{_SHORTENED}"


def _table_text(table: Table) -> str:
    from tabulate import tabulate

    texts = [column for column, style in enumerate(table.column_formats()) if not style]
    as_they_are = texts if table.formats and table.rows else True
    return tabulate(table.rows, table.headers, floatfmt=table.column_formats(), disable_numparse=as_they_are)


def _table_html(table: Table) -> str:
    def line(tag: str, cells: Sequence[Any], style: str = "") -> str:
        shown = (
            f'<{tag} style="text-align: {"right" if number_format else "left"}; vertical-align: top">'
            f"{_escaped(_cell_text(cell, number_format))}</{tag}>"
            for cell, number_format in zip(cells, table.column_formats(), strict=True)
        )
        return f'<tr style="{style}">{"".join(shown)}</tr>' if style else f"<tr>{''.join(shown)}</tr>"

    rows = "".join(line("td", row, _MARKED if at == table.marked else "") for at, row in enumerate(table.rows))
    whole = f'<table style="margin: 0 0 0.7em"><thead>{line("th", table.headers)}</thead><tbody>{rows}</tbody></table>'
    return f'<div style="overflow-x: auto">{whole}</div>'


def _cell_text(cell: Any, number_format: str) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else format(cell, number_format)


def _lines_html(text: str) -> str:
    return "".join(f'<p style="{_REMARK}">{_escaped(line)}</p>' for line in text.split("\n"))


def _escaped(text: str) -> str:
    return "<br>".join(html.escape(printable(line)) for line in text.split("\n"))


def _short_table(table: Table) -> Table:
    """Its first and last rows, and the marked one."""
    kept = _ends(len(table.rows), table.marked)
    gap = ["…", *[None if style else "" for style in table.column_formats()[1:]]]
    if None not in kept and all(_cut(cell) is cell for row in table.rows for cell in row):
        return table
    rows = [gap if at is None else list(map(_cut, table.rows[at])) for at in kept]
    return table._replace(rows=rows, marked=None if table.marked is None else kept.index(table.marked))


def _short_lines(text: str) -> str:
    lines = text.split("\n")
    return "\n".join("…" if at is None else _cut(lines[at]) for at in _ends(len(lines)))


def _ends(count: int, also: int | None = None) -> list[int | None]:
    """The positions to show, with None for each gap."""
    kept: list[int | None] = []
    for at in range(count):
        if at < MAX_ROWS // 2 or at >= count - MAX_ROWS // 2 or at == also:
            kept.append(at)
        elif kept[-1] is not None:
            kept.append(None)
    return kept


def _cut(cell: Any) -> Any:
    return cell[:MAX_CHARACTERS] + "…" if isinstance(cell, str) and len(cell) > MAX_CHARACTERS else cell
