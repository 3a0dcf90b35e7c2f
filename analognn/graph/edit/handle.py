"""What an edit returns: the way to change its settings, or to undo it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.edit.kinds import Edit


class Handle:
    """What an edit such as `net.splice` returns. Keep it to change the edit's settings, or to undo it."""

    def __init__(self, edit: Edit, remove: Callable[[Edit], None]) -> None:
        self._edit, self._remove = edit, remove
        self._active = True

    def __repr__(self) -> str:
        return f"<{self._edit.text}{'' if self._active else ', removed'}>"

    @property
    def modules(self) -> list[nn.Module]:
        """The modules that the edit has put into the network. Each match has its own copy of those that you gave."""
        return list(self._edit.modules()) if self._active else []

    def remove(self) -> None:
        """Undo the edit. Doing so again does nothing."""
        if self._active:
            self._remove(self._edit)
            self._active = False

    def set(self, **settings: Any) -> None:
        """Change settings, as in `handle.set(std=0.01)`. If any value is refused, nothing changes.

        Args:
            **settings: The new values. Each goes to all of `modules`, and to all modules inside them, that have it.

        Raises:
            ValueError: No module has such a setting, a value is not allowed, or the edit was removed.
        """
        if not self._active:
            raise ValueError(f"{self._edit.text} was removed, so set() would change nothing. Make the edit again.")
        inner = [part for module in (*self._edit.modules(), *self._edit.templates) for part in module.modules()]
        for name in settings:
            if not any(_has_setting(module, name) for module in inner):
                known = sorted({name for module in inner for name in vars(module) if _has_setting(module, name)})
                raise ValueError(
                    f'Nothing in {self._edit.text} has a setting "{name}". It has: {", ".join(known) or "none"}.'
                )
        undo: list[tuple[nn.Module, str, Any]] = []
        try:
            for module in inner:
                for name, value in settings.items():
                    if _has_setting(module, name):
                        old = getattr(module, name)
                        undo.append((module, name, old.detach().clone() if isinstance(old, nn.Parameter) else old))
                        _assign(module, name, value)
        except Exception:
            for module, name, old in reversed(undo):
                _assign(module, name, old)
            raise


def _has_setting(module: nn.Module, name: str) -> bool:
    if name.startswith("_") or name in ("training", "call_super_init", "dump_patches") or not hasattr(module, name):
        return False
    return not callable(getattr(type(module), name, None))


def _assign(module: nn.Module, name: str, value: Any) -> None:
    current = getattr(module, name)
    if isinstance(current, nn.Parameter) and not isinstance(value, nn.Parameter):
        # A learned setting stays the tensor that the optimiser holds.
        if (check := getattr(module, "checks", {}).get(name)) is not None:
            check(name, value)
        with torch.no_grad():
            current.copy_(torch.as_tensor(value))
    elif isinstance(current, Tensor) and isinstance(value, int | float) and name in dict(module.named_buffers()):
        setattr(module, name, torch.full_like(current, value))
    else:
        setattr(module, name, value)
