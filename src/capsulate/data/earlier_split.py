"""Carrying a model's split over to a run that starts from it, so that the run is not validated on what it knows."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from capsulate.data.dataset import Dataset, Split
from capsulate.data.duplicates import Duplicates
from capsulate.data.loading import decode_split
from capsulate.data.manifest import Indices, LeftOut, Manifest, SplitName
from capsulate.data.notices import Notice, note, warning
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.signatures import SeenImages, seen, signatures

_SPLITS_IN_WORDS = {"val": "validation", "test": "test"}


def with_earlier_split(
    dataset: Dataset, earlier: SeenImages, preprocessing: Preprocessing, is_limited: bool
) -> Dataset:
    """Return the dataset with a drawn validation split that agrees with an earlier model's.

    What that model was trained on trains again, with its group and its copies, and what it was validated on validates
    again. New images stay as they were drawn. A split that the data gives is left alone, with a warning if it leaks.

    Args:
        preprocessing: The earlier model's, under which its signatures were made.
        is_limited: Whether the number of training images has to stand. Then none moves, and some leave validation.
    """
    if preprocessing != dataset.preprocessing:
        earlier = _translated(earlier, preprocessing, dataset)
    notices = list(dataset.notices)
    if dataset.val is not None and dataset.manifest.val_is_drawn:
        dataset, said = _agreeing(dataset, earlier, is_limited)
        notices += said
    for name, title in _SPLITS_IN_WORDS.items():
        split = dataset.splits.get(name)
        if split is not None and (count := int(seen(split, earlier.trained).sum())):
            text = f"The model to start from was trained on {count:,} of the {len(split):,} {title} images"
            notices.append(warning(f"{text}, so {title} accuracy will look too good."))
    return replace(dataset, inherited=earlier.trained, notices=tuple(notices))


def _translated(earlier: SeenImages, preprocessing: Preprocessing, dataset: Dataset) -> SeenImages:
    """Return the signatures, under the dataset's preprocessing, of those of its images that the earlier model saw."""
    trained: list[NDArray[np.int64]] = []
    validated: list[NDArray[np.int64]] = []
    for name, indices in dataset.manifest.parts().items():
        now = dataset.splits[name]
        before, _ = decode_split(dataset.manifest.take(indices), preprocessing, dataset.classes)
        for known, found in (earlier.trained, trained), (earlier.validated, validated):
            names = {image for image, is_known in zip(before.names, seen(before, known), strict=True) if is_known}
            places = [place for place, image in enumerate(now.names) if image in names]
            found.append(signatures(now.taken(torch.tensor(places, dtype=torch.int64))))
    return SeenImages(np.unique(np.concatenate(trained)), np.unique(np.concatenate(validated)))


def _agreeing(dataset: Dataset, earlier: SeenImages, is_limited: bool) -> tuple[Dataset, list[Notice]]:
    assert dataset.val is not None
    manifest, splits = dataset.manifest, (dataset.train, dataset.val)
    pool = np.concatenate([manifest.indices("train"), manifest.indices("val")])
    is_drawn = np.arange(len(pool)) >= len(dataset.train)
    units = manifest.units_at(pool)
    was_trained = _in_a_seen_unit(units, splits, earlier.trained)
    was_validated = _in_a_seen_unit(units, splits, earlier.validated)
    if not (was_trained.any() or was_validated.any()):
        return dataset, []

    if is_limited:
        manifest = manifest.without(pool[is_drawn & was_trained], LeftOut.OVER_LIMIT)
    else:
        validates = (is_drawn | was_validated) & ~was_trained
        strata = np.array(manifest.strata(pool), object)
        # A class may have kept only images that validated before. They have to train now.
        untrained = np.isin(strata, list(set(strata) - set(strata[~validates])))
        validates &= ~np.isin(units, units[untrained & ~is_drawn])
        manifest = manifest.moved(pool[~validates], "train").moved(pool[validates], "val")
    carried = _with_manifest(dataset, manifest)
    if carried.val is None:
        return carried, [warning("There is no validation split, since the model to start from trained on its images.")]
    return carried, [note("The images that the model to start from has seen keep their side of the split.")]


def _in_a_seen_unit(units: Indices, splits: tuple[Split, Split], known: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return, for each image of the splits, whether it, a copy of it or an image of its group has a known signature.

    Args:
        units: A number for each image, `[images]`, which copies and the images of one group share.
    """
    is_seen = np.concatenate([seen(split, known) for split in splits])
    return np.isin(units, units[is_seen])


def _with_manifest(dataset: Dataset, manifest: Manifest) -> Dataset:
    """Return the same decoded images in the splits of `manifest`, which lists them in the same order."""
    rows: Indices = np.full(len(manifest), -1, np.intp)
    for name, indices in dataset.manifest.parts().items():
        rows[indices] = dataset.splits[name].rows
    parts = manifest.parts()
    splits: dict[SplitName, Split] = {
        name: Split.of(manifest, indices, dataset.train.pixels, rows) for name, indices in parts.items()
    }
    manifest = replace(manifest, val_is_drawn="val" in parts)
    duplicates = Duplicates.of(manifest, rows)
    return replace(dataset, manifest=manifest, train=splits["train"], val=splits.get("val"), duplicates=duplicates)
