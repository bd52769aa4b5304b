"""Where a dataset's copies lie, and what to say of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from capsulate.data.manifest import NO_DUPLICATE, Indices, LeftOut, Manifest, classes_in
from capsulate.errors import CapsulateError

DROPPED = "dropped"  # the split of a training image that --drop-duplicates took out

_SPLITS = {"train": "training", "val": "validation", "test": "test"}
_LARGEST_SET_IN_PAIRS = 100
_NOTABLE_SHARE = 0.05


class Copy(NamedTuple):
    split: str
    name: str
    label: str
    row: int  # among the decoded images, or -1


@dataclass(frozen=True)
class Duplicates:
    sets: tuple[tuple[Copy, ...], ...] = ()
    """Each has two images or more, in the order training, validation, test."""

    @classmethod
    def of(cls, settled: Manifest, rows: Indices | None = None) -> "Duplicates":
        """Return the duplicates that a manifest records. `rows` [N] are those of its images among the decoded ones."""

        def copy(index: int) -> Copy:
            split = DROPPED if settled.left_out[index] is LeftOut.DUPLICATE else settled.splits[index]
            label = "|".join(classes_in(settled.labels[index]))
            return Copy(split, settled.names[index], label, -1 if rows is None else int(rows[index]))

        return cls(tuple(tuple(map(copy, members)) for members in _members(settled)))

    @property
    def across_splits(self) -> list[tuple[Copy, ...]]:
        return [each for each in self.sets if len({copy.split for copy in each} - {DROPPED}) > 1]

    def leaked(self, split: str) -> list[int]:
        """The rows of `val` or `test` whose copies a model has learnt from, or been chosen on."""
        seen = {"train"} if split == "val" else {"train", "val"}
        sets = (each for each in self.sets if any(copy.split in seen for copy in each))
        return [copy.row for each in sets for copy in each if copy.split == split]

    def sentences(self, sizes: dict[str, int]) -> list[str]:
        """For splits of these sizes. A few repeats within training harm no result, and get none."""
        lines = []
        for split in (each for each in ("test", "val") if each in sizes):
            if count := len(self.leaked(split)):
                how_many = f"All {count:,}" if count == sizes[split] > 1 else f"{count:,} of the {sizes[split]:,}"
                untrained = any({copy.split for copy in each} - {DROPPED} == {"val", "test"} for each in self.sets)
                source = "training or validation" if untrained and split == "test" else "training"
                copies = f"are copies of {source} images" if count > 1 else f"is a copy of a {source} image"
                name = _SPLITS[split]
                lines.append(f"{how_many} {name} images {copies}, so {name} accuracy will look too good.")
        kept = ([copy for copy in each if copy.split != DROPPED] for each in self.sets)
        if count := sum(len(each) for each in kept if len({copy.label for copy in each}) > 1):
            lines.append(f"{count:,} images have a duplicate under another label.")
        repeats = sum(max(0, sum(copy.split == "train" for copy in each) - 1) for each in self.sets)
        if repeats > _NOTABLE_SHARE * sizes["train"]:
            lines.append(f"{repeats:,} of the {sizes['train']:,} training images repeat another.")
        if dropped := sum(copy.split == DROPPED for each in self.sets for copy in each):
            lines.append(f"{dropped:,} duplicates are left out of training.")
        elif lines:
            lines.append("--drop-duplicates takes them out of training.")
        return lines

    def csv_rows(self) -> Iterator[tuple[object, ...]]:
        """Every pair. In a huge set, such as of blank images, each is paired only with the first."""
        yield "image", "split", "class", "copy", "copy_split", "copy_class", "set"
        for number, each in enumerate(self.sets, 1):
            few = len(each) <= _LARGEST_SET_IN_PAIRS
            for a, b in combinations(each, 2) if few else ((each[0], other) for other in each[1:]):
                yield a.name, a.split, a.label, b.name, b.split, b.label, number


def describe_leaks(settled: Manifest) -> str:
    """Return what there is to say of a manifest's duplicates, which may be nothing. No image is read."""
    sizes: dict[str, int] = {split: len(indices) for split, indices in settled.parts().items()}
    return " ".join(Duplicates.of(settled).sentences(sizes))


def record_duplicates(manifest: Manifest, sets: Indices) -> Manifest:
    """Record those of `sets` [N] that have several images which the manifest uses."""
    used = manifest.indices()
    repeated = used[np.bincount(sets[used])[sets[used]] > 1]
    recorded = np.full(len(manifest), NO_DUPLICATE, np.intp)
    recorded[repeated] = sets[repeated]
    return replace(manifest, duplicate_sets=recorded)


def drop_duplicates(manifest: Manifest) -> Manifest:
    """Keep in training one image of a set that lies all within training and one class, and none of any other set."""
    dropped = []
    for members in _members(manifest):
        is_alike = len({(manifest.splits[index], manifest.labels[index]) for index in members}) == 1
        dropped += [index for index in (members[1:] if is_alike else members) if manifest.splits[index] == "train"]
    cleaned = manifest.without(np.array(dropped, np.intp), LeftOut.DUPLICATE)
    before, after = (version.class_counts(version.indices("train")) for version in (manifest, cleaned))
    if lost := sorted(before.keys() - after.keys()):
        raise CapsulateError(f"Every training image of {lost[0]!r} is a duplicate. Leave out --drop-duplicates.")
    return cleaned


def _members(manifest: Manifest) -> list[list[int]]:
    """Return the images of each recorded set."""
    members = defaultdict(list)
    for index in np.flatnonzero(manifest.duplicate_sets != NO_DUPLICATE).tolist():
        members[manifest.duplicate_sets[index]].append(index)
    return list(members.values())
