"""A whole web page as the output of a notebook's cell."""

from __future__ import annotations

import html
from typing import Any

MAX_CHARACTERS = 2_000_000


class WebPage(str):
    """The HTML text of a page, which a notebook shows as that page."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        large = ", which is too large for a notebook" if len(self) > MAX_CHARACTERS else ""
        printer.text(f"A web page of {len(self):,} characters{large}. Write it to an .html file to see it.")

    def _repr_html_(self) -> str | None:
        if len(self) > MAX_CHARACTERS:
            return None
        # The frame keeps the page's styles, ids and script apart from those of the notebook and of other pages.
        return (
            f'<iframe title="Report" sandbox="allow-scripts" srcdoc="{html.escape(self)}" '
            'style="width: 100%; height: 640px; border: 1px solid #8886; box-sizing: border-box; resize: vertical">'
            "</iframe>"
        )
