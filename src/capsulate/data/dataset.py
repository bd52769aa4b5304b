"""Data that is ready for training or evaluation."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch

from capsulate.data.preprocessing import Preprocessing


class Skipped(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class Split:
    images: torch.Tensor
    """uint8 [N, *held_shape]."""
    labels: torch.Tensor
    """int64 [N], positions in the list of classes."""
    names: tuple[str, ...]
    """A stable name for each image: its relative path, or such as `train/123` for an array."""

    def __len__(self) -> int:
        return len(self.names)

    def at_most(self, count: int) -> "Split":
        """Images from all over the split, in their order."""
        if len(self) <= count:
            return self
        return self._taken(torch.arange(count) * len(self) // count)

    def of_each_class(self, count: int) -> "Split":
        """At most so many of each, from all over it."""
        classes = self.labels.argsort(stable=True).split(self.labels.bincount().tolist())
        return self._taken(torch.cat([each[:: (len(each) - 1) // count + 1] for each in classes if len(each)]))

    def _taken(self, chosen: torch.Tensor) -> "Split":
        return Split(self.images[chosen], self.labels[chosen], tuple(self.names[index] for index in chosen.tolist()))


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    """Short, and safe as part of a folder's name."""
    source: str
    """The dataset's name or absolute path, which loads it again."""
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    train: Split
    val: Split | None
    test: Split | None
    skipped: tuple[Skipped, ...] = ()

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that exist, by name."""
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    def fingerprint(self) -> str:
        """A checksum that changes with the classes, or with any pixel or label of any split."""
        shapes = {name: tuple(split.images.shape) for name, split in self.splits.items()}
        checksum = zlib.crc32(ascii((self.classes, shapes)).encode())
        for split in self.splits.values():
            for tensor in (split.images, split.labels):
                checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
        return f"{checksum:08x}"
