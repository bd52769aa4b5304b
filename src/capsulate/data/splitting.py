"""Choosing the images that train, validate and test.

`draw_split` runs before any image is decoded. `settle_split` follows it, once it is known which files are readable,
which are copies and which are frames of one clip. It changes the first draw only where that has gone wrong.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsulate.data import draws
from capsulate.data.decoding import decode_images
from capsulate.data.duplicates import drop_duplicates, match_images, record_duplicates
from capsulate.data.groups import is_grouping_off, with_found_groups, with_groups
from capsulate.data.leaks import describe_grouping
from capsulate.data.manifest import ALONE, Indices, LeftOut, Manifest, only_shared
from capsulate.data.near_duplicates import Matches
from capsulate.data.notices import Notice, Skipped, note, warning, warnings_of
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.units import find_units, joined
from capsulate.errors import CapsulateError
from capsulate.options.data import USUAL_VAL_FRACTION, DataOptions
from capsulate.validation import require

_LEAST_VALIDATION_CAP = 200
_MOST_CLASSES_NAMED = 5


def draw_split(manifest: Manifest, options: DataOptions) -> Manifest:
    """Choose the images to decode, and draw a validation split if the data has none.

    Folds wait until the duplicates are known, and leave the data's own test split alone.
    """
    manifest = with_groups(manifest, options.group)
    parts = manifest.parts()
    is_grouped = options.group is not None and not is_grouping_off(manifest, options.group)
    holds_nothing_out = not options.val_share and options.cross_fit == 0 and not options.folds
    if is_grouped and holds_nothing_out and len(parts) == 1:
        raise CapsulateError(
            "--group has no effect with --val-fraction 0. Leave one of them out, or add --cross-fit 5."
        )
    if options.folds:
        return manifest.without(manifest.indices("test"), LeftOut.UNUSED_SPLIT)
    if "val" in parts and options.val_share != USUAL_VAL_FRACTION:
        raise CapsulateError("--val-fraction has no effect on data with its own validation split. Leave it out.")
    return _draw(manifest, manifest.groups_at(parts["train"]), options, np.random.default_rng(options.seed))


def draw_readable_split(
    manifest: Manifest, options: DataOptions, preprocessing: Preprocessing
) -> tuple[Manifest, list[Notice]]:
    """Do `draw_split`, and see to it that a limit leaves no class with only unreadable files to train on."""
    drawn = draw_split(manifest, options)
    skipped: list[Skipped] = []
    while _is_limited(options) and options.rules.finds_groups and not options.folds:
        unreadable = _unreadable_classes(drawn, preprocessing)
        if not unreadable or len(unreadable) == len(manifest.indices("train")):
            break
        skipped += unreadable.values()
        manifest = manifest.without(np.array(list(unreadable)), LeftOut.UNREADABLE)
        drawn = draw_split(manifest, options)
    return replace(drawn, skipped=(*drawn.skipped, *skipped)), warnings_of(skipped)


def settle_split(
    manifest: Manifest, pixels: NDArray[np.uint8], rows: Indices, options: DataOptions, preprocessing: Preprocessing
) -> tuple[Manifest, list[Notice]]:
    """Find what belongs together, keep it on one side, and give every image its final split.

    Args:
        manifest: From `draw_split`, with its unreadable images left out.
        pixels: The decoded images, [M, C, H, W].
        rows: [N], the row of `pixels` for each image of the manifest.
        options: Those that `draw_split` had.
        preprocessing: What the images were decoded with.

    Returns:
        The manifest, whose images may be in another order, and its notices.
    """
    if options.rules.finds_groups and manifest.val_is_drawn and not _is_limited(options):
        manifest = _drawn_from_readable_files(manifest, options)
    order = _in_order_of_splits(manifest)
    manifest, rows = manifest.take(order), rows[order]
    matches = match_images(manifest, pixels, rows, preprocessing)
    grouped = with_found_groups(manifest, options.group, pixels, rows, matches.copies)
    has_new_groups = grouped is not manifest
    units = _units(grouped, matches, options)
    manifest = _with_units(grouped, units)

    if options.folds:
        manifest = _draw_fold(manifest, units, options)
    elif manifest.val_is_drawn and options.rules.finds_groups:
        manifest = _keep_units_whole(manifest, units, options, has_new_groups)
    elif manifest.val_is_drawn and (options.rules.corrects_splits or not options.as_is):
        manifest = _mend_torn_units(manifest, units, options)
    manifest = record_duplicates(manifest, matches.copies)
    manifest = manifest.take(_in_order_of_splits(manifest))
    if options.drop_duplicates:
        manifest = drop_duplicates(manifest)

    draws_a_split = bool(manifest.val_is_drawn or options.folds or options.cross_fit)
    keeps_copies = draws_a_split and not is_grouping_off(manifest, options.group)
    grouping = describe_grouping(manifest, keeps_copies) if options.rules.finds_groups else ""
    notices = [note(grouping)] if grouping else []
    return manifest, notices + _warnings_of_validation(manifest, options)


def training_pool(manifest: Manifest, options: DataOptions) -> Indices:
    """Return the images that may train, which include those of a validation split that may be drawn again."""
    is_open = options.folds or (manifest.val_is_drawn and options.rules.finds_groups)
    return _train_and_val(manifest) if is_open else manifest.indices("train")


def draft_split(manifest: Manifest, options: DataOptions) -> Manifest:
    """Return a split of the sizes that there will be, if all images are readable. With folds they are an estimate."""
    drawn = draw_split(manifest, options)
    if options.folds:
        pool = _train_and_val(drawn)
        by_class = pool[np.argsort(drawn.strata(pool), kind="stable")]
        drawn = drawn.moved(pool, "train").moved(by_class[options.folds - 1 :: options.folds], "test")
        drawn = _draw(drawn, None, options, np.random.default_rng(options.seed))
    return drawn


def _is_limited(options: DataOptions) -> bool:
    return options.limit is not None or options.per_class is not None


def _train_and_val(manifest: Manifest) -> Indices:
    return np.concatenate([manifest.indices("train"), manifest.indices("val")])


def _in_order_of_splits(manifest: Manifest) -> Indices:
    """Return the positions of the training, the validation and the test images, and then of those left out."""
    used = np.concatenate(list(manifest.parts().values()))
    return np.concatenate([used, np.delete(np.arange(len(manifest)), used)])


def _unreadable_classes(drawn: Manifest, preprocessing: Preprocessing) -> dict[int, Skipped]:
    """Return the training files of the classes that have no readable one. It stops at the first that a class has."""
    train = drawn.indices("train")
    unreadable: dict[str, dict[int, Skipped]] = {}
    readable = set()
    for index, stratum in zip(train.tolist(), drawn.strata(train), strict=True):
        if stratum in readable:
            continue
        image = drawn.image(index)
        skipped = decode_images([image], preprocessing).skipped if isinstance(image, Path) else []
        if skipped:
            unreadable.setdefault(stratum, {})[index] = skipped[0]
        else:
            readable.add(stratum)
            unreadable.pop(stratum, None)
    return {index: skipped for files in unreadable.values() for index, skipped in files.items()}


def _drawn_from_readable_files(manifest: Manifest, options: DataOptions) -> Manifest:
    """Draw validation again if it was drawn with unreadable files, as if those had never been there."""
    entries = zip(manifest.splits, manifest.left_out, strict=True)
    if not any(why is LeftOut.UNREADABLE and split != "test" for split, why in entries):
        return manifest
    manifest = replace(manifest.moved(manifest.indices("val"), "train"), val_is_drawn=False)
    return _draw(manifest, manifest.groups_at(manifest.indices("train")), options, np.random.default_rng(options.seed))


def _units(manifest: Manifest, matches: Matches, options: DataOptions) -> Indices:
    """Return the unit of each training and validation image, in that order."""
    pool = _train_and_val(manifest)
    if is_grouping_off(manifest, options.group):
        return np.arange(len(pool))
    if not options.rules.finds_groups:
        return joined(matches.copies[pool], manifest.groups_at(pool))
    in_pool = Matches(matches.copies[pool], matches.lookalikes[pool])
    return find_units(manifest.strata(pool), manifest.groups_at(pool), in_pool)


def _with_units(manifest: Manifest, units: Indices) -> Manifest:
    """Record the units of the training and validation images."""
    recorded = np.full(len(manifest), ALONE, np.intp)
    recorded[_train_and_val(manifest)] = only_shared(units)
    return replace(manifest, units=recorded)


def _keep_units_whole(manifest: Manifest, units: Indices, options: DataOptions, has_new_groups: bool) -> Manifest:
    """Mend the drawn validation split. Draw it anew if its groups were not known, or if mending costs it a class."""
    pool = _train_and_val(manifest)
    trained = len(manifest.indices("train"))
    if not has_new_groups and not len(np.intersect1d(units[:trained], units[trained:])):
        return manifest
    strata = manifest.strata(pool)
    if not has_new_groups:
        mended = _mend_torn_units(manifest, units, options)
        trains, validates = (np.isin(pool, mended.indices(split)) for split in ("train", "val"))
        is_whole = not len(np.intersect1d(units[trains], units[validates]))
        all_train = draws.strata_among(strata, trains) == set(strata)
        all_validate = draws.strata_among(strata, validates) >= draws.divisible_strata(strata, units.tolist())
        if is_whole and all_train and all_validate:
            return mended

    random = np.random.default_rng(options.seed)
    fraction, reserved = options.val_share, Counter[str]()
    if _is_limited(options):  # Only the images within the limit are decoded, and as many of them must train again.
        fraction, reserved = 1 - trained / len(pool), Counter(strata[:trained])
    validates = draws.draw_units_of_all_strata(strata, units.tolist(), fraction, random, reserved)
    manifest = manifest.moved(pool[~validates], "train").moved(pool[validates], "val")
    return _limit(replace(manifest, val_is_drawn=bool(validates.any())), options, random)


def _mend_torn_units(manifest: Manifest, units: Indices, options: DataOptions) -> Manifest:
    """Draw again those units that the drawn validation split has torn, and leave every other image where it is."""
    pool = _train_and_val(manifest)
    validates = np.arange(len(pool)) >= len(manifest.indices("train"))
    torn = np.isin(units, np.intersect1d(units[validates], units[~validates]))
    if not torn.any():
        return manifest
    if _is_limited(options):  # The count of training images has to stand.
        if not (validates & ~torn).any():
            return manifest
        return manifest.without(pool[validates & torn], LeftOut.OVER_LIMIT)
    random = np.random.default_rng(options.seed)
    fraction = validates[torn].mean()
    validates[torn] = draws.draw_units(manifest.strata(pool[torn]), units[torn].tolist(), fraction, random)
    if not validates.any():  # Nothing but duplicates could validate, so they stay, and are reported like any others.
        return manifest
    return manifest.moved(pool[~validates], "train").moved(pool[validates], "val")


def _draw_fold(manifest: Manifest, units: Indices, options: DataOptions) -> Manifest:
    """Make one fold the test split, and split the others into training and validation."""
    assert options.folds and options.fold
    pool = _train_and_val(manifest)
    count = len(np.unique(units))
    require(count >= options.folds, f"{options.folds} folds need as many images or groups, and there are {count}.")
    random = np.random.default_rng(options.seed)
    strata = np.unique(manifest.strata(pool), return_inverse=True)[1]
    folds = draws.draw_folds(strata, units, options.folds, random)
    if options.rules.finds_groups:
        folds = draws.spread_over_folds(strata, units, folds)
    tested = folds == options.fold - 1
    is_grouped = manifest.groups_at(pool) is not None or count < len(pool)
    manifest = manifest.moved(pool[~tested], "train").moved(pool[tested], "test")
    return _draw(manifest, units[~tested].tolist() if is_grouped else None, options, random)


def _draw(
    manifest: Manifest, units: Sequence[Hashable] | None, options: DataOptions, random: np.random.Generator
) -> Manifest:
    """Draw validation from the training images, whose `units` these are, and then apply the limits.

    In that order, no limit moves an image to the other side.
    """
    train = manifest.indices("train")
    if not len(manifest.indices("val")) and options.val_share:
        strata = manifest.strata(train)
        if units is None:
            validates = draws.draw_images(strata, options.val_share, random)
        elif options.rules.finds_groups:
            validates = draws.draw_units_of_all_strata(strata, units, options.val_share, random)
        else:
            validates = draws.draw_units(strata, units, options.val_share, random)
        manifest = replace(manifest.moved(train[validates], "val"), val_is_drawn=bool(validates.any()))
    return _limit(manifest, options, random)


def _limit(manifest: Manifest, options: DataOptions, random: np.random.Generator) -> Manifest:
    """Leave out the images beyond `per_class` and `limit`, and shrink validation with them."""
    if not _is_limited(options):
        return manifest
    train, val = manifest.indices("train"), manifest.indices("val")
    classes = len(manifest.class_counts(train))
    kept = train
    if options.per_class is not None:
        ranks, _ = draws.shuffled_ranks(manifest.strata(kept), random)
        kept = kept[ranks < options.per_class]
    if options.limit is not None:
        if options.limit < classes:
            raise CapsulateError(f"--limit {options.limit} leaves classes without an image. Give at least {classes}.")
        kept = kept[draws.draw_at_most(manifest.strata(kept), options.limit, random)]
    if len(val) and len(kept) < len(train):
        most = max(len(kept) // 4, classes, _LEAST_VALIDATION_CAP)
        kept_val = val[draws.draw_at_most(manifest.strata(val), most, random)]
        manifest = manifest.without(np.setdiff1d(val, kept_val), LeftOut.OVER_LIMIT)
    return manifest.without(np.setdiff1d(train, kept), LeftOut.OVER_LIMIT)


def _warnings_of_validation(manifest: Manifest, options: DataOptions) -> list[Notice]:
    """Warn of a validation split that could not be drawn, or that lacks a class because its group is whole."""
    train, val = manifest.indices("train"), manifest.indices("val")
    if not len(val):
        has_own = options.as_is and "val" in manifest.splits  # without a readable image
        text = "There is no validation split, since every class needs all its images or groups to train."
        return [warning(text)] if options.val_share and not has_own else []
    if not manifest.val_is_drawn or manifest.grouped_by is None:
        return []
    validated = manifest.class_counts(val)
    lacking = [name for name, count in manifest.class_counts(train).items() if count > 1 and name not in validated]
    if not lacking:
        return []
    names = ", ".join(map(repr, lacking[:_MOST_CLASSES_NAMED]))
    if len(lacking) > _MOST_CLASSES_NAMED:
        names += f" and {len(lacking) - _MOST_CLASSES_NAMED:,} more"
    return [warning(f"Validation has no image of {names}, since no group of it can be spared from training.")]
