"""Failures that the user can put right. The command line prints these without a traceback."""

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_LIBRARIES = ("<", os.path.dirname(os.path.dirname(__file__)) + os.sep, *map(sysconfig.get_path, ("stdlib", "purelib")))


class ExperimentError(ValueError):
    """Bad input: a file, flag or value. The message names it and the fix.

    Example:
        >>> ann.experiment.build_model("mpl", (1, 8, 8))
        Traceback (most recent call last):
        analognn.experiment.errors.ExperimentError: The model "mpl" is unknown. Did you mean "mlp"? ...
    """


class RunStopped(RuntimeError):
    """A valid run could not go on, as when the loss turns NaN or the disk fills."""


class ModelError(ExperimentError):
    """The user's model raised an exception, which is this one's cause."""

    def __init__(self, message: str, advice: str = "") -> None:
        super().__init__(f"{message} {advice}".strip())
        self.advice = advice


@contextmanager
def blaming_model(failure: str, advice: str = "") -> Iterator[None]:
    """Put what the code inside raises into one line that starts with `failure`, and names the user's line."""
    try:
        yield
    except (ExperimentError, RunStopped):
        raise
    except Exception as error:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(_LIBRARIES)]
        where = f" in {os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}" if frames else ""
        text = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"{failure}{f': {text}' if text else ''} ({type(error).__name__}{where}).", advice) from error
