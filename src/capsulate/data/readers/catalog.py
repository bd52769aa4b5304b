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
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading, UnfitOptionError

_MOST_NAMED = 100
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

    @property
    def has_labels(self) -> bool:
        return any(label is not None for label in self.labels)

    def files(self) -> list[Path]:
        """Return the files of its store, which for an array are none."""
        if isinstance(self.images, np.ndarray):
            return []
        return [image for image in self.images if isinstance(image, Path)]


@dataclass(frozen=True)
class Catalog:
    """A field without a word of its own means what it does in a manifest."""

    parts: dict[SplitName, Part]
    """Data without splits is all `train`."""
    classes: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    usual: Preprocessing | None = None
    grouped_by: str | None = None
    tables: list[Path] = field(default_factory=list)
    has_table: bool = False
    """Whether the labels are those of a table, in a file or in memory."""
    names_its_labels: bool = False
    """Whether that table's heading says that its labels are labels."""
    reported: bool = False
    """Whether `skipped` already has the images of `parts` that have no label."""
    unlabelled: dict[Path, SplitName] = field(default_factory=dict)
    """Files that no class folder holds and no table lists. They are in `skipped`, and in none of the parts."""
    is_multilabel: bool = False
    """Whether it has several labels by its nature, so that nobody need ask for them."""
    redraw: Redraw | None = None
    save_copy: Callable[[Path], None] | None = None

    def noting(self, *notices: Notice) -> "Catalog":
        return replace(self, notices=[*self.notices, *notices])


def joined(catalogs: dict[str, Catalog]) -> Catalog:
    """Return one catalog of several that each label other splits, such as the sheets of a workbook, by their titles."""
    parts: dict[SplitName, Part] = {}
    titles: dict[SplitName, str] = {}
    for title, catalog in catalogs.items():
        for split, part in catalog.parts.items():
            if part.has_labels and titles.setdefault(split, title) != title:
                raise CapsulateError(f"Both {titles[split]} and {title} label the {split} images. Keep or give one.")
            if part.has_labels or split not in parts:
                parts[split] = part
    every = list(catalogs.values())
    return Catalog(
        parts,
        catalogs[titles["train"]].classes if "train" in titles else [],
        [skipped for catalog in every for skipped in catalog.skipped],
        [notice for catalog in every for notice in catalog.notices],
        grouped_by=next((catalog.grouped_by for catalog in every if catalog.grouped_by), None),
        tables=[file for catalog in every for file in catalog.tables],
        has_table=any(catalog.has_table for catalog in every),
        reported=all(catalog.reported for catalog in every),
    )


def at_most_a_few(skipped: list[Skipped]) -> list[Skipped]:
    """Return images without a label one by one, or very many as one entry with their count."""
    if len(skipped) <= _MOST_NAMED:
        return skipped
    return [Skipped(f"{len(skipped):,} images, such as {skipped[0].name}", skipped[0].reason)]


def corrects_splits(reading: Reading) -> bool:
    """Return whether to look for splits and files that a source does not give plainly. Format 1 did not."""
    return reading.rules.corrects_splits or not reading.as_is


def refuse_named_columns(what: str, reading: Reading) -> None:
    """Raise if an option names a column of a source that has no table."""
    for option in reading.named_columns:
        flag = f"--{option.replace('_', '-')}"
        raise UnfitOptionError(f"{flag} names a column, and {what} has no table. Leave it out.", option)


def split_named(text: str) -> SplitName | None:
    """Return the split that a name such as `Training`, `valid`, `test_set` or `seg_train` means."""
    for split, spelling in _SPELLINGS.items():
        if re.fullmatch(rf"(.*[-_ ])?({spelling})([-_ ]?(set|data|images))?", text, re.IGNORECASE):
            return split
    return None


def class_name(text: str) -> str:
    """Return a name in one Unicode form, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)
