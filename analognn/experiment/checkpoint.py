"""Checkpoints: plain values and tensors, so that they load with `weights_only=True`."""

from __future__ import annotations

import io
import os
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from analognn.experiment import chips, storage
from analognn.experiment.errors import ExperimentError
from analognn.experiment.models import build_model

FORMAT = 1
MAX_BYTES = 2**34


@dataclass
class Checkpoint:
    """A run at the end of an epoch. Each epoch seeds the generators afresh, so their state is not needed."""

    experiment: dict[str, Any]
    data: dict[str, Any]  # name, shape, classes, sizes and a fingerprint
    history: list[dict[str, float]]
    network: dict[str, Tensor]
    optimizer: dict[str, Any]
    teacher: dict[str, Tensor] | None = None  # the digital weights that distillation learns from

    def save(self, folder: Path) -> None:
        # Through memory, because torch reports a full disk as an obscure fault of its zip writer.
        buffer = io.BytesIO()
        torch.save({"format": FORMAT, **vars(self)}, buffer)
        storage.write(folder / storage.CHECKPOINT, buffer.getbuffer(), keep_old_as=folder / storage.PREVIOUS)


def latest(folder: Path) -> Path | None:
    return next(filter(Path.exists, (folder / storage.CHECKPOINT, folder / storage.PREVIOUS)), None)


def load(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError("it holds over 16 GiB")
            if archive.testzip() is not None:  # torch itself would load flipped bits without a word
                raise ValueError("a checksum is wrong")
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = str(error) if type(error) in (ValueError, zipfile.BadZipFile) else "it is not plain tensors and values"
        raise _damaged(path, reason) from error
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise _damaged(path, "it has no format number")
    if saved["format"] > FORMAT:
        raise ExperimentError(
            f"{path} has format {saved['format']}, and this release of analognn reads up to {FORMAT}. Upgrade analognn."
        )
    names = [field.name for field in fields(Checkpoint)]
    if missing := [name for name in names if name not in saved and name != "teacher"]:
        raise _damaged(path, f'it lacks "{missing[0]}"')
    return Checkpoint(**{name: saved[name] for name in names if name in saved})


def _damaged(path: Path, reason: str) -> ExperimentError:
    fix = "Restore it from a copy, or delete it and resume to train from the start."
    if path.name == storage.CHECKPOINT and path.with_name(storage.PREVIOUS).exists():
        fix = f"Delete it and try again: {storage.PREVIOUS}, from the epoch before, is then used."
    return ExperimentError(f"The checkpoint {path} is damaged ({reason}). {fix}")


def restore(net: nn.Module, state: dict[str, Tensor]) -> None:
    try:
        net.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:300]
        raise ExperimentError(f"The checkpoint does not fit the model. Has its code changed? {detail}") from error


def load_run(path: str | os.PathLike[str], *, trust_model: bool = False) -> nn.Module:
    """Load the network that `analognn train` saved.

    Args:
        path: The run's folder, or a checkpoint file in it.
        trust_model: Allow a run whose model is a `module:callable`. Loading one imports and calls the code that the
            checkpoint names, so pass True only for a run that you trust.

    Returns:
        The trained network on its simulated hardware, on the CPU and in evaluation mode.

    Raises:
        ExperimentError: There is no checkpoint, it is damaged or from a newer release, it does not fit the model's
            code, or it needs `trust_model`.

    Example:
        After `analognn train --out run`:

        >>> net = ann.experiment.load_run("run")  # doctest: +SKIP
        >>> accuracy = ann.experiment.evaluate(net, ann.experiment.load_data("digits").test)  # doctest: +SKIP
    """
    from analognn.experiment import config  # `fit` reads checkpoints too, and has no need of pydantic

    path = Path(path)
    file = latest(path) if path.is_dir() else path
    if file is None or not file.exists():
        raise ExperimentError(f"{path} holds no checkpoint. Give the folder of a run that has finished an epoch.")
    saved = load(file)
    experiment = config.resolve(saved.experiment)
    name, shape = experiment.model.name, saved.data["shape"]
    if ":" in name and not trust_model:
        raise ExperimentError(f'Loading {path} would import and call "{name}". If you trust it, pass trust_model=True.')
    with torch.random.fork_rng(devices=[]):
        model = build_model(name, shape, len(saved.data["classes"]), **experiment.model.model_extra or {})
        net = chips.convert(model.eval(), experiment.hardware, torch.zeros(2, *shape), experiment.seed, quiet=True)
    restore(net, saved.network)
    return net.eval()
