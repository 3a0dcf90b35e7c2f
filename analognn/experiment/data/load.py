"""Finding a data set by name or path."""

from __future__ import annotations

import http.client
import os
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from analognn._wording import suggest
from analognn.experiment.data import folder, idx
from analognn.experiment.data.split import Data, Split
from analognn.experiment.errors import ExperimentError
from analognn.experiment.names import DATA_SETS

_IDX_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def load_data(
    name: str | os.PathLike[str] = "digits",
    data_dir: str | os.PathLike[str] | None = None,
    *,
    size: int | None = None,
    pixels: Literal["auto", "unit", "signed"] = "auto",
) -> Data:
    """Load a set of labelled images, by name or from your own files.

    Args:
        name: "digits", which comes with the package; "mnist", "fashion-mnist" or "cifar10"; or the path of a folder or
            tar archive that holds images as `train/CLASS/*` and `test/CLASS/*`.
        data_dir: Where a named set is looked for, and downloaded to if it is missing. The default is `./data`.
        size: Scale and crop your own images to a square with this side, in pixels.
        pixels: The range of the values, chosen to fit a converter: "unit" is [0, 1] and "signed" is [-1, 1]. "auto" is
            the first for grey images, which keeps a black background at zero, and the second for colour.

    Returns:
        The data set. It has the splits `train` and `test`, the names of its `classes`, the `shape` of one image, and an
        `example` batch for `ann.convert`. A split's `batches()` yields images and labels.

    Raises:
        ExperimentError: The set is unknown, damaged or cannot be downloaded, `pixels` is none of its choices, or `size`
            was given for a named set.

    Example:
        >>> data = ann.experiment.load_data("digits")
        >>> data.shape, len(data.train), len(data.test)
        ((1, 8, 8), 1438, 359)
    """
    name, root = os.fspath(name), Path(data_dir or "data").expanduser()
    if pixels not in ("auto", "unit", "signed"):
        raise ExperimentError(f'pixels={pixels!r} is unknown. Use "auto", "unit" or "signed".')
    if name in DATA_SETS and size is not None:
        raise ExperimentError(f'size={size} scales the images of a folder, but "{name}" has its own size. Remove it.')
    if name == "digits":
        data = _digits()
    elif name in _IDX_SETS:
        data = _idx_set(name, root)
    elif name == "cifar10":
        data = _cifar10(root)
    else:
        path = Path(name).expanduser()
        if not path.exists() and data_dir is not None:
            path = root / name
        if not path.exists():
            raise ExperimentError(f'The data "{name}" is neither a folder nor a known set. {suggest(name, DATA_SETS)}')
        data = folder.read(path, size)
    if pixels == "signed" or (pixels == "auto" and data.shape[0] > 1):
        data = replace(data, train=replace(data.train, black=-1.0), test=replace(data.test, black=-1.0))
    return data


def _digits() -> Data:
    """The UCI optical digits of Alpaydin and Kaynak, as scikit-learn carries them. A fixed fifth is held out."""
    with resources.files(__package__).joinpath("digits.npz").open("rb") as file, np.load(file) as arrays:
        images, labels = torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"]).long()
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for digit in range(10):
        held_out[(labels == digit).nonzero()[2::5]] = True
    train, test = (Split(images[rows], labels[rows], white=16) for rows in (~held_out, held_out))
    return Data("digits", train, test, tuple("0123456789"))


def _idx_set(name: str, root: Path) -> Data:
    home = root / _IDX_SETS[name] / "raw"
    files = max(idx.find(home), idx.find(root), key=len)
    if len(files) < len(idx.FILES):
        missing = ", ".join(file for file in idx.FILES if file not in files)
        _download(_IDX_SETS[name], root, f"Put {missing} (zipped or not) in {home}")
        files = idx.find(home)
    paths = [files[file] for file in idx.FILES]
    train, test = Split(*idx.read_pair(*paths[:2])), Split(*idx.read_pair(*paths[2:]))
    for split, path in ((train, paths[1]), (test, paths[3])):
        if split.labels.max() > 9:
            raise ExperimentError(f"{path} has the label {split.labels.max()}, but {name} has 0 to 9. Fetch it again.")
    # The two sets have the same file names. Only their labels tell them apart: Fashion-MNIST has 6,000 of each.
    if len(train) == 60_000 and bool((train.labels.bincount() == 6_000).all()) != (name == "fashion-mnist"):
        other = next(other for other in _IDX_SETS if other != name)
        raise ExperimentError(
            f"{paths[1].parent} holds {other}, not {name}. Use --data {other}, or another --data-dir."
        )
    return Data(name, train, test, _FASHION if name == "fashion-mnist" else tuple("0123456789"))


def _cifar10(root: Path) -> Data:
    if not any((root / name).exists() for name in ("cifar-10-batches-py", "cifar-10-python.tar.gz")):
        # A copy as image files keeps its own name in the results, since it may have been through lossy compression.
        for copy in sorted([*root.glob("cifar10*"), *root.glob("cifar-10*"), root], key=Path.is_file):
            if folder.holds_images(copy):
                return folder.read(copy)
    advice = f"Put cifar-10-python.tar.gz, or a folder cifar10 of {{train,test}}/CLASS/* images, in {root}"
    sets = [_download("CIFAR10", root, advice, train=train) for train in (True, False)]
    train, test = (
        Split(torch.from_numpy(part.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(part.targets)) for part in sets
    )
    return Data("cifar10", train, test, tuple(sets[0].classes))


def _download(dataset: str, root: Path, advice: str, **options: Any) -> Any:
    """torchvision checks what is there, and fetches only what is not."""
    from filelock import FileLock
    from torchvision import datasets

    try:
        if root.is_dir() and not os.access(root, os.W_OK):
            return getattr(datasets, dataset)(str(root), download=False, **options)
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".download.lock"):  # the trials of a sweep all ask at once
            return getattr(datasets, dataset)(str(root), download=True, **options)
    except (OSError, RuntimeError, EOFError, http.client.HTTPException) as error:
        reason = " ".join(str(error).split())[:160]
        raise ExperimentError(
            f"{dataset} is not in {root}, and could not be downloaded there ({reason}). "
            f"{advice}, or point --data-dir at a folder that has the files."
        ) from error
