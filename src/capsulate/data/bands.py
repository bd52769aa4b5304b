"""Which bands of a picture are the model's channels, and which one is transparency."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.formats.base import Picture, UnreadableImageError
from capsulate.data.formats.profiles import changes_colours, to_srgb
from capsulate.data.ranges import full_scale

_NEARLY_OPAQUE = 0.98  # Tools that cut out an object often stop short of 255.


def is_transparency(picture: Picture) -> bool:
    """Return whether the last of two or four bands looks like transparency, and not like infrared or a stain."""
    values = picture.values
    if values.shape[2] not in (2, 4):
        return False
    band = values[..., -1]
    is_surely_marked = picture.last_band == "alpha" and band.dtype.kind == "u"
    opaque = band >= _NEARLY_OPAQUE * (np.iinfo(band.dtype).max if is_surely_marked else _opaque_value(band))
    if picture.last_band == "data":
        return bool((band == _opaque_value(band)).all())
    if band.min() == band.max():
        return True
    is_mostly_a_mask = np.mean(opaque | (band == 0)) >= 0.5
    if picture.last_band == "alpha":
        return bool(opaque.any() or is_mostly_a_mask)
    return bool(opaque.any() and is_mostly_a_mask)


def for_channels(picture: Picture, channels: int) -> Image.Image | NDArray[Any]:
    """Return the pixels that a model of so many channels takes, with transparent parts on white.

    For a model of one or three channels the result has one or three bands, whichever the picture has.
    """
    pixels = picture.pixels
    bands = len(pixels.getbands()) if isinstance(pixels, Image.Image) else pixels.shape[2]
    if bands == channels or {bands, channels} == {1, 3}:
        return pixels
    if channels not in (1, 3):
        raise UnreadableImageError(f"the model takes files or arrays of {channels} channels, and it has {bands}")
    if picture.last_band == "alpha" or is_transparency(picture):
        return _on_white(picture)
    if picture.is_colour:
        return picture.values[..., :3]
    raise UnreadableImageError(f"it has {bands} channels that are no colours, and the model takes {channels}")


def shown_values(picture: Picture, channels: int) -> NDArray[Any]:
    """Return `for_channels` as [H, W, bands] of the picture's own type, with its colours in sRGB."""
    values = np.atleast_3d(np.asarray(for_channels(picture, channels)))
    if values.dtype == np.uint8 and values.shape[2] in (1, 3) and changes_colours(picture.profile):
        return np.atleast_3d(np.asarray(to_srgb(as_image(values), picture.profile)))
    return values


def as_image(levels: NDArray[np.uint8]) -> Image.Image:
    """Return [H, W, 1 or 3] in mode L or RGB."""
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _opaque_value(alpha: NDArray[Any]) -> float:
    return full_scale(float(alpha.max()), alpha.dtype.kind in "bf") or float(alpha.max())


def _on_white(picture: Picture) -> Image.Image | NDArray[Any]:
    values = picture.values
    if values.dtype == np.uint8 and not picture.is_premultiplied:
        image = Image.fromarray(values).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    white = _opaque_value(values[..., -1])
    colours, opacity = values[..., :-1], values[..., -1:] / np.float32(white)
    blended = (colours if picture.is_premultiplied else colours * opacity) + white * (1 - opacity)
    return (blended if values.dtype.kind == "f" else blended.round().clip(None, white)).astype(values.dtype)  # type: ignore[no-any-return]
