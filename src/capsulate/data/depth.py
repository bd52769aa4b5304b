"""Choosing how the values of a dataset's images are read: as bytes, or as they are and within one range."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data import ranges
from capsulate.data.bands import shown_values
from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.formats.quiet import quiet_decoders
from capsulate.data.manifest import Manifest
from capsulate.data.notices import Notice, note, warning
from capsulate.data.pixels import read_picture
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.probing import Image, evenly_chosen, probe
from capsulate.data.ranges import Extent, Range
from capsulate.errors import CapsulateError
from capsulate.options.data import DataOptions

_IMAGES_FOR_THE_DEPTH = 32
_IMAGES_FOR_THE_RANGE = 256
_LEAST_IMAGES_OF_A_CLASS = 4
_VALUES_AT_ONCE = 2**20
_LEAST_SPAN_OF_BYTES = 32
_LEAST_OVERLAP = 0.25
_IF_UNLIKE = " If the two kinds then look unlike, use --range image."
_USUAL_RANGES = (0, 1), (0, 255), (0, 65535)


def with_depth(
    preprocessing: Preprocessing, manifest: Manifest, options: DataOptions
) -> tuple[Preprocessing, list[Notice]]:
    """Return the preprocessing with which to decode the images.

    What is decoded does not depend on the range. Where that has yet to be measured it is `image` here, until
    `with_measured_range` is given the final split.
    """
    if not options.rules.reads_instruments:
        return preprocessing, []
    probes = probe(manifest)
    deep: list[Image] = []
    plain: list[Image] = []
    for image, header in probes:
        is_deep = header.deep or (header.pages > 1 and preprocessing.pages == "mean")
        (deep if is_deep else plain).append(image)
    arrays = _ArrayFacts(manifest) if deep and not isinstance(deep[0], Path) else None
    if not deep or (arrays and arrays.are_bytes and not plain):
        return _of_bytes(preprocessing, options.range, arrays.white if arrays else 255), []

    measured = _range_of(evenly_chosen(deep, _IMAGES_FOR_THE_DEPTH), preprocessing)
    if measured is None:  # Decoding will name them.
        return _of_bytes(preprocessing, options.range, 255), []
    byte_range = _byte_range(measured, _range_of(evenly_chosen(plain, _IMAGES_FOR_THE_DEPTH), preprocessing))
    if options.range == "image":
        return replace(preprocessing, range="image", byte_range=(0, 255)), []
    if options.range == "dataset" and len(deep) < len(plain):
        text = "Most images have 8 bits. The deeper ones are read from {:.7g} (black) to {:.7g} (white)."
        notice = note(text.format(*byte_range)) if byte_range else warning(text.format(*measured) + _IF_UNLIKE)
        return replace(preprocessing, byte_range=byte_range or measured), [notice]
    if byte_range == (0, 255) and arrays and arrays.has_dark_image:
        byte_range = None  # or such an image would be taken for one from 0 to 1
    if not isinstance(options.range, tuple):
        return replace(preprocessing, range="image", byte_range=byte_range), []
    low, high = options.range
    if high < measured[0] or low > measured[1]:
        raise _outside(options.range, measured)
    return replace(preprocessing, range=options.range, byte_range=byte_range), []


def with_measured_range(preprocessing: Preprocessing, settled: Manifest) -> tuple[Preprocessing, Notice]:
    """Return the preprocessing with the range of some training images of every class, read at their own size."""
    train = settled.indices("train")
    by_class: dict[str, list[int]] = defaultdict(list)
    for index, stratum in zip(train.tolist(), settled.strata(train), strict=True):
        by_class[stratum].append(index)
    count = max(_LEAST_IMAGES_OF_A_CLASS, _IMAGES_FOR_THE_RANGE // len(by_class))
    classes = []
    with quiet_decoders():
        for indices in by_class.values():
            extents = []
            for image in map(settled.image, evenly_chosen(indices, count)):
                with read_picture(image, preprocessing.pages, preprocessing.channels) as picture:
                    extents.append(ranges.extent_of(preprocessing.values_of(picture, not isinstance(image, Path))))
            classes.append(extents)
    low, high = ranges.usual_range(ranges.shared_range(classes))
    text = f"All images share the range {low:.7g} (black) to {high:.7g} (white). --range chooses another."
    return replace(preprocessing, range=(low, high)), note(text)


def _of_bytes(preprocessing: Preprocessing, asked: str | Range, white: float) -> Preprocessing:
    """For 8-bit images, or for arrays that were made of them and run from 0 to `white`."""
    if asked == "dataset" or asked in _USUAL_RANGES:
        return preprocessing
    if isinstance(asked, str):
        return replace(preprocessing, range="image", byte_range=(0, white))
    low, high = asked
    if low >= white or high <= 0 or high - low > 4 * white:
        raise _outside(asked, (0, white))
    return replace(preprocessing, range=asked, byte_range=(0, white))


def _outside(asked: Range, found: Range) -> CapsulateError:
    return CapsulateError(
        "The range {:.7g},{:.7g} does not suit these images, whose values run from {:.7g} to {:.7g}. "
        "Give one within that, or --range dataset.".format(*asked, *found)
    )


def _range_of(images: Sequence[Image], preprocessing: Preprocessing) -> Range | None:
    """Return the range of the values as they are stored, or None if no image can be read."""
    pages, channels = preprocessing.pages, preprocessing.channels
    extents: list[Extent] = []
    with quiet_decoders():
        for image in images:
            with suppress(UnreadableImageError), read_picture(image, pages, channels) as picture:
                values = shown_values(picture, preprocessing.channels)
                extents.append(ranges.extent_of(ranges.without_gaps(values, picture.no_data)))
    return ranges.shared_range([extents]) if extents else None


def _byte_range(deep: Range, plain: Range | None) -> Range | None:
    """Return the deep values that match 0 and 255, or None for measurements that no 8-bit picture can stand for."""
    low, high = deep
    white = ranges.full_scale(high, may_be_fractions=True)
    if white is None or low < 0:
        return None
    if plain:
        # The two kinds show like things, so the right depth is the one at which their ranges overlap.
        def overlap(scale: float) -> float:
            start, end = plain[0] * scale / 255, plain[1] * scale / 255
            return (min(high, end) - max(low, start)) / (max(high, end) - min(low, start))

        best = max((scale for scale in ranges.FULL_SCALES if scale >= white), key=overlap)
        if overlap(best) >= _LEAST_OVERLAP:
            return 0.0, float(best)
    return (0.0, white) if white <= 255 or high - low >= white / 4 else None


class _ArrayFacts:
    """What a pass over the training arrays shows. Programs often hold bytes as floats or as 64-bit integers."""

    def __init__(self, manifest: Manifest) -> None:
        batches = _training_arrays(manifest)
        peaks = np.concatenate([batch.reshape(len(batch), -1).max(axis=1) for batch in batches])
        are_floats = all(batch.dtype.kind in "bf" for batch in batches)
        self.white = 1 if are_floats and peaks.max() <= 1 else 255
        self.has_dark_image = are_floats and self.white == 255 and bool(((peaks > 0) & (peaks < 2)).any())
        self.are_bytes = not self.has_dark_image and all(map(self._holds_bytes, batches))
        if self.are_bytes:
            span = float(peaks.max()) - min(float(batch.min()) for batch in batches)
            self.are_bytes = span * 255 / self.white >= _LEAST_SPAN_OF_BYTES

    def _holds_bytes(self, batch: NDArray[Any]) -> bool:
        if batch.dtype.kind in "iu" and batch.itemsize == 2:  # as from an instrument, whose next image may be brighter
            return False
        levels = batch.astype(np.float32) * (255 / self.white)
        return bool((np.abs(levels - levels.round().clip(0, 255)) < 1e-3).all())


def _training_arrays(manifest: Manifest) -> list[NDArray[Any]]:
    """Return views [N, H, W, C] that cover the training images which are arrays."""
    places = manifest.places[manifest.indices("train")]
    batches = []
    start = 0
    for store in manifest.stores:
        rows = places[(places >= start) & (places < start + len(store))] - start
        if isinstance(store, np.ndarray) and len(rows):
            stretch = store[rows.min() : rows.max() + 1]
            batches += np.array_split(stretch, min(len(stretch), stretch.size // _VALUES_AT_ONCE + 1))
        else:
            images = [store[row] for row in rows.tolist()]
            batches += [image[None] for image in images if isinstance(image, np.ndarray)]
        start += len(store)
    return batches
