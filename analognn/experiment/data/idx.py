"""The IDX files that MNIST and Fashion-MNIST come in."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from analognn.experiment.errors import ExperimentError

MAX_BYTES = 2**31
FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_FIX = "Delete it and fetch it again."


def find(folder: Path) -> dict[str, Path]:
    """Those of the four files that `folder` holds, zipped or not. Some unzip tools write `.idx3` for `-idx3`."""
    found = {}
    for name in FILES:
        spellings = [folder / (stem + end) for end in ("", ".gz") for stem in (name, name.replace("-idx", ".idx"))]
        if path := next(filter(Path.is_file, spellings), None):
            found[name] = path
    return found


def read_pair(images_path: Path, labels_path: Path) -> tuple[Tensor, Tensor]:
    images, labels = read(images_path, dimensions=3), read(labels_path, dimensions=1)
    if len(images) != len(labels):
        raise ExperimentError(
            f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} labels. "
            "They are from different sets: fetch both again."
        )
    return images[:, None], labels.long()


def read(path: Path, dimensions: int) -> Tensor:
    try:
        with path.open("rb") as raw:
            # By content, not by name: browsers unzip a download and keep its ".gz".
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions:
                raise ExperimentError(f"{path} is truncated: it ends after {len(header)} bytes. {_FIX}")
            if header[:4] != bytes([0, 0, 8, dimensions]):
                kind = "images" if dimensions == 3 else "labels"
                raise ExperimentError(f"{path} is not an IDX file of {kind}: it starts with {header[:4]!r}. {_FIX}")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise ExperimentError(f"{path} claims the shape {shape}, which is empty or over 2 GiB. {_FIX}")
            body = file.read(size + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ExperimentError(f"{path} is truncated or damaged ({error}). {_FIX}") from error
    if len(body) != size:
        fault = f"is truncated: it holds {len(body):,} of" if len(body) < size else "holds more than"
        raise ExperimentError(f"{path} {fault} the {size:,} bytes that its header promises. {_FIX}")
    return torch.frombuffer(bytearray(body), dtype=torch.uint8).reshape(shape)
