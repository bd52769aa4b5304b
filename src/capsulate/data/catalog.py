"""What a source holds before anything is decoded. Every reader returns a `Catalog`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from capsulate.data.dataset import Skipped
from capsulate.data.preprocessing import Preprocessing

SplitName: TypeAlias = Literal["train", "val", "test"]

_SPELLINGS: dict[SplitName, str] = {"train": "train(ing)?", "val": "val(id(ation)?)?|dev", "test": "test(ing)?"}


@dataclass(frozen=True)
class Part:
    """The images of one split, as files or as an array [N, H, W, C], each with the name of its class."""

    images: list[Path] | NDArray[Any]
    labels: list[str]
    names: list[str]
    groups: list[str] | None = None

    @classmethod
    def from_array(cls, split: SplitName, images: NDArray[Any], labels: list[str]) -> "Part":
        return cls(images, labels, [f"{split}/{index}" for index in range(len(labels))])

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Sequence[int]) -> "Part":
        """The images at `indices`, which ascend."""
        if len(indices) == len(self):
            return self
        images = self.images
        return Part(
            images.take(np.asarray(indices, np.intp), 0) if isinstance(images, np.ndarray) else _at(images, indices),
            _at(self.labels, indices),
            _at(self.names, indices),
            None if self.groups is None else _at(self.groups, indices),
        )


@dataclass(frozen=True)
class Catalog:
    parts: dict[SplitName, Part]
    """Data without splits is all `train`."""
    classes: list[str]
    """In the order of their labels. Some may have no image."""
    skipped: list[Skipped] = field(default_factory=list)
    usual: Preprocessing | None = None
    """How a well-known dataset is read by default."""
    grouped_by_column: bool = False


def split_named(text: str) -> SplitName | None:
    """The split that a name such as `Training`, `valid`, `test_set` or `seg_train` means."""
    for split, spelling in _SPELLINGS.items():
        if re.fullmatch(rf"(.*[-_ ])?({spelling})([-_ ]?(set|data|images))?", text, re.IGNORECASE):
            return split
    return None


def class_name(text: str) -> str:
    """macOS stores an accent apart from its letter, and the class must not depend on that."""
    return unicodedata.normalize("NFC", text)


def _at(values: list[Any], indices: Sequence[int]) -> list[Any]:
    return [values[index] for index in indices]
