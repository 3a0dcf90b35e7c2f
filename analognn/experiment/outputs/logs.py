"""Opening TensorBoard's log files, for runs and for sweeps."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


@contextmanager
def open_writer(folder: Path, purge_step: int | None = None) -> Iterator[SummaryWriter]:
    """On a full disk the writer's thread would print a traceback. The next flush raises the same error anyway."""
    previous = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            previous(failure)

    threading.excepthook = hook
    try:
        with SummaryWriter(str(folder), purge_step=purge_step) as writer:
            yield writer
    finally:
        threading.excepthook = previous
