"""Reading images as models and runs of formats 1 and 2 did, which must not change.

Pillow alone reads a file, so only its first page counts and its profile is ignored. Each image is brought to bytes by
its own values.
"""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.formats import common
from capsulate.data.formats.base import Header, UnreadableImageError
from capsulate.data.formats.opening import naming_failures
from capsulate.data.pixels import ImageSource, array_of_bands, picture_array, with_content_read

_LARGE_PIXELS = 16_000_000
# Peak memory must not grow with the number of cores.
_large_images = threading.Semaphore(2)


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """Yield the upright picture in mode L or RGB. A PIL image that is passed in stays as it is."""
    with _undecoded(with_content_read(source)) as image:
        Header(image.height, image.width, 1).require_within_limits()
        with _large_images if image.width * image.height > _LARGE_PIXELS else nullcontext():
            yield _plain(common.loaded_upright(image), common.zero_is_white(image))


def upright_size(path: Path) -> tuple[int, int]:
    """Return the height and width from the header alone."""
    with _undecoded(path) as image:
        return common.upright_size(image)


def bands_of(source: ImageSource, count: int) -> list[Image.Image]:
    """Return each channel of an array that is no picture, in mode L."""
    return list(map(Image.fromarray, _eight_bit(array_of_bands(source, count).transpose(2, 0, 1))))


@contextmanager
def _undecoded(source: ImageSource) -> Iterator[Image.Image]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with naming_failures(name):
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, bytes):
            yield Image.open(io.BytesIO(source), formats=common.pillow_formats())
        elif name is None:
            array = picture_array(source)
            yield Image.fromarray(_eight_bit(array[..., 0] if array.shape[2] == 1 else array))
        elif not Path(name).is_file():
            raise UnreadableImageError("there is no such file")
        else:
            with Image.open(name, formats=common.pillow_formats()) as image:
                yield image


def _eight_bit(values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    fractions = values.dtype.kind in "bf"
    if fractions and not 0 <= low <= high < np.inf:
        raise UnreadableImageError(
            f"its values run from {low:.3g} to {high:.3g}; pass pixels from 0 to 1 or 0 to 255, not standardised ones"
        )
    if fractions and high < 2:
        black, white = 0.0, 1.0
    elif low >= 0 and high <= 255:
        black, white = 0.0, 255.0
    elif low == high or (low >= 0 and high < 2**16 and high - low >= 2**14):
        black, white = 0.0, 65535.0
    else:
        black, white = low, high
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _plain(image: Image.Image, zero_is_white: bool) -> Image.Image:
    if common.is_deep(image):
        levels = _eight_bit(np.asarray(image))
        return Image.fromarray(255 - levels if zero_is_white else levels)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
