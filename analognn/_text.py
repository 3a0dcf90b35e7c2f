"""Reading a text file as editors, spreadsheets and instruments save it."""

from pathlib import Path


def read_text(path: Path, max_bytes: int, too_large: str) -> str:
    """The file's text. One of over `max_bytes` raises a `ValueError` with the message `too_large`."""
    from bs4.dammit import UnicodeDammit

    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(too_large)
    # A byte-order mark comes before these. Latin-1 takes any bytes, so nothing is ever guessed from statistics.
    # An empty file goes in as an empty line, or the library would log that characters were lost.
    return UnicodeDammit(data or b"\n", user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
