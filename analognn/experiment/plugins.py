"""The user's own code, named as `module:callable`."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from analognn.experiment.errors import ExperimentError, blaming_model


def import_callable(name: str) -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]) or module.endswith(".py"):
        raise ExperimentError(f'"{name}" is not of the form module:callable. For build() in nets.py, write nets:build.')
    # `python -m analognn` looks in the current folder, and the `analognn` script is to be the same program.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with blaming_model(f'"{name}" cannot be imported'):
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, SyntaxError) as error:
            raise ExperimentError(
                f'"{name}" cannot be imported: {error}. The module must be in the current folder or on PYTHONPATH.'
            ) from error
    if not callable(found):
        raise ExperimentError(f'"{name}" is a {type(found).__name__}. Name a function or a class.')
    return found
