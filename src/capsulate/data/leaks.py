"""What a settled split keeps together, and where it leaks. Only the manifest is looked at, and no image."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from capsulate.data.duplicates import Duplicates
from capsulate.data.manifest import NO_DUPLICATE, Manifest, SplitName, picked

_SPLITS_IN_WORDS: dict[SplitName, str] = {"test": "test", "val": "validation"}
_NOTABLE_SHARE_OF_REPEATS = 0.05


def leaked_images(settled: Manifest, split: SplitName) -> NDArray[np.bool_]:
    """Return [N] for the images of `val` or `test`: whether a model knows a copy of it, or another of its group.

    A model knows the training images, and for a test also the validation images that it was chosen on.
    """
    earlier = _before(split)
    return _shared(settled, _sets(settled), split, earlier) | _shared(settled, settled.groups, split, earlier)


def describe_grouping(settled: Manifest, keeps_copies: bool) -> str:
    """Return one line on what the images are grouped by, or nothing."""
    used = settled.indices()
    kinds = []
    groups = set(picked(settled.groups, used)) - {None}
    if groups:
        kinds.append(f"by {settled.grouped_by} ({len(groups):,} group{'' if len(groups) == 1 else 's'})")
    whole = [copies for copies in Duplicates.of(settled).sets if len({copy.split for copy in copies}) == 1]
    if whole and keeps_copies:
        kinds.append(f"with their copies ({len(whole):,} set{'' if len(whole) == 1 else 's'})")
    if not kinds:
        return ""
    return f"Images are grouped {' and '.join(kinds)}. --group none turns that off."


def describe_leaks(settled: Manifest) -> str:
    """Return what there is to say of a manifest's duplicates, and of groups in several splits. It may be nothing."""
    if (settled.duplicate_sets == NO_DUPLICATE).all() and settled.grouped_by is None:
        return ""
    held_out = [split for split in _SPLITS_IN_WORDS if split in settled.parts()]
    duplicates = Duplicates.of(settled)
    sentences = [sentence for split in held_out for sentence in _of_leaked_copies(settled, split)]
    sentences += _of_repeats(duplicates, len(settled.indices("train")))
    if duplicates.dropped:
        sentences.append(f"{duplicates.dropped:,} duplicates are left out of training.")
    elif sentences:
        sentences.append("--drop-duplicates takes them out of training.")
    sentences += [sentence for split in held_out for sentence in _of_leaked_groups(settled, split)]
    return " ".join(sentences)


def _of_leaked_copies(settled: Manifest, split: SplitName) -> list[str]:
    found = _count_leaks(settled, _sets(settled), split)
    if found is None:
        return []
    count, images, source = found
    copies = f"are copies of {source} images" if count > 1 else f"is a copy of a {source} image"
    return [f"{images} {copies}, so {_SPLITS_IN_WORDS[split]} accuracy will look too good."]


def _of_leaked_groups(settled: Manifest, split: SplitName) -> list[str]:
    found = _count_leaks(settled, settled.groups, split)
    if found is None:
        return []
    count, images, source = found
    return [
        f"{images} {'share their' if count > 1 else 'shares its'} group with {source} images, "
        f"going by {settled.grouped_by}, so {_SPLITS_IN_WORDS[split]} accuracy will look too good."
    ]


def _count_leaks(settled: Manifest, keys: Sequence[Hashable], split: SplitName) -> tuple[int, str, str] | None:
    """Return how many images of the split share a key with earlier ones, that in words, and where those are."""
    leaked = _shared(settled, keys, split, _before(split))
    count = int(leaked.sum())
    if not count:
        return None
    how_many = f"All {count:,}" if count == len(leaked) > 1 else f"{count:,} of the {len(leaked):,}"
    source = "training" if _shared(settled, keys, split, ("train",)).sum() == count else "training or validation"
    return count, f"{how_many} {_SPLITS_IN_WORDS[split]} images", source


def _of_repeats(duplicates: Duplicates, training_images: int) -> list[str]:
    """A few repeats within training harm no result, and get no sentence."""
    sentences = []
    mislabelled = sum(len(copies) for copies in duplicates.in_use if len({copy.label for copy in copies}) > 1)
    if mislabelled:
        sentences.append(f"{mislabelled:,} images have a duplicate under another label.")
    trained = (Counter(copy.split for copy in copies)["train"] for copies in duplicates.sets)
    repeats = sum(max(0, count - 1) for count in trained)
    if repeats > _NOTABLE_SHARE_OF_REPEATS * training_images:
        sentences.append(f"{repeats:,} of the {training_images:,} training images repeat another.")
    return sentences


def _before(split: SplitName) -> tuple[SplitName, ...]:
    return ("train", "val") if split == "test" else ("train",)


def _sets(settled: Manifest) -> list[int | None]:
    return [None if number == NO_DUPLICATE else number for number in settled.duplicate_sets.tolist()]


def _shared(
    settled: Manifest, keys: Sequence[Hashable], split: SplitName, earlier: Sequence[SplitName]
) -> NDArray[np.bool_]:
    """Return for each image of the split whether its key, which may be None, is also in one of the earlier splits."""
    known = {key for other in earlier for key in picked(keys, settled.indices(other))} - {None}
    return np.array([key in known for key in picked(keys, settled.indices(split))], bool)
