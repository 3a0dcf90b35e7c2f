"""The thread-wide settings that change what a torch call does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from analognn._torch_private import saved_tensor_hook

_DEVICES = ("cpu", "cuda", "mps")


class TorchModes(NamedTuple):
    grad: bool
    autocast: tuple[torch.dtype | None, ...]

    @staticmethod
    def now() -> TorchModes:
        enabled = torch.is_autocast_enabled
        dtypes = tuple([torch.get_autocast_dtype(device) if enabled(device) else None for device in _DEVICES])
        return TorchModes(torch.is_grad_enabled(), dtypes)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device, wanted, current in zip(_DEVICES, self.autocast, TorchModes.now().autocast, strict=True):
                if wanted != current:
                    stack.enter_context(torch.autocast(device, wanted or current, enabled=wanted is not None))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            yield


def outside_checkpoint() -> AbstractContextManager[Any]:
    """Hide the enclosed work from the caller's `checkpoint`, which would expect it again when it recomputes."""
    if saved_tensor_hook() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors made here have version counters and can be trained later. The grad mode stays as it is."""
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield
