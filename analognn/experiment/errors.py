"""Failures that the user can put right. The command line prints these without a traceback."""


class ExperimentError(ValueError):
    """Bad input: a file, flag or value. The message names it and the fix.

    Example:
        >>> ann.experiment.build_model("mpl", (1, 8, 8))
        Traceback (most recent call last):
        analognn.experiment.errors.ExperimentError: The model "mpl" is unknown. Did you mean "mlp"? ...
    """


class RunStopped(RuntimeError):
    """A valid run could not go on, as when the loss turns NaN or the disk fills."""
