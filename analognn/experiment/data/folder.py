"""Images laid out as `train/CLASS/*` and `test/CLASS/*`, in a folder or a tar archive."""

from __future__ import annotations

import io
import lzma
import os
import statistics
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from analognn._wording import suggest
from analognn.experiment.data.split import Data, Images, Split
from analognn.experiment.errors import ExperimentError

IN_MEMORY_BYTES = 2**31  # a larger set is decoded batch by batch; a larger archive is refused
MIXED_SIDE = 64  # the most that images of differing sizes are scaled to, unless a size is given
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_EXTENSIONS = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class _File:
    split: str
    label: str
    path: Path
    content: bytes | None = None  # of an archive's member

    @contextmanager
    def open(self) -> Iterator[Image.Image]:
        try:
            with Image.open(self.path if self.content is None else io.BytesIO(self.content), formats=_FORMATS) as image:
                yield image
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "no known format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise ExperimentError(f"The image {self.path} cannot be read ({reason}). Replace or delete it.") from error


@dataclass(frozen=True)
class _Decoder:
    files: list[_File]
    mode: str
    size: tuple[int, int]  # width, height

    def __getitem__(self, indices: Tensor) -> Tensor:
        pixels = np.empty((len(indices), len(self.mode), self.size[1], self.size[0]), np.uint8)
        for row, index in enumerate(indices.tolist()):
            with self.files[index].open() as image:
                pixels[row] = np.atleast_3d(self._conform(image)).transpose(2, 0, 1)
        return torch.from_numpy(pixels)

    def _conform(self, image: Image.Image) -> np.ndarray:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no known range: save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # Pillow would clip 16-bit pixels at 255
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != self.mode:
            image = image.convert(self.mode)
        return np.asarray(image if image.size == self.size else ImageOps.fit(image, self.size))


def holds_images(path: Path) -> bool:
    return (path / "train").is_dir() or (path.is_file() and path.name.lower().endswith(ARCHIVES))


def read(source: Path, side: int | None = None) -> Data:
    files = sorted(_walk(source) if source.is_dir() else _unpack(source), key=lambda file: (file.label, str(file.path)))
    splits = {name: [file for file in files if file.split == name] for name in ("train", "test")}
    for name, members in splits.items():
        if not members:
            raise ExperimentError(
                f"{source} has no images in {name}/CLASS/. Lay it out as train/CLASS/* and test/CLASS/*, "
                "with one folder for each class."
            )
    classes = {label: index for index, label in enumerate(sorted({file.label for file in splits["train"]}))}
    for file in splits["test"]:
        if file.label not in classes:
            raise ExperimentError(
                f'{source} has the class "{file.label}" in test/, but not in train/. {suggest(file.label, classes)}'
            )
    mode, size = _common_format(files, side)
    fits = len(files) * len(mode) * size[0] * size[1] <= IN_MEMORY_BYTES

    def split(members: list[_File]) -> Split:
        decoder = _Decoder(members, mode, size)
        images: Images = decoder[torch.arange(len(members))] if fits else decoder
        return Split(images, torch.tensor([classes[file.label] for file in members]))

    name = source.resolve().name
    name = next((name[: -len(end)] for end in ARCHIVES if name.lower().endswith(end)), name)
    return Data(name, split(splits["train"]), split(splits["test"]), tuple(classes))


def _common_format(files: list[_File], side: int | None) -> tuple[str, tuple[int, int]]:
    sizes, colour = [], False
    for file in files:
        with file.open() as image:
            sizes.append(image.size)
            colour = colour or Image.getmodebase(image.mode) != "L"
    if side is None and len(set(sizes)) > 1:
        side = min(MIXED_SIDE, statistics.median_low(map(min, sizes)))
    return "RGB" if colour else "L", sizes[0] if side is None else (side, side)


def _is_image(parts: tuple[str, ...]) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
    return not hidden and os.path.splitext(parts[-1])[1].lower() in _EXTENSIONS


def _walk(root: Path) -> Iterator[_File]:
    def fail(error: OSError) -> None:  # os.walk would drop an unreadable class in silence
        raise error

    for split in ("train", "test"):
        if (root / split).is_dir():
            for folder, _, names in os.walk(root / split, onerror=fail, followlinks=True):
                if parts := Path(folder).relative_to(root / split).parts:
                    images = (name for name in names if _is_image((*parts, name)))
                    yield from (_File(split, parts[0], Path(folder, name)) for name in images)


def _unpack(path: Path) -> Iterator[_File]:
    """Members are read into memory, never written to disk."""
    total = 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                parts = PurePosixPath(member.name).parts
                inner = parts if parts and parts[0] in ("train", "test") else parts[1:]
                if len(inner) < 3 or inner[0] not in ("train", "test") or not _is_image(parts):
                    continue
                if content := archive.extractfile(member):
                    total += member.size
                    if total > IN_MEMORY_BYTES:
                        raise ExperimentError(f"{path} holds over 2 GiB of images. Unpack it, and give the folder.")
                    yield _File(inner[0], inner[1], path.joinpath(*parts), content.read())
    except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error, KeyError) as error:
        raise ExperimentError(f"{path} is not a readable tar archive. Fetch it again, or give a folder.") from error
