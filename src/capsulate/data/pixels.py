"""From a file, a PIL image or an array to the upright 8-bit picture that a viewer shows."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from capsulate.errors import CapsulateError

ImageSource: TypeAlias = str | os.PathLike[str] | Image.Image | NDArray[Any] | torch.Tensor

MAX_PIXELS = 120_000_000
# Pillow knows more formats, but reads some, such as EPS, by running another program on the file.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} megapixels; shrink it first"
_LARGE_PIXELS = 16_000_000
# Peak memory must not grow with the number of cores.
_large_images = threading.Semaphore(2)


class UnreadableImageError(CapsulateError):
    def __init__(self, reason: str, name: str = "the image") -> None:
        super().__init__(f"Cannot read {name}: {reason}.")
        self.reason = reason


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """Yield the picture in mode L or RGB. A PIL image that is passed in stays as it is."""
    with _header(source) as image:
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImageError(_TOO_LARGE)
        if not image.width or not image.height:
            raise UnreadableImageError("it has no pixels")
        with _large_images if image.width * image.height > _LARGE_PIXELS else nullcontext():
            _load(image)
            turn = _TURNS.get(_orientation(image))
            yield _plain(image) if turn is None else _plain(image).transpose(turn)


def upright_size(path: Path) -> tuple[int, int]:
    """Height and width, from the header alone."""
    with _header(path) as image:
        # Pillow turns a TIFF itself, and would decode a whole PNG to look for EXIF data at its end.
        sideways = "exif" in image.info and _orientation(image) in (5, 6, 7, 8)
        return (image.width, image.height) if sideways else (image.height, image.width)


def channels_last(images: NDArray[Any], prefer_first: bool = False) -> NDArray[Any]:
    """[N, H, W], [N, H, W, C] or [N, C, H, W] as [N, H, W, C]."""
    if images.dtype.kind not in "buif":
        raise UnreadableImageError(f"it holds {images.dtype}, not numbers")
    if images.ndim not in (3, 4) or not all(images.shape[1:]):
        raise UnreadableImageError(
            f"an image has the shape {list(images.shape[1:])}, not [H, W], [H, W, C] or [C, H, W]"
        )
    if images.ndim == 3:
        return images[..., None]
    _, front, middle, back = images.shape
    if min(front, back) <= 4:
        first = front <= 4 and (prefer_first or back > 4)
    else:  # two equal sides are the image's. Without them, the channels are the shorter end.
        first = prefer_first if front == middle == back else middle != front and (middle == back or front < back)
    return images.transpose(0, 2, 3, 1) if first else images


def bands_of(source: ImageSource, count: int) -> list[Image.Image]:
    """Each channel of an array that is no picture, such as colour and infrared, in mode L."""
    if not isinstance(source, np.ndarray | torch.Tensor) or source.ndim != 3 or count not in source.shape[::2]:
        raise UnreadableImageError(f"the model takes arrays of {count} channels, [H, W, {count}] or [{count}, H, W]")
    first = source.shape[0] == count and (source.shape[2] != count or isinstance(source, torch.Tensor))
    array = as_array(source)
    return list(map(Image.fromarray, _eight_bit(array if first else array.transpose(2, 0, 1))))


def as_rgb(images: torch.Tensor) -> torch.Tensor:
    """[..., channels, H, W] as [..., 3, H, W] to look at: the first three, or the last repeated."""
    return images[..., torch.arange(3).clamp_max(images.shape[-3] - 1), :, :]


def _load(image: Image.Image) -> None:
    if not isinstance(image, TiffImageFile):
        image.load()
        return
    # Given the name, Pillow maps an uncompressed TIFF, and takes a sideways one's height for its width.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # of many types. A viewer shows such a picture as it is stored.
        return 1


@cache
def _formats() -> list[str]:
    return [name for name in _FORMATS if name in Image.registered_extensions().values()]


@contextmanager
def _header(source: ImageSource) -> Iterator[Image.Image]:
    """Yield the image, perhaps not decoded yet, and name any failure to decode it."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    try:
        if name is None:
            yield source if isinstance(source, Image.Image) else _from_array(source)
        elif not Path(name).is_file():
            raise UnreadableImageError("there is no such file")
        else:
            with Image.open(name, formats=_formats()) as image:
                yield image
    # Pillow's decoders raise errors of many types on damaged files.
    except Exception as error:
        raise UnreadableImageError(_reason(error), name or "the image") from error


def _reason(error: Exception) -> str:
    if isinstance(error, UnreadableImageError):
        return error.reason
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, damaged or no image of a supported format; save it as JPEG or PNG"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"it cannot be decoded ({error or type(error).__name__})"


def as_array(source: object) -> NDArray[Any]:
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    if not isinstance(source, np.ndarray):
        raise UnreadableImageError(f"it is of type {type(source).__name__}; pass a path, a PIL image or an array")
    if source.dtype.kind not in "buif":
        raise UnreadableImageError(f"it holds {source.dtype}, not numbers")
    if not source.size:
        raise UnreadableImageError(f"its shape {list(source.shape)} holds no pixels")
    return source


def _from_array(source: object) -> Image.Image:
    array = channels_last(as_array(source)[None], prefer_first=isinstance(source, torch.Tensor))[0]
    if array.shape[2] > 4:
        raise UnreadableImageError(f"its shape has {array.shape[2]} channels, and a picture has 1 to 4")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UnreadableImageError(_TOO_LARGE)
    return Image.fromarray(_eight_bit(array[..., 0] if array.shape[2] == 1 else array))


def _eight_bit(values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    fractions = values.dtype.kind in "bf"
    if fractions and not 0 <= low <= high < np.inf:
        raise UnreadableImageError(
            f"its values run from {low:.3g} to {high:.3g}; pass pixels from 0 to 1 or 0 to 255, not standardised ones"
        )
    # Resampling can leave values a little above 1.
    if fractions and high < 2:
        black, white = 0.0, 1.0
    elif low >= 0 and high <= 255:
        black, white = 0.0, 255.0
    elif low == high or (low >= 0 and high < 2**16 and high - low >= 2**14):
        black, white = 0.0, 65535.0
    else:
        # Cameras and scanners fill a small part of 16 bits, which would leave a few dark levels.
        black, white = low, high
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _plain(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow inverts such a TIFF only if it has at most 8 bits.
        white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        levels = _eight_bit(np.asarray(image))
        return Image.fromarray(255 - levels if white_is_zero else levels)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
