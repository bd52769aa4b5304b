"""Decoding a manifest's images once, into memory or, past a share of that, into the cache."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.cache import DiskCache, Pixels, cache_folder, discard, mapped_once
from capsulate.data.decoding import decode_into
from capsulate.data.manifest import Indices, LeftOut, Manifest, Store
from capsulate.data.notices import Skipped
from capsulate.data.preprocessing import Preprocessing
from capsulate.errors import CapsulateError
from capsulate.memory import machine_memory

_SHARE_OF_MEMORY = 0.25
_BYTES_AT_ONCE = 2**26


@dataclass(frozen=True, eq=False)
class DecodedImages:
    """Images in the order of their stores, so that every seed's split finds the same cache."""

    pixels: NDArray[np.uint8]
    """[M, C, H, W], in memory or in a mapped file."""
    places: Indices
    """[M], rising: the place of each in the manifest's stores."""
    reasons: dict[int, str]
    """By row, why an image could not be read."""

    def rows(self, manifest: Manifest) -> Indices:
        """Return [N]: the row of `pixels` for each image of the manifest, or -1 for one that was not decoded."""
        rows = np.searchsorted(self.places, manifest.places)
        return np.where(np.isin(manifest.places, self.places), rows, -1)


class _Choice(NamedTuple):
    """Some rows of one store."""

    store: Store
    rows: Indices
    first: int  # its row among the decoded images


def decode_manifest(
    manifest: Manifest, indices: Indices, preprocessing: Preprocessing, purpose: str, may_be_grey: bool = False
) -> DecodedImages:
    """Decode these images of the manifest.

    Args:
        manifest: What holds the images.
        indices: Which of them to decode.
        preprocessing: Their size and channels.
        purpose: What they are for. The cache keeps one file for each source and purpose.
        may_be_grey: Whether to keep one channel, if no image has colour.
    """
    places = np.unique(manifest.places[indices])
    choices, start = [], 0
    for store in manifest.stores:
        first, last = np.searchsorted(places, [start, start + len(store)])
        if last > first:
            choices.append(_Choice(store, places[first:last] - start, int(first)))
        start += len(store)
    shape = len(places), *preprocessing.held_shape
    pixels, reasons = _decode(f"{manifest.source} {purpose}", choices, shape, preprocessing, may_be_grey)
    return DecodedImages(pixels, places, reasons)


def without_unreadable(manifest: Manifest, decoded: DecodedImages) -> tuple[Manifest, list[Skipped]]:
    """Leave out the images that could not be read, and list them, also in the manifest's `skipped`."""
    if not decoded.reasons:
        return manifest, []
    rows = decoded.rows(manifest)
    skipped = []
    for indices in manifest.parts().values():
        lost = indices[np.isin(rows[indices], list(decoded.reasons))]
        for index in lost.tolist():
            image = manifest.image(index)
            name = str(image) if isinstance(image, Path) else manifest.names[index]
            skipped.append(Skipped(name, decoded.reasons[rows[index]]))
        if len(lost) == len(indices) and not isinstance(manifest.image(lost[0]), Path):
            raise CapsulateError("No image in the array can be read. Of {}: {}.".format(*skipped[-len(lost)]))
        manifest = manifest.without(lost, LeftOut.UNREADABLE)
    return replace(manifest, skipped=(*manifest.skipped, *skipped)), skipped


def _decode(
    use: str, choices: list[_Choice], shape: tuple[int, ...], preprocessing: Preprocessing, may_be_grey: bool
) -> Pixels:
    if math.prod(shape) <= _SHARE_OF_MEMORY * machine_memory():
        images = np.empty(shape, np.uint8)
        reasons: dict[int, str] = {}
        for piece in _pieces(choices, preprocessing, images):
            reasons |= piece.reasons
        return Pixels(images[:, :1].copy() if may_be_grey and _is_grey(images) else images, reasons)
    files = _files(choices)
    if files is None:  # Arrays need no decoding, and have no date.
        mapped = mapped_once(shape, _pieces(choices, preprocessing))
        return mapped._replace(images=mapped.images[:, :1]) if may_be_grey and _is_grey(mapped.images) else mapped

    grey_shape, kind = (shape[0], 1, *shape[2:]), f"{shape[1]}-channel"
    with cache_folder() as folder:
        cache = DiskCache(folder, _digest(use, shape[2:], preprocessing.fit), _version(files))
        with cache.lock:
            if (may_be_grey or shape[1] == 1) and (found := cache.find("all-grey", grey_shape)):
                return found
            found = cache.find(kind, shape)
            if found is None:
                console.notify(f"Decoding {math.prod(shape) / 1e9:,.1f} GB of images into {folder}, once.")
                found = cache.make(kind, shape, _pieces(choices, preprocessing))
            if may_be_grey and _is_grey(found.images):
                grey = [Pixels(stretch[:, :1], found.reasons) for stretch in _stretches(found.images)]
                found = cache.make("all-grey", grey_shape, grey)
                discard(cache.path(kind))
            return found


def _pieces(
    choices: list[_Choice], preprocessing: Preprocessing, whole: NDArray[np.uint8] | None = None
) -> Iterator[Pixels]:
    """Yield one stretch after another, each decoded into its place in `whole` if there is one."""
    shape = preprocessing.held_shape
    step = _BYTES_AT_ONCE // math.prod(shape) + 1
    with console.progress("Reading images", sum(len(choice.rows) for choice in choices)) as advance:
        for store, all_rows, first in choices:
            for start in range(0, len(all_rows), step):
                rows, place = all_rows[start : start + step], first + start
                images = np.empty((len(rows), *shape), np.uint8) if whole is None else whole[place:][: len(rows)]
                reasons = decode_into(images, store, rows, preprocessing, advance)
                yield Pixels(images, {place + index: reason for index, reason in reasons.items()})


def _stretches(images: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    return np.array_split(images, 8 * images.size // _BYTES_AT_ONCE + 1)


def _is_grey(images: NDArray[np.uint8]) -> bool:
    return all((stretch == stretch[:, :1]).all() for stretch in _stretches(images))


def _files(choices: list[_Choice]) -> list[Path] | None:
    """Return the chosen files, or None if any image is an array."""
    files = []
    for store, rows, _ in choices:
        for row in rows.tolist():
            image = store[row]
            if not isinstance(image, Path):
                return None
            files.append(image)
    return files


def _version(files: list[Path]) -> str:
    digest = hashlib.sha256(PIL.__version__.encode())
    for path in files:
        digest.update(os.fsencode(path))
        with suppress(OSError):  # Decoding will name it.
            facts = path.stat()
            digest.update(f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}".encode())
    return digest.hexdigest()[:16]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
