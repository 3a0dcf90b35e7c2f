"""The error that edits and engines raise, and the wording that helps to mend it."""

from __future__ import annotations

import inspect
import os
import warnings

import torch

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__), "<analognn")


class GraphError(ValueError):
    """A model, an edit or a backward rule that cannot be run as asked. The message names the cause and the fix.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> try:
        ...     net.splice(ann.after("fc"), ann.nn.Clamp())
        ... except ann.GraphError as error:
        ...     print(error)
        after("fc") matches no module that ran. ...
    """


class Outdated(BaseException):
    """A run found that its plan does not hold, at the event given as argument. The network plans again.

    Users never see it, and it is no `Exception`, so that a model's own `except` lets it by.
    """


def display(path: str) -> str:
    return path or "(model)"


def name_node(error: BaseException, name: str) -> None:
    """Add the node to an exception's message, keeping its type. The innermost node wins."""
    if isinstance(error, GraphError) or hasattr(error, "_analognn_node"):
        return
    error._analognn_node = name  # type: ignore[attr-defined]
    where = f'in node "{name}"'
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error} ({where})",)
    if where not in str(error):
        error.add_note(where)


def warn(message: str) -> None:
    """Warn in the name of the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
