"""Writes that neither a kill nor a power cut can tear."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_with(path: Path, fill: Callable[[Path], object], *, keep_old_as: Path | None = None) -> None:
    """`fill` writes a draft, which then takes the place of `path`. If anything fails, what was there stays."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        fill(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # the new name is in the folder. Windows and some network drives cannot flush one
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(path: Path, content: bytes | memoryview, *, keep_old_as: Path | None = None) -> None:
    write_with(path, lambda partial: partial.write_bytes(content), keep_old_as=keep_old_as)
