"""What every reader returns: the images of each split, before `scan` lays them end to end in a manifest."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import Indices, Label, Redraw, SplitName, Store, picked
from capsulate.data.notices import Notice, Skipped
from capsulate.data.preprocessing import Preprocessing

_SPELLINGS: dict[SplitName, str] = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?|dev|publictest",
    "test": "test(ing)?|privatetest",
}


@dataclass(frozen=True, eq=False)
class Part:
    """The images of one split. The fields after `rows` are those of a manifest."""

    images: Store
    """Parts that are taken from this one share it."""
    rows: Indices
    """[N]: which of those it holds."""
    labels: list[Label | None]
    names: list[str]
    groups: list[str] | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)
    uncertain: list[tuple[str, ...]] | None = None

    @classmethod
    def of(cls, images: Store, labels: Sequence[Label | None], names: list[str], **more: Any) -> "Part":
        return cls(images, np.arange(len(names)), list(labels), names, **more)

    @classmethod
    def from_array(cls, split: SplitName, images: Store, labels: Sequence[Label | None], **more: Any) -> "Part":
        return cls.of(images, labels, [f"{split}/{index}" for index in range(len(labels))], **more)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Sequence[int] | NDArray[Any]) -> "Part":
        """Return the images that some indices or a mask choose."""
        indices = np.arange(len(self))[chosen] if len(chosen) else np.empty(0, np.intp)
        return Part(
            self.images,
            self.rows[indices],
            picked(self.labels, indices),
            picked(self.names, indices),
            None if self.groups is None else picked(self.groups, indices),
            {heading: picked(cells, indices) for heading, cells in self.columns.items()},
            None if self.uncertain is None else picked(self.uncertain, indices),
        )

    def files(self) -> list[Path]:
        """Return the files of its store, which for an array are none."""
        if isinstance(self.images, np.ndarray):
            return []
        return [image for image in self.images if isinstance(image, Path)]


@dataclass(frozen=True)
class Catalog:
    """The fields after `parts` are those of a manifest."""

    parts: dict[SplitName, Part]
    """Data without splits is all `train`."""
    classes: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    usual: Preprocessing | None = None
    grouped_by: str | None = None
    tables: list[Path] = field(default_factory=list)
    is_multilabel: bool = False
    """Whether it has several labels by its nature, so that nobody need ask for them."""
    redraw: Redraw | None = None
    save_copy: Callable[[Path], None] | None = None

    def noting(self, *notices: Notice) -> "Catalog":
        return replace(self, notices=[*self.notices, *notices])


def split_named(text: str) -> SplitName | None:
    """Return the split that a name such as `Training`, `valid`, `test_set` or `seg_train` means."""
    for split, spelling in _SPELLINGS.items():
        if re.fullmatch(rf"(.*[-_ ])?({spelling})([-_ ]?(set|data|images))?", text, re.IGNORECASE):
            return split
    return None


def class_name(text: str) -> str:
    """Return a name in one Unicode form, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)
