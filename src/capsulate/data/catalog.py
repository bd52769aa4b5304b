"""What a source holds before anything is decoded. Every reader returns a `Catalog`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from capsulate.data.dataset import Redraw, Skipped
from capsulate.data.paths import natural_key
from capsulate.data.preprocessing import Preprocessing

SplitName: TypeAlias = Literal["train", "val", "test"]
Label: TypeAlias = str | tuple[str, ...]  # one class, or any number of them

_SPELLINGS: dict[SplitName, str] = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?|dev|publictest",
    "test": "test(ing)?|privatetest",
}


@dataclass(frozen=True, eq=False)
class Part:
    """The images of one split, each with its label."""

    images: list[Path] | NDArray[Any]
    """Files or an array [M, H, W, C], which the parts that are taken from this one share."""
    rows: NDArray[np.intp]
    """[N]: which of those it holds."""
    labels: list[Label]
    names: list[str]
    groups: list[str] | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)
    """What else a table says of each image, by heading."""

    @classmethod
    def of(cls, images: list[Path] | NDArray[Any], labels: Sequence[Label], names: list[str], **more: Any) -> "Part":
        return cls(images, np.arange(len(names)), list(labels), names, **more)

    @classmethod
    def from_array(cls, split: SplitName, images: NDArray[Any], labels: Sequence[Label], **more: Any) -> "Part":
        return cls.of(images, labels, [f"{split}/{index}" for index in range(len(labels))], **more)

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: "Part") -> "Part":
        """Both, which share their images."""
        groups = (self.groups or self.names) + (other.groups or other.names) if self.groups or other.groups else None
        columns = {key: cells + other.columns[key] for key, cells in self.columns.items() if key in other.columns}
        rows = np.concatenate([self.rows, other.rows])
        return Part(self.images, rows, self.labels + other.labels, self.names + other.names, groups, columns)

    def take(self, chosen: Sequence[int] | NDArray[Any]) -> "Part":
        """By indices or by a mask."""
        indices = np.arange(len(self))[chosen].tolist() if len(chosen) else []
        return Part(
            self.images,
            self.rows[indices],
            _at(self.labels, indices),
            _at(self.names, indices),
            None if self.groups is None else _at(self.groups, indices),
            {key: _at(cells, indices) for key, cells in self.columns.items()},
        )

    def class_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for label, count in Counter(self.labels).items():
            counts.update(dict.fromkeys(classes_in(label), count))
        return counts

    def strata(self) -> list[str]:
        """What a split keeps in proportion: each image's class, or the rarest of its classes."""
        counts = self.class_counts()
        rarest = {label: min(classes_in(label), key=counts.__getitem__, default="") for label in set(self.labels)}
        return [rarest[label] for label in self.labels]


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
    has_table: bool = False
    is_multilabel: bool = False
    """Whether it has several labels by its nature, so that nobody need ask for them."""
    redraw: Redraw | None = None


def classes_in(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


def classes_of(labels: Iterable[Label]) -> list[str]:
    return sorted({name for label in set(labels) for name in classes_in(label)}, key=natural_key)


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
