"""Converting colours from an embedded ICC profile to sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.formats.base import INSTALL_EXTRA, UnreadableImageError

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

# The many versions of the sRGB profile differ from each other by rounding.
_LEVELS_OF_ROUNDING = 2
_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def changes_colours(profile: bytes | None) -> bool:
    """Return whether the profile is valid, and another than sRGB."""
    return bool(profile) and _transform(profile) is not None


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an image of mode L, RGB or CMYK. As in a viewer, a damaged or unfitting profile is ignored."""
    transform = _transform(profile) if profile else None
    if transform is None:
        return image
    if transform.input_mode == "L" and image.mode in ("L", "RGB"):
        return transform.apply(image.convert("L")).convert(image.mode)
    return transform.apply(image) if transform.input_mode == image.mode else image


def deep_to_srgb(values: NDArray[Any], profile: bytes | None, white: float) -> NDArray[Any]:
    """Convert the first three bands of [H, W, bands], in which `white` is full brightness, at their own depth."""
    if not profile or values.shape[2] < 3 or _mode(profile) != "RGB" or not changes_colours(profile):
        return values
    try:
        import imagecodecs
    except ImportError:
        raise UnreadableImageError(f"its colour profile needs imagecodecs at this depth; {INSTALL_EXTRA}") from None
    fractions = np.ascontiguousarray(values[..., :3] / np.float32(white), np.float32)
    colours = imagecodecs.cms_transform(fractions, profile, imagecodecs.cms_profile("srgb"), colorspace="rgb")
    converted = values.copy()
    if values.dtype.kind == "f":
        converted[..., :3] = colours.clip(0, None) * white
    else:
        converted[..., :3] = (colours.clip(0, 1).astype(np.float64) * white).round()
    return converted


def _mode(profile: bytes) -> str | None:
    return _MODES.get(profile[16:20])


@lru_cache(maxsize=64)
def _transform(profile: bytes) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    mode = _mode(profile)
    if mode is None:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(64, 64, 3)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe)).astype(int) - np.asarray(probe.convert("RGB"))
    # One channel of a saturated colour can be off by more, since the curve of sRGB is steep near black.
    return transform if np.quantile(np.abs(change), 0.95) > _LEVELS_OF_ROUNDING else None
