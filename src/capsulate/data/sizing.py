"""Choosing the preprocessing that suits the data, where the user has not."""

import math
import statistics
from contextlib import suppress
from pathlib import Path

import numpy as np

from capsulate.data.decoding import quiet_pillow
from capsulate.data.manifest import Manifest
from capsulate.data.notices import Notice, note
from capsulate.data.pixels import UnreadableImageError, upright_size
from capsulate.data.preprocessing import Preprocessing
from capsulate.options.data import DataOptions

_PROBED_FILES = 200
_LARGEST_NATIVE_SIDE = 64
USUAL_SIDE = 44
_NEARLY_SQUARE = 1.2
_LONGEST_ASPECT = 4


def choose_preprocessing(
    manifest: Manifest, options: DataOptions, min_side: int, side: int = USUAL_SIDE
) -> Preprocessing:
    """Return what `options` ask for, and what suits the training images where they leave it open.

    Files of unknown colour get 3 channels here, since only decoding them all shows whether they are grey.
    """
    return explain_preprocessing(manifest, options, min_side, side)[0]


def explain_preprocessing(
    manifest: Manifest, options: DataOptions, min_side: int, side: int = USUAL_SIDE
) -> tuple[Preprocessing, list[Notice]]:
    """Return the result of `choose_preprocessing`, and what there is to say of it."""
    usual = manifest.usual
    notices = []
    if options.size:
        height, width = options.size
    else:
        size = (usual.height, usual.width) if usual else _suitable_size(_sizes(manifest), side)
        least = max(min(size), min_side)
        height, width = (length * least // min(size) for length in size)
        if least > min(size):
            text = f"The network cannot read {size[0]}×{size[1]}, so the images are enlarged to {height}×{width}."
            notices.append(note(text))
    channels = {"auto": source_channels(manifest), "grey": 1, "rgb": 3}[options.color]
    fit = options.fit or (usual.fit if usual else "stretch")
    return Preprocessing(height, width, channels, fit, options.margin), notices


def source_channels(manifest: Manifest) -> int:
    """Return the channels of a known dataset or of one array of training images. Anything else counts as 3."""
    if manifest.usual:
        return manifest.usual.channels
    store = manifest.stores[0]
    return int(store.shape[3]) if isinstance(store, np.ndarray) else 3


def typical_side(manifest: Manifest) -> float:
    """Return the side of a square with the median training image's area."""
    return math.sqrt(statistics.median([height * width for height, width in _sizes(manifest)] or [0]))


def _sizes(manifest: Manifest) -> list[tuple[int, int]]:
    """Return the height and width of some training images, from all over the split."""
    train = manifest.indices("train")
    sizes = []
    with quiet_pillow():
        for index in train[:: len(train) // _PROBED_FILES + 1].tolist():
            image = manifest.image(index)
            with suppress(UnreadableImageError):  # Decoding will name it.
                sizes.append(upright_size(image) if isinstance(image, Path) else (image.shape[0], image.shape[1]))
    return sizes


def _suitable_size(sizes: list[tuple[int, int]], side: int) -> tuple[int, int]:
    if not sizes:
        return side, side
    commonest = statistics.mode(sizes)
    if max(commonest) <= _LARGEST_NATIVE_SIDE and sizes.count(commonest) >= 0.9 * len(sizes):
        return commonest
    # With quartiles, a mix of portraits and landscapes comes out square.
    low, middle, high = np.quantile([width / height for height, width in sizes], (0.25, 0.5, 0.75))
    aspect = middle if low > _NEARLY_SQUARE or high < 1 / _NEARLY_SQUARE else 1
    stretch = math.sqrt(min(max(aspect, 1 / _LONGEST_ASPECT), _LONGEST_ASPECT))
    return 4 * round(side / stretch / 4), 4 * round(side * stretch / 4)
