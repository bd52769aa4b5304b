"""Seeded, stratified choices of the images that train, validate and test.

`draw_split` runs before any image is decoded, and `settle_split` after it, once the duplicates can be found.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from capsulate.data.duplicates import drop_duplicates, record_duplicates
from capsulate.data.groups import warnings_of_shared_groups, with_groups
from capsulate.data.manifest import Indices, LeftOut, Manifest
from capsulate.data.near_duplicates import components, find_copies
from capsulate.data.notices import Notice, warning
from capsulate.errors import CapsulateError
from capsulate.options.data import DataOptions
from capsulate.validation import require

Mask = NDArray[np.bool_]

_LEAST_VALIDATION_CAP = 200


def draw_split(manifest: Manifest, options: DataOptions) -> tuple[Manifest, list[Notice]]:
    """Choose the images to decode, and draw a validation split if the data has none.

    Folds wait until the duplicates are known, and leave the data's own test split alone.
    """
    manifest = with_groups(manifest, options.group)
    parts = manifest.parts()
    notices = []
    if options.group is not None:
        if not options.val_fraction and len(parts) == 1 and not options.folds:
            raise CapsulateError("--group has no effect with --val-fraction 0. Leave one of them out.")
        notices += warnings_of_shared_groups(manifest)
    if options.folds:
        return manifest.without(manifest.indices("test"), LeftOut.UNUSED_SPLIT), notices
    if "val" in parts and options.val_fraction != DataOptions.val_fraction:
        raise CapsulateError("--val-fraction has no effect on data with its own validation split. Leave it out.")
    random = np.random.default_rng(options.seed)
    drawn, more = _draw(manifest, manifest.groups_at(parts["train"]), options, random)
    return drawn, notices + more


def settle_split(
    manifest: Manifest, pixels: NDArray[np.uint8], rows: Indices, options: DataOptions
) -> tuple[Manifest, list[Notice]]:
    """Find the duplicates, keep them on one side, and give every image its final split.

    Args:
        manifest: From `draw_split`, with its unreadable images left out.
        pixels: The decoded images, [M, C, H, W].
        rows: [N], the row of `pixels` for each image of the manifest.
        options: Those that `draw_split` had.

    Returns:
        The manifest, whose images may be in another order, and its notices.
    """
    order = _in_order_of_splits(manifest)
    manifest, rows = manifest.take(order), rows[order]
    used = manifest.indices()
    sets = np.zeros(len(manifest), np.intp)
    sets[used] = find_copies(pixels, rows[used])[rows[used]]

    notices: list[Notice] = []
    if options.folds:
        manifest, notices = _draw_fold(manifest, sets, options)
    elif manifest.val_is_drawn and not options.as_is:
        manifest = _keep_duplicates_together(manifest, sets, options)
    manifest = record_duplicates(manifest, sets)
    manifest = manifest.take(_in_order_of_splits(manifest))
    if options.drop_duplicates:
        manifest = drop_duplicates(manifest)
    return manifest, notices


def training_pool(manifest: Manifest, options: DataOptions) -> Indices:
    """Return the images that may train. Folds are drawn from the validation images too."""
    return _train_and_val(manifest) if options.folds else manifest.indices("train")


def count_training_images(manifest: Manifest, options: DataOptions) -> int:
    """Return how many images will train, if all are readable. With folds it is an estimate, the same for each fold."""
    drawn, _ = draw_split(manifest, options)
    if options.folds:
        pool = _train_and_val(drawn)
        by_class = pool[np.argsort(drawn.strata(pool), kind="stable")]
        drawn = drawn.moved(pool, "train").moved(by_class[options.folds - 1 :: options.folds], "test")
        drawn, _ = _draw(drawn, None, options, np.random.default_rng(options.seed))
    return len(drawn.indices("train"))


def _train_and_val(manifest: Manifest) -> Indices:
    return np.concatenate([manifest.indices("train"), manifest.indices("val")])


def _in_order_of_splits(manifest: Manifest) -> Indices:
    """Return the positions of the training, the validation and the test images, and then of those left out."""
    used = np.concatenate(list(manifest.parts().values()))
    return np.concatenate([used, np.setdiff1d(np.arange(len(manifest)), used)])


def _keep_duplicates_together(manifest: Manifest, sets: Indices, options: DataOptions) -> Manifest:
    """Draw again those sets of duplicates that the drawn validation split has torn."""
    both = _train_and_val(manifest)
    units = _units(sets[both], manifest.groups_at(both))
    validates = np.arange(len(both)) >= len(manifest.indices("train"))
    torn = np.isin(units, np.intersect1d(units[validates], units[~validates]))
    if not torn.any():
        return manifest
    if options.limit or options.per_class:  # whose count of training images has to stand
        if not (validates & ~torn).any():
            return manifest
        return manifest.without(both[validates & torn], LeftOut.OVER_LIMIT)
    groups = [str(unit) for unit in units[torn]]
    random = np.random.default_rng(options.seed)
    validates[torn] = _draw_groups(manifest.strata(both[torn]), groups, validates[torn].mean(), random)
    if not validates.any():  # Nothing but duplicates could validate, so they stay, and are reported like any others.
        return manifest
    return manifest.moved(both[~validates], "train").moved(both[validates], "val")


def _draw_fold(manifest: Manifest, sets: Indices, options: DataOptions) -> tuple[Manifest, list[Notice]]:
    """Make one fold the test split, and split the others into training and validation."""
    assert options.folds and options.fold
    pool = _train_and_val(manifest)
    groups = manifest.groups_at(pool)
    units = _units(sets[pool], groups)
    count = len(np.unique(units))
    require(count >= options.folds, f"{options.folds} folds need as many images or groups, and there are {count}.")
    random = np.random.default_rng(options.seed)
    strata = np.unique(manifest.strata(pool), return_inverse=True)[1]
    tested = _folds(strata, units, options.folds, random) == options.fold - 1
    manifest = manifest.moved(pool[~tested], "train").moved(pool[tested], "test")
    is_grouped = groups is not None or count < len(pool)
    return _draw(manifest, [str(unit) for unit in units[~tested]] if is_grouped else None, options, random)


def _folds(strata: Indices, units: Indices, folds: int, random: np.random.Generator) -> Indices:
    """Return each image's fold. Each unit, the largest first, joins the fold that has least of its classes.

    This is not scikit-learn's, whose draws may change between its releases, and with them what a run was tested on.
    """
    members = np.split(np.argsort(units, kind="stable"), np.unique(units, return_counts=True)[1].cumsum()[:-1])
    shares, sizes = np.zeros((folds, strata.max() + 1)), np.zeros(folds)
    weights = 1 / np.bincount(strata)
    chosen = np.empty(len(units), np.intp)
    for indices in sorted((members[unit] for unit in random.permutation(len(members))), key=len, reverse=True):
        own = strata[indices]
        fold = np.lexsort([sizes, shares[:, own] @ weights[own] ** 2])[0]
        chosen[indices] = fold
        np.add.at(shares[fold], own, 1)
        sizes[fold] += len(indices)
    return chosen


def _units(sets: Indices, groups: list[str] | None) -> Indices:
    """Return a number for each image, which it shares with its group and its duplicates."""
    if groups is None:
        return sets
    first_group = int(sets.max()) + 1
    numbers = first_group + np.unique(groups, return_inverse=True)[1]
    return components(first_group + len(groups), sets, numbers)[numbers]


def _draw(
    manifest: Manifest, groups: list[str] | None, options: DataOptions, random: np.random.Generator
) -> tuple[Manifest, list[Notice]]:
    """Draw validation from the training images, whose `groups` these are, and then apply the limits.

    In that order, no limit moves an image to the other side.
    """
    notices = []
    train = manifest.indices("train")
    if not len(manifest.indices("val")) and options.val_fraction:
        if groups is None:
            validates = _draw_images(manifest.strata(train), options.val_fraction, random)
        else:
            validates = _draw_groups(manifest.strata(train), groups, options.val_fraction, random)
        if validates.any():
            manifest = replace(manifest.moved(train[validates], "val"), val_is_drawn=True)
        else:
            text = "There is no validation split, since every class needs all its images or groups to train."
            notices.append(warning(text))
    return _limit(manifest, options, random), notices


def _limit(manifest: Manifest, options: DataOptions, random: np.random.Generator) -> Manifest:
    """Leave out the images beyond `per_class` and `limit`, and shrink validation with them."""
    if options.per_class is None and options.limit is None:
        return manifest
    train, val = manifest.indices("train"), manifest.indices("val")
    classes = len(manifest.class_counts(train))
    kept = train
    if options.per_class is not None:
        ranks, _ = _shuffled_ranks(manifest.strata(kept), random)
        kept = kept[ranks < options.per_class]
    if options.limit is not None:
        if options.limit < classes:
            raise CapsulateError(f"--limit {options.limit} leaves classes without an image. Give at least {classes}.")
        kept = _at_most(manifest, kept, options.limit, random)
    if len(val) and len(kept) < len(train):
        kept_val = _at_most(manifest, val, max(len(kept) // 4, classes, _LEAST_VALIDATION_CAP), random)
        manifest = manifest.without(np.setdiff1d(val, kept_val), LeftOut.OVER_LIMIT)
    return manifest.without(np.setdiff1d(train, kept), LeftOut.OVER_LIMIT)


def _shuffled_ranks(strata: list[str], random: np.random.Generator) -> tuple[Indices, Indices]:
    """Return for each image its place in a random order of its class, and the size of that class."""
    members = defaultdict(list)
    for index, stratum in enumerate(strata):
        members[stratum].append(index)
    ranks, sizes = np.empty(len(strata), np.intp), np.empty(len(strata), np.intp)
    for indices in members.values():
        ranks[indices] = random.permutation(len(indices))
        sizes[indices] = len(indices)
    return ranks, sizes


def _at_most(manifest: Manifest, indices: Indices, count: int, random: np.random.Generator) -> Indices:
    """Return `count` of these images. Classes keep their proportions, and each keeps an image."""
    ranks, sizes = _shuffled_ranks(manifest.strata(indices), random)
    return indices[np.sort(np.argsort(ranks / sizes, kind="stable")[:count])]


def _draw_images(strata: list[str], fraction: float, random: np.random.Generator) -> Mask:
    ranks, sizes = _shuffled_ranks(strata, random)
    return np.less(ranks, np.minimum(np.maximum(np.round(sizes * fraction), 1), sizes - 1))


def _draw_groups(strata: list[str], groups: list[str], fraction: float, random: np.random.Generator) -> Mask:
    """Take whole groups while they bring the classes nearer their share, and leave each class something to train."""
    members: dict[str, Counter[str]] = defaultdict(Counter)
    for group, stratum in zip(groups, strata, strict=True):
        members[group][stratum] += 1
    shuffled = list(members)
    random.shuffle(shuffled)
    sizes = Counter(strata)
    taken: Counter[str] = Counter()
    chosen = set()

    def comes_nearer(counts: Counter[str]) -> bool:
        lacking = {stratum: fraction * sizes[stratum] - taken[stratum] for stratum in counts}
        return sum(abs(lacking[stratum] - count) - abs(lacking[stratum]) for stratum, count in counts.items()) < 0

    def adds_class(counts: Counter[str]) -> bool:
        return any(not taken[stratum] for stratum in counts)

    smallest_first = sorted(shuffled, key=lambda group: members[group].total())
    for is_wanted, order in (comes_nearer, shuffled), (adds_class, smallest_first):
        for group in order:
            counts = members[group]
            leaves_training = all(taken[stratum] + count < sizes[stratum] for stratum, count in counts.items())
            if group not in chosen and leaves_training and is_wanted(counts):
                chosen.add(group)
                taken.update(counts)
    return np.array([group in chosen for group in groups])
