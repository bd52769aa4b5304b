"""Seeded, stratified choices of the images that train and those that validate."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.catalog import Catalog, Part, SplitName
from capsulate.data.near_duplicates import components
from capsulate.errors import CapsulateError
from capsulate.options.data import DataOptions, UnfitOptionError
from capsulate.validation import require

Parts = dict[SplitName, Part]

_LEAST_VALIDATION_CAP = 200


def choose_parts(catalog: Catalog, options: DataOptions) -> Parts:
    """Before any image is decoded. Folds wait until the copies are known, and leave the data's own test split alone."""
    parts = grouped(catalog, options.group)
    if options.group is not None:
        if not options.val_fraction and len(parts) == 1 and not options.folds:
            raise CapsulateError("--group has no effect with --val-fraction 0. Leave one of them out.")
        _warn_of_shared_groups(parts)
    if options.folds:
        return {split: part for split, part in parts.items() if split != "test"}
    if "val" in parts and options.val_fraction != DataOptions.val_fraction:
        raise CapsulateError("--val-fraction has no effect on data with its own validation split. Leave it out.")
    return _drawn(parts, options, np.random.default_rng(options.seed))


def keep_copies_together(parts: Parts, sets: NDArray[np.intp], options: DataOptions) -> Parts:
    """Draw again those sets of copies, by held row, that a drawn validation split has torn."""
    both = parts["train"] + parts["val"]
    units, validates = _units(both, sets), np.arange(len(both)) >= len(parts["train"])
    torn = np.isin(units, np.intersect1d(units[validates], units[~validates]))
    if not torn.any():
        return parts
    if options.limit or options.per_class:  # whose count of training images has to stand
        trains, validates = ~validates, validates & ~torn
    else:
        again = replace(both.take(torn), groups=list(map(str, units[torn])))
        validates[torn] = _draw_groups(again, validates[torn].mean(), np.random.default_rng(options.seed))
        trains = ~validates
    # Where nothing but copies could validate they stay, and are reported like any others.
    return parts | {"train": both.take(trains), "val": both.take(validates)} if validates.any() else parts


def one_fold(parts: Parts, sets: NDArray[np.intp], options: DataOptions) -> Parts:
    """The fold to test on, and the others split into training and validation."""
    assert options.folds and options.fold
    pool = parts["train"] + parts["val"] if "val" in parts else parts["train"]
    units, random = _units(pool, sets), np.random.default_rng(options.seed)
    count = len(np.unique(units))
    require(count >= options.folds, f"{options.folds} folds need as many images or groups, and there are {count}.")
    tested = _folds(np.unique(pool.strata(), return_inverse=True)[1], units, options.folds, random) == options.fold - 1
    others = replace(pool, groups=list(map(str, units))) if count < len(pool) else pool
    return _drawn({"train": others.take(~tested), "test": pool.take(tested)}, options, random)


def _folds(strata: NDArray[np.intp], units: NDArray[np.intp], folds: int, random: np.random.Generator) -> NDArray[Any]:
    """Each unit, the largest first, joins the fold that has least of its classes.

    Not scikit-learn's, whose draws may change between its releases, and with them what a stored run was tested on.
    """
    members = np.split(np.argsort(units, kind="stable"), np.unique(units, return_counts=True)[1].cumsum()[:-1])
    shares, sizes = np.zeros((folds, strata.max() + 1)), np.zeros(folds)
    weights, chosen = 1 / np.bincount(strata), np.empty(len(units), np.intp)
    for indices in sorted((members[each] for each in random.permutation(len(members))), key=len, reverse=True):
        own = strata[indices]
        chosen[indices] = fold = np.lexsort([sizes, shares[:, own] @ weights[own] ** 2])[0]
        np.add.at(shares[fold], own, 1)
        sizes[fold] += len(indices)
    return chosen


def _units(part: Part, sets: NDArray[np.intp]) -> NDArray[np.intp]:
    """A number for each image, which it shares with its group and its copies."""
    if part.groups is None:
        return sets[part.rows]
    groups = len(sets) + np.unique(part.groups, return_inverse=True)[1]
    return components(len(sets) + len(part), sets[part.rows], groups)[groups]


def _drawn(parts: Parts, options: DataOptions, random: np.random.Generator) -> Parts:
    """Validation is drawn first, so that no limit moves an image to the other side."""
    if "val" not in parts and options.val_fraction:
        whole = parts["train"]
        draw = _draw_images if whole.groups is None else _draw_groups
        validates = draw(whole, options.val_fraction, random)
        if validates.any():
            parts["train"], parts["val"] = whole.take(~validates), whole.take(validates)
        else:
            console.warn("There is no validation split, since every class needs all its images or groups to train.")

    classes, available = len(parts["train"].class_counts()), len(parts["train"])
    if options.per_class is not None:
        parts["train"] = parts["train"].take(_shuffled_ranks(parts["train"], random)[0] < options.per_class)
    if options.limit is not None:
        if options.limit < classes:
            raise CapsulateError(f"--limit {options.limit} leaves classes without an image. Give at least {classes}.")
        parts["train"] = _at_most(parts["train"], options.limit, random)
    if "val" in parts and len(parts["train"]) < available:
        parts["val"] = _at_most(parts["val"], max(len(parts["train"]) // 4, classes, _LEAST_VALIDATION_CAP), random)
    return parts


def _shuffled_ranks(part: Part, random: np.random.Generator) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each image, its place in a random order of its class, and the size of that class."""
    members = defaultdict(list)
    for index, label in enumerate(part.strata()):
        members[label].append(index)
    ranks, sizes = np.empty(len(part), np.intp), np.empty(len(part), np.intp)
    for indices in members.values():
        ranks[indices], sizes[indices] = random.permutation(len(indices)), len(indices)
    return ranks, sizes


def _at_most(part: Part, count: int, random: np.random.Generator) -> Part:
    """Classes keep their proportions, and each keeps an image."""
    ranks, sizes = _shuffled_ranks(part, random)
    return part.take(sorted(np.argsort(ranks / sizes, kind="stable")[:count].tolist()))


def _draw_images(part: Part, fraction: float, random: np.random.Generator) -> NDArray[np.bool_]:
    ranks, sizes = _shuffled_ranks(part, random)
    return np.less(ranks, np.minimum(np.maximum(np.round(sizes * fraction), 1), sizes - 1))


def _draw_groups(part: Part, fraction: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """Take whole groups while they bring the classes nearer their share, and leave each class something to train."""
    assert part.groups is not None
    members: dict[str, Counter[str]] = defaultdict(Counter)
    strata = part.strata()
    for group, label in zip(part.groups, strata, strict=True):
        members[group][label] += 1
    groups = list(members)
    random.shuffle(groups)
    sizes = Counter(strata)
    taken: Counter[str] = Counter()
    chosen = set()

    def comes_nearer(counts: Counter[str]) -> bool:
        lacking = {label: fraction * sizes[label] - taken[label] for label in counts}
        return sum(abs(lacking[label] - count) - abs(lacking[label]) for label, count in counts.items()) < 0

    def adds_class(counts: Counter[str]) -> bool:
        return any(not taken[label] for label in counts)

    for wanted, order in ((comes_nearer, groups), (adds_class, sorted(groups, key=lambda g: members[g].total()))):
        for group in order:
            counts = members[group]
            if group not in chosen and wanted(counts) and all(taken[c] + counts[c] < sizes[c] for c in counts):
                chosen.add(group)
                taken.update(counts)
    return np.array([group in chosen for group in part.groups])


def grouped(catalog: Catalog, group: str | None) -> Parts:
    """The parts, in the groups that a regular expression finds, unless `group` has named a column."""
    if group is None or catalog.grouped_by_column:
        return dict(catalog.parts)
    return {split: _grouped(part, group) for split, part in catalog.parts.items()}


def _grouped(part: Part, expression: str) -> Part:
    def unfit(message: str) -> UnfitOptionError:
        return UnfitOptionError(message, "group")

    if isinstance(part.images, np.ndarray):
        raise unfit("--group needs file names or a CSV column, and this data is arrays. Leave it out.")
    remedy = r"Give a CSV column, or a regular expression with the group in brackets, such as 'patient(\d+)'."
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise unfit(f"--group {expression} is no regular expression: {error}. {remedy}") from error
    if not pattern.groups:
        raise unfit(f"--group {expression} names no column and has no brackets. {remedy}")
    groups = []
    for name in part.names:
        match = pattern.search(name)
        if not match or not match[1]:
            raise unfit(f"--group {expression} finds nothing in {name}. It must match every image's path.")
        groups.append(match[1])
    return replace(part, groups=groups)


def _warn_of_shared_groups(parts: Parts) -> None:
    trained = set(parts["train"].groups or ())
    for split, part in parts.items():
        if split != "train" and (shared := sorted(trained.intersection(part.groups or ()))):
            console.warn(
                f"The data's own train and {split} splits share {len(shared)} of the groups, such as {shared[0]}, "
                f"so {split} accuracy will look too good."
            )
