"""The images on which models are scored: those of a manifest, without any that one of them was trained on."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch

from capsulate import console
from capsulate.data import Manifest, Preprocessing, Split, announce, decode_split
from capsulate.data.signatures import SeenImages, seen
from capsulate.inference.cross_fitted import CrossFitted
from capsulate.validation import require


class Reader(NamedTuple):
    """How one model reads images, and which it has seen. One from an earlier format does not know."""

    preprocessing: Preprocessing
    seen: SeenImages | None
    cross_fitted: CrossFitted | None = None


def images_to_score(
    manifest: Manifest, readers: Sequence[Reader], classes: Sequence[str], include_training: bool
) -> dict[Preprocessing, Split]:
    """Return the same images under each reader's preprocessing, labelled by `classes`.

    An image that any of the models cannot read is left out. So is one that any was trained on, unless it is included,
    or is of a named dataset, whose splits are a convention that published results share. Where that would leave none,
    the images for which every model keeps a cross-fitted answer are returned.
    """
    splits, notices = {}, []
    for preprocessing in dict.fromkeys(reader.preprocessing for reader in readers):
        splits[preprocessing], said = decode_split(manifest, preprocessing, classes)
        notices += said
    announce(notices)
    names = set.intersection(*(set(split.names) for split in splits.values()))
    require(names, "No image can be read by all of these models. They were trained on images of unlike kinds.")
    if not (include_training or manifest.is_named):
        names = _held_out_names(splits, readers, names, is_held_out="train" not in manifest.parts())
    return {preprocessing: _named(split, names) for preprocessing, split in splits.items()}


def _held_out_names(
    splits: dict[Preprocessing, Split], readers: Sequence[Reader], names: set[str], is_held_out: bool
) -> set[str]:
    """Return those of `names` on which the models can be judged, and say what became of the others."""
    trained: set[str] = set()
    for preprocessing, known, _ in readers:
        if known is not None:
            split = splits[preprocessing]
            trained |= names.intersection(compress(split.names, seen(split, known.trained)))
    cross_fitted = _cross_fitted_names(splits, readers, names) if trained == names else set()
    if cross_fitted:
        console.warn(f"All these images were trained on, so {len(cross_fitted):,} get their cross-fitted answers.")
        return cross_fitted
    require(
        trained != names,
        f"All {len(names):,} of these images were trained on, so they cannot show how good the model is. "
        "Give other images, or --include-training to score these all the same.",
    )
    if trained:
        console.warn(
            f"Left out {len(trained):,} of {len(names):,} images, which were trained on. "
            "--include-training scores them too."
        )
    if not is_held_out and any(reader.seen is None for reader in readers):
        console.warn("This model has no record of its training images, so any of them that are here count too.")
    return names - trained


def _cross_fitted_names(splits: dict[Preprocessing, Split], readers: Sequence[Reader], names: set[str]) -> set[str]:
    """Return those of `names` for which every model keeps a cross-fitted answer."""
    for preprocessing, _, answers in readers:
        if answers is None:
            return set()
        split = splits[preprocessing]
        names = names.intersection(compress(split.names, seen(split, answers.signatures.numpy())))
    return names


def _named(split: Split, names: set[str]) -> Split:
    places = [place for place, name in enumerate(split.names) if name in names]
    return split if len(places) == len(split) else split.taken(torch.tensor(places))
