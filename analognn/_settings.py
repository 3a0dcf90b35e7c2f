"""Checks on the settings of effects, whose errors name the value and the fix. Each takes `(label, value)`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from analognn._requirements import Requirement, one_of, within

Check = Callable[[str, Any], None]


def number(wanted: str, *, tensors: bool = True, whole: bool = False, **limits: Any) -> Check:
    """A check that a real number, or every element of a tensor, is `within` the limits, which `wanted` describes."""
    inside = within(**limits).holds
    rule = Requirement(wanted, (lambda value: inside(value) & (value % 1 == 0)) if whole else inside)

    def check(label: str, value: Any) -> None:
        if tensors and isinstance(value, Tensor) and not value.is_complex() and value.dtype != torch.bool:
            if len(wrong := value.detach()[~rule.holds(value.detach())]):
                raise ValueError(f"{label} must be {wanted}, but the tensor holds {wrong[0].item()!r}.")
        elif not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{label} must be {wanted}, not the {type(value).__name__} {value!r}.")
        else:
            rule(label, value)

    return check


def whole(low: int, high: int, *, tensors: bool = False) -> Check:
    return number(f"a whole number from {low} to {high}", tensors=tensors, whole=True, at_least=low, at_most=high)


real = number("a number", finite=False)
finite = number("a finite number")
positive = number("a finite number above 0", above=0)
non_negative = number("0 (off) or a finite number above 0", at_least=0)
fraction = number("a number from 0 to 1", at_least=0, at_most=1)
leakage = number("a probability in [0, 1), such as 0.5", tensors=False, at_least=0, below=1)
precision = whole(1, 2**31 - 1, tensors=True)
flag = one_of(True, False)


def also(option: str | None, check: Check) -> Check:
    """Accept `option` beside whatever `check` accepts."""

    def wider(label: str, value: Any) -> None:
        if type(value) is type(option) and value == option:
            return
        try:
            check(label, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error} It may also be {option!r}.") from None

    return wider


def axes(label: str, value: Any) -> None:
    items = value if isinstance(value, tuple) else (value,)
    if not items or not all(type(item) is int for item in items):
        raise TypeError(f"{label} must be an axis or a tuple of axes, such as 0 or (1, 2), not {value!r}.")


def axes_of(x: Tensor, axis: int | tuple[int, ...], owner: nn.Module) -> set[int]:
    """`axis` as axes of `x`, counted from the front."""
    items = axis if isinstance(axis, tuple) else (axis,)
    if not all(-x.dim() <= item < x.dim() for item in items):
        raise ValueError(
            f"{type(owner).__name__}(axis={axis!r}) got a tensor of shape {tuple(x.shape)}, which has no such axis. "
            "Choose another axis, or a site that leaves this tensor out."
        )
    return {item % x.dim() for item in items}


class Checked(nn.Module):
    """A module whose settings, the keys of `checks`, are checked whenever they are assigned."""

    checks: ClassVar[dict[str, Check]] = {}

    def check_together(self, name: str, value: Any) -> None:
        """Raise if this new value does not fit the other settings. Some may not be assigned yet."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.checks:
            super().__setattr__(name, value)
            return
        label = f"{type(self).__name__}'s {name}"
        self.checks[name](label, value)
        self.check_together(name, value)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's numbers become Python's
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        current = getattr(self, name, None)
        if isinstance(current, nn.Parameter) and not isinstance(value, nn.Parameter):
            _overwrite(label, current, value)
            return
        if hasattr(self, name):
            delattr(self, name)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            # It follows `.to()`, but like a float it is no part of a checkpoint, whose keys then never change.
            self.register_buffer(name, value, persistent=False)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        rare = type(self).__init__.__kwdefaults__ or {}  # keyword-only settings appear only when they were changed
        shown = {name: _brief(getattr(self, name)) for name in self.checks}
        return ", ".join(
            f"{name}={text}" for name, text in shown.items() if name not in rare or text != _brief(rare[name])
        )


def _overwrite(label: str, parameter: nn.Parameter, value: Any) -> None:
    """Keep the parameter itself, since an optimiser holds it."""
    try:
        with torch.no_grad():
            parameter.copy_(torch.as_tensor(value, dtype=parameter.dtype))
    except (TypeError, RuntimeError):
        raise ValueError(
            f"{label} is a learned parameter of shape {tuple(parameter.shape)}, which cannot hold {_brief(value)}. "
            "Give a number or a tensor of that shape, or make a new effect."
        ) from None


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{'learned' if isinstance(value, nn.Parameter) else 'tensor'}{list(value.shape)}"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
