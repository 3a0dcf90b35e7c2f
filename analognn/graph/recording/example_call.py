"""The call that a network was recorded with. It is kept, so that the graphs can be drawn again at any time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.model.pytree import copy_tree, flatten, unflatten
from analognn.graph.model.torch_modes import TorchModes, outside_inference_mode


class ExampleCall:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with outside_inference_mode():
            self._arguments = copy_tree((args, kwargs))
        self.modes = TorchModes.now()
        self._flags = {path: module.training for path, module in model.named_modules()}
        self._anchor = _anchor(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"modes" if name == "ambient" else name: value for name, value in state.items()})  # format 1

    def arguments(self, model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, moved and cast as the model has been since."""
        then, now = self._anchor, _anchor(model)
        if then is None or now is None or then == now:
            return self._arguments

        def moved(x: Tensor) -> Tensor:
            return x.to(now[1] if x.device == then[1] else x.device, now[0] if x.dtype == then[0] else x.dtype)

        tensors, spec = flatten(self._arguments)
        by_identity = {id(x): moved(x) for x in tensors}
        return unflatten(spec, [by_identity[id(x)] for x in tensors])

    @contextmanager
    def as_recorded(self, model: nn.Module) -> Iterator[None]:
        """Put back the training flags and the grad mode of the original call for a while."""
        with training_flags(model, self._flags), self.modes.entered():
            yield


@contextmanager
def training_flags(model: nn.Module, flags: dict[str, bool]) -> Iterator[None]:
    modules = dict(model.named_modules())
    previous = {path: module.training for path, module in modules.items()}
    try:
        for path, module in modules.items():
            module.training = flags.get(path, module.training)
        yield
    finally:
        for path, module in modules.items():
            module.training = previous[path]


def _anchor(model: nn.Module) -> tuple[torch.dtype, torch.device] | None:
    tensors = (tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point())
    return next(((tensor.dtype, tensor.device) for tensor in tensors), None)
