"""Compiled kernels on disk. Nothing that goes wrong here may stop a run: the kernel is just compiled again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_BYTES = 16 * 2**20  # of one entry; a kernel has a few thousand
_SEAL_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("ANALOGNN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "analognn"


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    try:
        with open(folder() / f"{name}.kernel", "rb") as file:
            seal, content = file.read(_SEAL_BYTES), file.read(MAX_BYTES)
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    return content if seal == _seal(name, content) else None


def write(name: str, content: bytes) -> None:
    """Renaming is atomic, so processes that write the same entry need no lock."""
    with contextlib.suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder(), suffix=".draft")
        try:
            with open(handle, "wb") as file:
                file.write(_seal(name, content) + content)
            os.replace(draft, folder() / f"{name}.kernel")
        finally:
            Path(draft).unlink(missing_ok=True)
