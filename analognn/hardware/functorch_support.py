"""A chip's state under `torch.func`, which lets a function neither write to a buffer nor read a tensor's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from analognn._torch_private import is_batched, outside_transforms, transform_depth, unwrapped
from analognn.graph import GraphError

F = TypeVar("F", bound=Callable[..., Any])
ONE_CHIP = "one chip cannot hold several sets of weights. Loop over them instead."


def on_plain_tensors(refusal: str) -> Callable[[F], F]:
    """For a method that passes no gradient. `refusal` says why it cannot serve all the samples of a `vmap`."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def call(*args: Any) -> Any:
            if not transform_depth():
                return method(*args)
            if any(isinstance(arg, Tensor) and is_batched(arg) for arg in args):
                raise GraphError(f"Under vmap, {refusal}")
            with outside_transforms():
                return method(*(unwrapped(arg).detach() if isinstance(arg, Tensor) else arg for arg in args))

        return cast(F, call)

    return decorate
