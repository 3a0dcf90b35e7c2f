"""The progress bar: a widget in a notebook that has ipywidgets, and text anywhere else."""

import warnings

with warnings.catch_warnings():
    # Text is good enough, so importing the library should not ask a notebook's user to install the widgets.
    warnings.filterwarnings("ignore", "IProgress not found")
    from tqdm.auto import tqdm

__all__ = ["tqdm"]
