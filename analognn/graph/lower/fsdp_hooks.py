"""Keeping the work of FSDP's hooks from the editor, which would give them noisy weights to gather."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from analognn._torch_private import FORWARD_HOOK_ATTRIBUTES, innermost_function_mode, is_fsdp_hook
from analognn.graph.lower.eager import EagerEditor
from analognn.graph.model.overlay import overlaid
from analognn.graph.model.pytree import flatten


def hiding_fsdp(modules: Iterable[nn.Module]) -> overlaid:
    return overlaid((module, name, _with_fsdp_hidden) for module in modules for name in FORWARD_HOOK_ATTRIBUTES)


def _with_fsdp_hidden(hooks: dict[int, Any]) -> dict[int, Any]:
    return {number: partial(_unseen, hook) if is_fsdp_hook(hook) else hook for number, hook in hooks.items()}


def _unseen(hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
    """`given` is the args and kwargs before a call, and the args and the result after it."""
    if not isinstance(editor := innermost_function_mode(), EagerEditor):
        return hook(module, *given)
    with editor.pause():
        result = hook(module, *given)
    old, new = flatten(given)[0], flatten(result)[0]
    for before, after in zip(reversed(old), reversed(new), strict=False):  # it may have cast them, or tied them in
        if after is not before:
            editor.edges.like(before, after)
    return result
