"""Decoding a source's chosen images once, into memory or, past a share of that, into the cache."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.cache import DiskCache, Held, cache_folder, discard, mapped_once
from capsulate.data.catalog import Part, SplitName
from capsulate.data.dataset import Skipped
from capsulate.data.decoding import decode_into
from capsulate.data.preprocessing import Preprocessing
from capsulate.errors import CapsulateError
from capsulate.memory import machine_memory

_SHARE_OF_MEMORY = 0.25
_BYTES_AT_ONCE = 2**26


class _Choice(NamedTuple):
    """Of one list of files or one array. In its own order, so that every seed's split finds the same cache."""

    images: list[Path] | NDArray[Any]
    rows: NDArray[np.intp]
    first: int  # its place among the held images


def hold(
    location: str, parts: Mapping[SplitName, Part], preprocessing: Preprocessing, may_be_grey: bool = False
) -> tuple[dict[SplitName, Part], list[Skipped]]:
    """The parts with their readable images alone, now as rows of one array [M, *held_shape]; and the others.

    With `may_be_grey` that array has one channel, if no image has colour.
    """
    choices: dict[int, _Choice] = {}
    count = 0
    for key, images in {id(part.images): part.images for part in parts.values()}.items():
        rows = np.unique(np.concatenate([part.rows for part in parts.values() if part.images is images]))
        choices[key], count = _Choice(images, rows, count), count + len(rows)
    use = f"{location} to train" if "train" in parts else f"{location} {list(parts)}"
    held = _decoded(use, list(choices.values()), (count, *preprocessing.held_shape), preprocessing, may_be_grey)

    readable, skipped = {}, []
    for split, part in parts.items():
        choice = choices[id(part.images)]
        places = choice.first + np.searchsorted(choice.rows, part.rows)
        is_lost, is_array = np.isin(places, list(held.reasons)), isinstance(part.images, np.ndarray)
        lost = [
            Skipped(part.names[i] if is_array else str(part.images[part.rows[i]]), held.reasons[places[i]])
            for i in np.flatnonzero(is_lost)
        ]
        if is_array and lost and is_lost.all():
            raise CapsulateError(f"No image in the array can be read. Of {lost[0].name}: {lost[0].reason}.")
        readable[split] = replace(part, images=held.images, rows=places).take(~is_lost)
        skipped += lost
    return readable, skipped


def _decoded(
    use: str, choices: list[_Choice], shape: tuple[int, ...], preprocessing: Preprocessing, may_be_grey: bool
) -> Held:
    if math.prod(shape) <= _SHARE_OF_MEMORY * machine_memory():
        images = np.empty(shape, np.uint8)
        reasons = dict(each for piece in _pieces(choices, preprocessing, images) for each in piece.reasons.items())
        return Held(images[:, :1].copy() if may_be_grey and _is_grey(images) else images, reasons)
    if any(isinstance(choice.images, np.ndarray) for choice in choices):  # which need no decoding, and have no date
        held = mapped_once(shape, _pieces(choices, preprocessing))
        return held._replace(images=held.images[:, :1]) if may_be_grey and _is_grey(held.images) else held

    grey, kind = (shape[0], 1, *shape[2:]), f"{shape[1]}-channel"
    source = _digest(use, shape[2:], preprocessing.fit)
    with cache_folder() as folder, (shelf := DiskCache(folder, source, _version(choices))).lock:
        if (may_be_grey or shape[1] == 1) and (found := shelf.find("all-grey", grey)):
            return found
        if not (found := shelf.find(kind, shape)):
            console.notify(f"Decoding {math.prod(shape) / 1e9:,.1f} GB of images into {folder}, once.")
            found = shelf.make(kind, shape, _pieces(choices, preprocessing))
        if may_be_grey and _is_grey(found.images):
            found = shelf.make(
                "all-grey", grey, [Held(each[:, :1], found.reasons) for each in _stretches(found.images)]
            )
            discard(shelf.path(kind))
        return found


def _pieces(
    choices: list[_Choice], preprocessing: Preprocessing, whole: NDArray[np.uint8] | None = None
) -> Iterator[Held]:
    """One stretch after another, each decoded into its place in `whole` if there is one."""
    shape = preprocessing.held_shape
    step = _BYTES_AT_ONCE // math.prod(shape) + 1
    with console.progress("Reading images", sum(len(choice.rows) for choice in choices)) as advance:
        for sources, all_rows, first in choices:
            for start in range(0, len(all_rows), step):
                rows, place = all_rows[start : start + step], first + start
                images = np.empty((len(rows), *shape), np.uint8) if whole is None else whole[place:][: len(rows)]
                reasons = decode_into(images, sources, rows, preprocessing, advance)
                yield Held(images, {place + index: reason for index, reason in reasons.items()})


def _stretches(images: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    return np.array_split(images, 8 * images.size // _BYTES_AT_ONCE + 1)


def _is_grey(images: NDArray[np.uint8]) -> bool:
    return all((each == each[:, :1]).all() for each in _stretches(images))


def _version(choices: list[_Choice]) -> str:
    digest = hashlib.sha256(PIL.__version__.encode())
    for path in (choice.images[row] for choice in choices for row in choice.rows.tolist()):
        digest.update(os.fsencode(path))
        with suppress(OSError):  # decoding will name it
            facts = path.stat()
            digest.update(f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}".encode())
    return digest.hexdigest()[:16]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
