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

_THREADS = min(8, os.cpu_count() or 1)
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
    reasons: dict[int, str] = {}
    stack = sources if isinstance(sources, np.ndarray) and preprocessing.can_stack(sources) else None
    if stack is None:
        step = min(32, count // (16 * _THREADS) + 1)
    else:
        step = _STACK_PIXELS // max(stack.shape[1] * stack.shape[2], shape[1] * shape[2]) + 1

    def decode(start: int) -> int:
        stop = min(start + step, count)
        if stack is not None:
            images[start:stop] = preprocessing.apply_to_stack(stack[start:stop])
            return stop - start
        for index in range(start, stop):
            try:
                images[index] = preprocessing.apply(sources[index]).numpy()
            except UnreadableImageError as error:
                reasons[index] = error.reason
        return stop - start

    with quiet_pillow():
        if count > step:
            _on_threads(decode, range(0, count, step))
        elif count:
            decode(0)

    kept = [index for index in range(count) if index not in reasons]
    # Gaps are closed in place, as indexing would hold every image twice.
    for position in range(min(reasons, default=count), len(kept)):
        images[position] = images[kept[position]]
    skipped = [Skipped(_name(sources[index], index), reasons[index]) for index in sorted(reasons)]
    return Decoded(torch.from_numpy(images[: len(kept)]), kept, skipped)


def _on_threads(decode: Callable[[int], int], starts: range) -> None:
    with ThreadPoolExecutor(_THREADS) as pool, console.progress("Reading images", starts.stop) as advance:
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
