"""Keeping torch from rounding the operands of a chip's float32 products.

By default a GPU convolves in TF32, which keeps 11 bits of each operand, and many scripts ask the same for matrix
products. That would be a further converter, which the chip does not have. The settings are those of the whole process.
"""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_NOTHING = nullcontext()


def _switches(device: str) -> list[tuple[Any, str, tuple[Any, ...]]]:
    """Each setting's owner, its name, and the values that mean float32. Torch 2.9 gave them a new form."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return [(owner, "allow_tf32", (False,)) for owner in (backends.cuda.matmul, backends.cudnn) if device == "cuda"]
    owners = {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
    }
    return [(owner, "fp32_precision", ("ieee", "none")) for owner in owners[device]]


class _FullPrecision:
    """The first thread to enter changes the settings, and the last to leave puts them back."""

    def __init__(self, device: str) -> None:
        self._switches, self._lock = _switches(device), threading.Lock()
        self._inside = 0
        self._changed: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            for owner, name, exact in self._switches:
                if (value := getattr(owner, name)) not in exact:
                    self._changed.append((owner, name, value))
                    setattr(owner, name, exact[0])

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            while self._changed and not self._inside:
                owner, name, value = self._changed.pop()
                if name == "fp32_precision":  # "none" follows a more general setting, which may be what it did before
                    setattr(owner, name, "none")
                if getattr(owner, name) != value:
                    setattr(owner, name, value)


_CPU, _CUDA = _FullPrecision("cpu"), _FullPrecision("cuda")


def full_precision(x: Tensor) -> AbstractContextManager[None]:
    """A context for the products of a chip that is given `x`."""
    return _CUDA if x.is_cuda else _CPU if x.is_cpu else _NOTHING
