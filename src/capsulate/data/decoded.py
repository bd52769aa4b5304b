"""Decoding a manifest's images once, into memory or, past a share of that, into the cache."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.cache import DiskCache, Pixels, cache_folder, discard, mapped_once
from capsulate.data.decoding import decode_into
from capsulate.data.manifest import Indices, LeftOut, Manifest, Store
from capsulate.data.notices import Skipped
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.probing import evenly_chosen
from capsulate.data.ranges import extent_of, shared_range
from capsulate.errors import CapsulateError
from capsulate.memory import machine_memory

_SHARE_OF_MEMORY = 0.25
_BYTES_AT_ONCE = 2**26
_IMAGES_FOR_A_BYTE_VIEW = 256
_DECODERS = "capsulate", "pillow", "tifffile", "imagecodecs", "pydicom"


@dataclass(frozen=True, eq=False)
class DecodedImages:
    """Images in the order of their stores, so that every seed's split finds the same cache."""

    pixels: NDArray[Any]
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


def as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Return decoded [M, C, H, W] in bytes, to compare images with each other. No network sees these.

    Deep images get a range from these pixels alone, so that `--range` has no say in which of them are duplicates.
    """
    if pixels.dtype == np.uint8:
        return pixels
    sample = evenly_chosen(range(len(pixels)), _IMAGES_FOR_A_BYTE_VIEW)
    extents = [extent_of(pixels[row].transpose(1, 2, 0)) for row in sample if pixels[row].any()]
    low, high = shared_range([extents]) if extents else (0, 1)
    stretches = (((stretch - low) * (255 / (high - low))).round().clip(0, 255) for stretch in _stretches(pixels))
    pieces = (Pixels(stretch.astype(np.uint8), {}) for stretch in stretches)
    if isinstance(pixels, np.memmap):
        return mapped_once(pixels.shape, np.dtype(np.uint8), pieces).images
    return np.concatenate([piece.images for piece in pieces])


def _decode(
    use: str, choices: list[_Choice], shape: tuple[int, ...], preprocessing: Preprocessing, may_be_grey: bool
) -> Pixels:
    size = math.prod(shape) * preprocessing.dtype.itemsize
    if size <= _SHARE_OF_MEMORY * machine_memory():
        images = np.empty(shape, preprocessing.dtype)
        reasons: dict[int, str] = {}
        for piece in _pieces(choices, preprocessing, images):
            reasons |= piece.reasons
        return Pixels(images[:, :1].copy() if may_be_grey and _is_grey(images) else images, reasons)
    files = _files(choices)
    if files is None:  # Arrays need no decoding, and have no date.
        mapped = mapped_once(shape, preprocessing.dtype, _pieces(choices, preprocessing))
        return mapped._replace(images=mapped.images[:, :1]) if may_be_grey and _is_grey(mapped.images) else mapped

    grey_shape, kind = (shape[0], 1, *shape[2:]), f"{shape[1]}-channel"
    with cache_folder() as folder:
        cache = DiskCache(folder, _cache_key(use, preprocessing), _version(files), preprocessing.dtype)
        with cache.lock:
            if (may_be_grey or shape[1] == 1) and (found := cache.find("all-grey", grey_shape)):
                return found
            found = cache.find(kind, shape)
            if found is None:
                console.notify(f"Decoding {size / 1e9:,.1f} GB of images into {folder}, once.")
                found = cache.make(kind, shape, _pieces(choices, preprocessing))
            if may_be_grey and _is_grey(found.images):
                grey = [Pixels(stretch[:, :1], found.reasons) for stretch in _stretches(found.images)]
                found = cache.make("all-grey", grey_shape, grey)
                discard(cache.path(kind))
            return found


def _pieces(
    choices: list[_Choice], preprocessing: Preprocessing, whole: NDArray[Any] | None = None
) -> Iterator[Pixels]:
    """Yield one stretch after another, each decoded into its place in `whole` if there is one."""
    shape = preprocessing.held_shape
    step = _BYTES_AT_ONCE // (math.prod(shape) * preprocessing.dtype.itemsize) + 1
    with console.progress("Reading images", sum(len(choice.rows) for choice in choices)) as advance:
        for store, all_rows, first in choices:
            for start in range(0, len(all_rows), step):
                rows, place = all_rows[start : start + step], first + start
                if whole is None:
                    images = np.empty((len(rows), *shape), preprocessing.dtype)
                else:
                    images = whole[place : place + len(rows)]
                reasons = decode_into(images, store, rows, preprocessing, advance)
                yield Pixels(images, {place + index: reason for index, reason in reasons.items()})


def _stretches(images: NDArray[Any]) -> list[NDArray[Any]]:
    return np.array_split(images, 8 * images.nbytes // _BYTES_AT_ONCE + 1)


def _is_grey(images: NDArray[Any]) -> bool:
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
    digest = hashlib.sha256()
    for package in _DECODERS:
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{package} {metadata.version(package)}".encode())
    for path in files:
        digest.update(os.fsencode(path))
        with suppress(OSError):  # Decoding will name it.
            facts = path.stat()
            digest.update(f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}".encode())
    return digest.hexdigest()[:16]


def _cache_key(use: str, preprocessing: Preprocessing) -> str:
    """Digest all that changes decoded pixels. The range acts later, and the channels are in a file's own name."""
    settings = preprocessing.to_dict() | {"range": preprocessing.is_deep, "channels": None}
    return hashlib.sha256(ascii((use, settings)).encode()).hexdigest()[:16]
