"""From a file, a PIL image or an array to its upright pixels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.formats.base import MAX_PIXELS, TOO_LARGE, Header, Picture, UnreadableImageError
from capsulate.data.formats.opening import open_image
from capsulate.options.data import Pages

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[Any] | torch.Tensor


@contextmanager
def read_picture(source: ImageSource, pages: Pages, channels: int) -> Iterator[Picture]:
    """Yield the pixels for a model of so many channels. Few threads at once are let into the block of a huge file."""
    source = with_content_read(source)
    if isinstance(source, str | os.PathLike | bytes | Image.Image):
        with open_image(source) as file:
            yield file.read(pages)
    elif channels in (1, 3):
        values = picture_array(source)
        yield Picture(values, "alpha" if values.shape[2] in (2, 4) else "data")
    else:
        yield Picture(array_of_bands(source, channels))


def read_header(path: str | os.PathLike[str]) -> Header:
    with open_image(path) as file:
        return file.header


def with_content_read(source: Any) -> Any:
    """Return the bytes of a binary file object or of a buffer, and any other source as it is."""
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if not hasattr(source, "read"):
        return source
    try:
        content = source.read()
    except (OSError, ValueError) as error:
        raise UnreadableImageError(f"its file object cannot be read ({error}); open it with mode 'rb'") from error
    if not isinstance(content, bytes):
        raise UnreadableImageError("its file object gives text; open it with mode 'rb'")
    return content


def as_array(source: object) -> NDArray[Any]:
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    if not isinstance(source, np.ndarray):
        raise UnreadableImageError(f"it is of type {type(source).__name__}; pass a path, a PIL image or an array")
    if source.dtype.kind not in "buif":
        raise UnreadableImageError(f"it holds {source.dtype}, not numbers")
    if not source.size:
        raise UnreadableImageError(f"its shape {list(source.shape)} holds no pixels")
    return source


def channels_last(images: NDArray[Any], prefer_first: bool = False) -> NDArray[Any]:
    """Return [N, H, W], [N, H, W, C] or [N, C, H, W] as [N, H, W, C]."""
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
        is_first = front <= 4 and (prefer_first or back > 4)
    elif front == middle == back:
        is_first = prefer_first
    else:  # Two equal sides are the image's. Without them, the channels are the shorter end.
        is_first = middle != front and (middle == back or front < back)
    return images.transpose(0, 2, 3, 1) if is_first else images


def picture_array(source: object) -> NDArray[Any]:
    """Return an array or a tensor of one to four channels as [H, W, C]."""
    array: NDArray[Any] = channels_last(as_array(source)[None], prefer_first=isinstance(source, torch.Tensor))[0]
    if array.shape[2] > 4:
        raise UnreadableImageError(f"its shape has {array.shape[2]} channels, and a picture has 1 to 4")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UnreadableImageError(TOO_LARGE)
    return array


def array_of_bands(source: object, count: int) -> NDArray[Any]:
    """Return an array or a tensor that is no picture, such as one of colour and infrared, as [H, W, count]."""
    if not isinstance(source, np.ndarray | torch.Tensor) or source.ndim != 3 or count not in source.shape[::2]:
        raise UnreadableImageError(f"the model takes arrays of {count} channels, [H, W, {count}] or [{count}, H, W]")
    is_first = source.shape[0] == count and (source.shape[2] != count or isinstance(source, torch.Tensor))
    array = as_array(source)
    return array.transpose(1, 2, 0) if is_first else array


def as_rgb(images: torch.Tensor) -> torch.Tensor:
    """Return [..., channels, H, W] as [..., 3, H, W] to look at: the first three, or the last repeated."""
    return images[..., torch.arange(3).clamp_max(images.shape[-3] - 1), :, :]
