"""Words for people: listing names, saying which one the user may have meant, and giving a quantity with its unit."""

import difflib
import math
from collections.abc import Iterable


def quoted(names: Iterable[str], limit: int = 8) -> str:
    names = list(names)
    shown = ", ".join(f'"{name}"' for name in names[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def closest(word: object, names: Iterable[str], count: int = 1, cutoff: float = 0.6) -> list[str]:
    """The names that look most like `word`, in their given order. Case does not matter."""
    folded = {name.lower(): name for name in names if name}
    close = difflib.get_close_matches(str(word).lower(), folded, count, cutoff)
    return [name for key, name in folded.items() if key in close]


def suggest(word: object, choices: Iterable[str]) -> str:
    """One sentence with the nearest of a few choices, or with all of them if none is near."""
    if close := closest(word, choices := list(choices)):
        return f"Did you mean {quoted(close)}?"
    return f"Choose from {quoted(choices, limit=40)}." if choices else "Nothing can be set here."


def nearest(word: str, names: Iterable[str]) -> str:
    """The three nearest of a model's names, which are too many to list."""
    return f"Nearest: {quoted(close)}. " if (close := closest(word, names, 3, 0)) else ""


def printable(text: str) -> str:
    """Control characters and lone surrogates are written out, as XML and UTF-8 cannot hold them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def in_units(value: float, unit: str) -> str:
    """Four digits, with an SI prefix."""
    if not 1e-18 <= value < 1e3:
        return "unknown" if math.isnan(value) else f"{value:.4g} {unit}"
    step = max(-math.floor(math.log10(float(f"{value:.4g}")) / 3), 0)
    return f"{value * 1000**step:.4g} {('', 'm', 'µ', 'n', 'p', 'f', 'a')[step]}{unit}"
