"""Decoding many images in parallel, straight into one tensor of their resized pixels."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from capsulate import console
from capsulate.data import format2_pixels
from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.formats.quiet import quiet_decoders
from capsulate.data.notices import Skipped
from capsulate.data.pixels import ImageSource, read_picture
from capsulate.data.preprocessing import Preprocessing
from capsulate.memory import require_memory
from capsulate.options.rules import ReadingRules

_THREADS = os.cpu_count() or 1
_STACK_PIXELS = 2**19


class Decoded(NamedTuple):
    images: torch.Tensor
    """[M, *held_shape], of the preprocessing's type."""
    kept: list[int]
    """For each of the M images, its position among the sources."""
    skipped: list[Skipped]


def decode_images(sources: Sequence[ImageSource] | NDArray[Any], preprocessing: Preprocessing) -> Decoded:
    """Apply the preprocessing to every source. One that cannot be read is listed, and nothing is printed about it."""
    count, shape = len(sources), preprocessing.held_shape
    if count > 1:  # asking the system, like starting a thread, takes as long as predicting one image
        require_memory(
            count * math.prod(shape) * preprocessing.dtype.itemsize, f"{count:,} images", "Pass fewer at a time."
        )
    images = np.empty((count, *shape), preprocessing.dtype)
    with console.progress("Reading images", count) as advance:
        reasons = decode_into(images, sources, np.arange(count), preprocessing, advance)
    kept = [index for index in range(count) if index not in reasons]
    skipped = [Skipped(_name(sources[index], index), reasons[index]) for index in sorted(reasons)]
    return Decoded(torch.from_numpy(images[kept] if reasons else images), kept, skipped)


def decode_into(
    images: NDArray[Any],
    sources: Sequence[ImageSource] | NDArray[Any],
    rows: NDArray[np.intp],
    preprocessing: Preprocessing,
    advance: Callable[[int], None],
) -> dict[int, str]:
    """Fill [N, *held_shape] from `rows` [N] of the sources. Return, by place, why some are left black."""
    count = len(rows)
    reasons = {}
    stack = sources if isinstance(sources, np.ndarray) and preprocessing.can_stack(sources) else None
    if stack is None:
        step = min(32, count // (16 * _THREADS) + 1)
    else:
        step = _STACK_PIXELS // max(stack.shape[1] * stack.shape[2], images.shape[2] * images.shape[3]) + 1

    def decode(start: int) -> int:
        chosen = rows[start : start + step]
        if stack is not None:
            images[start : start + step] = preprocessing.apply_to_stack(stack[chosen])
            return len(chosen)
        for place, row in enumerate(chosen.tolist(), start):
            try:
                images[place] = preprocessing.apply(sources[row]).numpy()
            except UnreadableImageError as error:
                images[place], reasons[place] = 0, error.reason
        return len(chosen)

    with quiet_decoders():
        if count > step:
            _on_threads(decode, range(0, count, step), advance)
        elif count:
            advance(decode(0))
    return reasons


def is_readable(path: Path, rules: ReadingRules) -> bool:
    """Return whether a file can be decoded, whatever its depth, bands and pages."""
    reading = read_picture(path, "first", 3) if rules.reads_instruments else format2_pixels.opened(path)
    try:
        with quiet_decoders(), reading:
            return True
    except UnreadableImageError:
        return False


def _on_threads(decode: Callable[[int], int], starts: range, advance: Callable[[int], None]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for done in pool.map(decode, starts):
                advance(done)
        finally:
            pool.shutdown(cancel_futures=True)


def _name(source: object, index: int) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {index}"
