"""Build a loop on a back end, or find out once that it cannot be done."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import has_memory
from analognn.kernels.ir.loop import MAX_TENSORS, Launch, Loop, Prepare, Unsupported

_MODULES = {"numba": f"{__package__}.cpu.launch", "triton": f"{__package__}.cuda.launch"}
_PLAIN = (Tensor, nn.Parameter)
_MAX_LAYOUTS = 256
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|cannot allocate memory|not enough memory", re.I)
_warned: set[str] = set()
failures: list[str] = []  # of this process, for `analognn check`


def is_plain(tensor: Tensor) -> bool:
    """Whether a loop may read this tensor straight from memory."""
    return type(tensor) in _PLAIN and has_memory(tensor)


class Kernel:
    def __init__(self, loop: Loop, backend: str) -> None:
        self.backend = backend
        self.obstacle = ""
        self._prepare: Prepare | None = None
        self._launches: dict[tuple[Any, ...], Launch] = {}
        try:
            if len(loop.inputs) + len(loop.outputs) > MAX_TENSORS:
                raise Unsupported(f"a kernel takes at most {MAX_TENSORS} tensors")
            self._prepare = importlib.import_module(_MODULES[backend]).build(loop)
        except Unsupported as error:
            self.obstacle = str(error)
        except Exception as error:
            self._fail(error)

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]) -> Launch | None:
        """Returns the launch that ran, which suits all tensors like these, or None if the caller must use torch."""
        if self._prepare is None:
            return None
        layout = (tensors[0].device, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
        try:
            if (launch := self._launches.get(layout)) is None:
                if len(self._launches) >= _MAX_LAYOUTS:
                    self._launches.clear()
                launch = self._launches[layout] = self._prepare(tensors)
            launch(tensors, numbers, keys)
        except Exception as error:  # Triton compiles at the first launch
            self._fail(error)
            return None
        return launch

    def _fail(self, error: Exception) -> None:
        self.obstacle = report_failure(self.backend, error)
        self._prepare = None


def report_failure(backend: str, error: Exception) -> str:
    """Warn, once for each back end, and put the failure in a phrase. Lack of memory is no fault of the kernel."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise error
    detail = f"{type(error).__name__}: {str(error).strip()[:300]}"
    if backend not in _warned:
        _warned.add(backend)
        warnings.warn(
            f"A {backend} kernel failed to build, so it runs as plain torch operations, which give the same "
            f"results more slowly. Set ANALOGNN_BACKEND=torch to use those from the start. The cause: {detail}",
            RuntimeWarning,
            stacklevel=3,
        )
    failures.append(f"its {backend} kernel failed to build ({' '.join(detail.split())})")
    return failures[-1]


kernel_for = functools.lru_cache(maxsize=4096)(Kernel)
