"""Labelled images, held as bytes and turned into float batches on demand."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


class Images(Protocol):
    """A uint8 tensor `[images, channels, height, width]`, or something that decodes its rows when asked."""

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Split:
    """The training or the test images of a data set, with their labels.

    `len(split)` is the number of images. `split[:100]`, or a tensor of indices, gives a batch of images and labels.
    """

    images: Images
    labels: Tensor
    white: int = 255  # the pixel value that maps to 1
    black: float = 0.0  # what the pixel value 0 maps to
    rows: Tensor | None = None  # the images that a subset keeps

    def __repr__(self) -> str:
        return f"<Split of {len(self):,} images>"

    def __len__(self) -> int:
        return len(self.labels if self.rows is None else self.rows)

    def __getitem__(self, indices: Tensor | slice) -> tuple[Tensor, Tensor]:
        """A batch of float images and their labels."""
        if isinstance(indices, slice):
            indices = torch.arange(len(self))[indices]
        if self.rows is not None:
            indices = self.rows[indices]
        x = self.images[indices].float().mul_((1 - self.black) / self.white)
        return x.add_(self.black) if self.black else x, self.labels[indices]

    def batches(self, batch_size: int = 128, *, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield images and labels in batches, so that each image comes once. Shuffling follows torch's generator."""
        order = torch.randperm(len(self)) if shuffle else torch.arange(len(self))
        return (self[indices] for indices in order.split(batch_size))

    def subset(self, size: int | None) -> Split:
        """At most `size` images, always the same ones. They are drawn at random: folders come class by class."""
        if size is None or size >= len(self):
            return self
        return self._keep(torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:size])

    def shard(self, rank: int, world: int) -> Split:
        """One process's share. The shares are not padded, so together they hold each image once."""
        return self._keep(torch.arange(len(self))[rank::world])

    def _keep(self, indices: Tensor) -> Split:
        return replace(self, rows=indices if self.rows is None else self.rows[indices])


@dataclass(frozen=True)
class Data:
    """A data set, from `load_data`.

    Attributes:
        name: Its name.
        train: The `Split` of the training images.
        test: The `Split` of the test images.
        classes: The names of the classes, in the order of their labels.
    """

    name: str
    train: Split
    test: Split
    classes: tuple[str, ...]

    def __repr__(self) -> str:
        sizes = f"{len(self.train):,} training and {len(self.test):,} test images"
        return f"<Data {self.name!r}: {sizes} in {len(self.classes)} classes>"

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels, height and width of one image."""
        return tuple(self.train[:1][0].shape[1:])

    @property
    def example(self) -> Tensor:
        """A small batch to record a model with."""
        return self.train.subset(32)[:][0]


def shift(x: Tensor, reach: int) -> Tensor:
    """Move each image by up to `reach` pixels each way, repeating its border."""
    height, width = x.shape[2:]
    padded = F.pad(x, (reach,) * 4, mode="replicate")
    top, left = torch.randint(2 * reach + 1, (2, len(x)))
    return padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(len(x)), :, top, left]


def flip(x: Tensor) -> Tensor:
    """Mirror half of the images left to right."""
    return torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)
