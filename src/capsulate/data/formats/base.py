"""What the readers of all formats share: a header, a picture, the limits, and the error for a file of no use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsulate.errors import CapsulateError
from capsulate.options.data import Pages

MAX_PIXELS = 120_000_000
MAX_PAGES = 2_000
MAX_VALUES = 500_000_000
TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} megapixels; shrink it first"
TOO_MANY_PAGES = f"it has more than {MAX_PAGES:,} pages; save the pages that you need as files of their own"
INSTALL_EXTRA = "pip install 'capsulate[instruments]'"


class UnreadableImageError(CapsulateError):
    def __init__(self, reason: str, name: str = "the image") -> None:
        super().__init__(f"Cannot read {name}: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class Header:
    """What a file says of its pixels, without decoding them. The height and width are those of the upright image."""

    height: int
    width: int
    bands: int
    """The values of one pixel of one page, with any transparency."""
    deep: bool = False
    """Whether the values are anything but unsigned bytes."""
    pages: int = 1
    is_stack: bool = False
    """Whether the file says that its pages are depths or moments, and so no channels."""

    def require_within_limits(self) -> None:
        if not self.height or not self.width:
            raise UnreadableImageError("it has no pixels")
        if self.height * self.width > MAX_PIXELS:
            raise UnreadableImageError(TOO_LARGE)
        if self.pages > MAX_PAGES:
            raise UnreadableImageError(TOO_MANY_PAGES)
        if self.values > MAX_VALUES:
            raise UnreadableImageError(
                f"its pages and bands hold more than {MAX_VALUES // 10**6} million values; shrink or split it first"
            )

    @property
    def values(self) -> int:
        return self.pages * self.height * self.width * self.bands


@dataclass(frozen=True)
class Picture:
    """The upright pixels of one image."""

    pixels: Image.Image | NDArray[Any]
    """A PIL image of at most 8 bits, or [H, W, bands] of any type of number."""
    last_band: Literal["data", "alpha", "maybe alpha"] = "data"
    """TIFF writers mark any fourth band as transparency unless told otherwise, so there the mark is only a hint."""
    is_colour: bool = False
    """Whether the file says that its first three bands are red, green and blue."""
    profile: bytes | None = None
    """The ICC profile of 8-bit pixels. Deeper ones are converted as they are read."""
    no_data: float | None = None
    """The value that marks a pixel which was not measured."""
    is_premultiplied: bool = False
    """Whether the colours have been multiplied by their opacity, if the last band is that."""

    @property
    def values(self) -> NDArray[Any]:
        """[H, W, bands]."""
        return np.atleast_3d(np.asarray(self.pixels))


class ImageFile(ABC):
    """An open file, of which only the header has been read."""

    header: Header

    @abstractmethod
    def read_page(self, page: int) -> Picture:
        """Decode one page, counted from 0."""

    def read(self, pages: Pages = "auto") -> Picture:
        """Decode the image. `pages` says how several pages become one image, and a number counts from 1."""
        count = self.header.pages
        if isinstance(pages, int):
            if pages > count:
                raise UnreadableImageError(f"it has no page {pages}, only {count}")
            return self.read_page(pages - 1)
        if count == 1 or pages == "first":
            return self.read_page(0)
        if pages == "auto":
            raise UnreadableImageError(
                f"it is a stack of {count} pages; train with --pages first, max, mean, channels or a page's number"
            )
        return _combined([self.read_page(page) for page in range(count)], pages)


def _combined(pictures: Sequence[Picture], how: Literal["channels", "max", "mean"]) -> Picture:
    first, pages = pictures[0], [picture.values for picture in pictures]
    if how == "channels":
        return Picture(np.concatenate(pages, axis=2), no_data=first.no_data)
    if len({page.shape for page in pages}) > 1:
        raise UnreadableImageError("its pages have different numbers of bands; choose one with --pages")
    stack = np.stack(pages)
    values = np.fmax.reduce(stack) if how == "max" else stack.mean(axis=0, dtype=np.float64)
    return replace(first, pixels=values)


def upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn [H, W, bands] by an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values
