"""Decoding many images in parallel, straight into one tensor of their resized pixels."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.dataset import Skipped
from capsulate.data.pixels import ImageSource, UnreadableImageError
from capsulate.data.preprocessing import Preprocessing
from capsulate.memory import require_memory

_THREADS = os.cpu_count() or 1
_STACK_PIXELS = 2**19

# Python's filters are global, so threads that overlapped would leave each other's in force.
_warning_filters = threading.RLock()


class Decoded(NamedTuple):
    images: torch.Tensor
    """uint8 [M, *held_shape]."""
    kept: list[int]
    """For each of the M images, its position among the sources."""
    skipped: list[Skipped]


def decode_images(sources: Sequence[ImageSource] | NDArray[Any], preprocessing: Preprocessing) -> Decoded:
    """`preprocessing.apply` for every source. One that cannot be read is listed, and nothing is printed about it."""
    count, shape = len(sources), preprocessing.held_shape
    if count > 1:  # asking the system, like starting a thread, takes as long as predicting one image
        require_memory(count * math.prod(shape), f"{count:,} images", "Pass fewer at a time.")
    images = np.empty((count, *shape), np.uint8)
    with console.progress("Reading images", count) as advance:
        reasons = decode_into(images, sources, np.arange(count), preprocessing, advance)
    kept = [index for index in range(count) if index not in reasons]
    skipped = [Skipped(_name(sources[index], index), reasons[index]) for index in sorted(reasons)]
    return Decoded(torch.from_numpy(images[kept] if reasons else images), kept, skipped)


def decode_into(
    images: NDArray[np.uint8],
    sources: Sequence[ImageSource] | NDArray[Any],
    rows: NDArray[np.intp],
    preprocessing: Preprocessing,
    advance: Callable[[int], None],
) -> dict[int, str]:
    """Fill [N, *held_shape] from `rows` [N] of the sources. Returns, by place, why some are left black."""
    count, reasons = len(rows), {}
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

    with quiet_pillow():
        if count > step:
            _on_threads(decode, range(0, count, step), advance)
        elif count:
            advance(decode(0))
    return reasons


def _on_threads(decode: Callable[[int], int], starts: range, advance: Callable[[int], None]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for done in pool.map(decode, starts):
                advance(done)
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Pillow's warnings name no file, and concern metadata, or sizes for which this package has its own limit."""
    with _warning_filters, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _name(source: object, index: int) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {index}"
