"""Data that is ready for training or evaluation."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsulate.data.duplicates import Duplicates
from capsulate.data.preprocessing import Preprocessing

_BYTES_AT_ONCE = 2**24

# For a benchmark that is drawn afresh: from held images and their labels to others with the same labels.
Redraw = Callable[[Tensor, Tensor, torch.Generator], Tensor]


class Skipped(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class Split:
    """Hands out images by index, as uint8 [N, *held_shape]."""

    held: NDArray[np.uint8]
    """The images of all splits, in memory or in a mapped file."""
    rows: NDArray[np.intp]
    """[N]: which of those are this split's."""
    labels: Tensor
    """int64 [N], positions in the list of classes; or, with several labels, [N, classes] of 0 and 1."""
    names: tuple[str, ...]
    """A stable name for each image: its relative path, or such as `train/123` for an array."""
    groups: NDArray[Any] | None = None
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """What else a table says of each image, by heading."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: Tensor | slice | int) -> Tensor:
        rows = self.rows[indices.cpu().numpy() if isinstance(indices, Tensor) else indices]
        return torch.from_numpy(np.ascontiguousarray(self.held[np.asarray(rows)]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.held.shape[1:]

    @property
    def images(self) -> Tensor:
        """All at once, so only for a split that is known to be small."""
        return self[:]

    def batches(self, size: int | None = None) -> Iterator[Tensor]:
        size = size or _BYTES_AT_ONCE // math.prod(self.shape[1:]) + 1
        return (self[start : start + size] for start in range(0, len(self), size))

    def sample_weights(self) -> Tensor:
        """[N]: one over the size of each image's class, or of its rarest one. Images without a label are a class."""
        if self.labels.ndim == 1:
            return 1 / self.labels.bincount()[self.labels]
        rows = torch.cat([self.labels, 1 - self.labels.amax(1, keepdim=True)], 1)
        return (rows / rows.sum(0).clamp_min(1)).amax(1)

    def at_most(self, count: int) -> "Split":
        """Images from all over the split, in their order."""
        return self if len(self) <= count else self.taken(torch.arange(count) * len(self) // count)

    def of_each_class(self, count: int) -> "Split":
        """At most so many of each, from all over it."""
        classes = self.labels.argsort(stable=True).split(self.labels.bincount().tolist())
        return self.taken(torch.cat([each[:: (len(each) - 1) // count + 1] for each in classes if len(each)]))

    def taken(self, chosen: Tensor) -> "Split":
        indices = chosen.tolist()
        return replace(
            self,
            rows=self.rows[indices],
            labels=self.labels[chosen],
            names=tuple(self.names[index] for index in indices),
            groups=None if self.groups is None else self.groups[indices],
            columns={key: cells[indices] for key, cells in self.columns.items()},
        )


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
    copies: Duplicates = field(default_factory=Duplicates)
    redraw: Redraw | None = None

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that exist, by name."""
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    def leaks(self) -> str:
        """What there is to say of its copies, which may be nothing."""
        return " ".join(self.copies.sentences({name: len(split) for name, split in self.splits.items()}))

    def fingerprint(self) -> str:
        """A checksum that changes with the classes, or with any pixel or label of any split."""
        shapes = {name: split.shape for name, split in self.splits.items()}
        checksum = zlib.crc32(ascii((self.classes, shapes)).encode())
        for split in self.splits.values():
            for images in split.batches():
                checksum = zlib.crc32(images.numpy().data, checksum)
            checksum = zlib.crc32(split.labels.contiguous().numpy().data, checksum)
        return f"{checksum:08x}"


def rows_of(labels: NDArray[Any], classes: int) -> NDArray[np.bool_]:
    """[N, classes], of class numbers [N] or of such rows."""
    return labels.astype(bool) if labels.ndim == 2 else np.equal(labels[:, None], np.arange(classes))
