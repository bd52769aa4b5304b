"""TIFF files of any depth, with any number of bands and pages."""

import math
import re
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

from capsulate.data.formats.base import (
    INSTALL_EXTRA,
    MAX_PAGES,
    TOO_MANY_PAGES,
    Header,
    ImageFile,
    Picture,
    UnreadableImageError,
    upright,
)
from capsulate.data.formats.profiles import deep_to_srgb

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_SENSOR_MOSAIC, _LINEAR_RAW = 32803, 34892
_READ_AS_STORED = _BLACK_IS_ZERO, _RGB, _PALETTE, _SENSOR_MOSAIC, _LINEAR_RAW
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2
_JPEG = 6, 7
_GDAL_NO_DATA = 42113
_MOST_BANDS_OF_AN_ARRAY = 16


def pillow_reads_all_of(image: Any) -> bool:
    """Return whether Pillow gives every value of a TIFF that it has opened. It is quick, and needs no more codecs."""
    tags, names = image.tag_v2, ExifTags.Base
    bits = max(tags.get(names.BitsPerSample, (1,)))
    is_unsigned = set(tags.get(names.SampleFormat, (1,))) == {1}
    has_all_bands = tags.get(names.SamplesPerPixel, 1) == len(image.getbands())
    is_plain_grey = bits == 16 and image.mode.startswith("I;16") and _GDAL_NO_DATA not in tags
    has_pages = image.is_animated or "\nimages=" in str(tags.get(names.ImageDescription))
    changes_colours = _PREMULTIPLIED_ALPHA in tags.get(names.ExtraSamples, ())
    return is_unsigned and has_all_bands and not has_pages and not changes_colours and (bits <= 8 or is_plain_grey)


class TiffFile(ImageFile):
    """Thumbnails, masks and the smaller levels of a pyramid are no pages."""

    def __init__(self, tiff: Any) -> None:
        """`tiff` is an open `tifffile.TiffFile`."""
        with suppress(IndexError):
            tiff.pages[MAX_PAGES]
            raise UnreadableImageError(TOO_MANY_PAGES)
        pages = [page for page in tiff.pages if not page.is_reduced and not page.is_mask] or list(tiff.pages)
        if not pages or not pages[0].dataoffsets:
            raise UnreadableImageError("it is a damaged or truncated TIFF file, in which no image can be found")
        first = self.first = pages[0]
        size = first.imagelength, first.imagewidth
        self.pages = [page for page in pages if (page.imagelength, page.imagewidth) == size]
        if first.dtype is None or first.dtype.kind not in "buif":
            raise UnreadableImageError(f"its samples of {first.bitspersample} bits are no real numbers of a known type")

        self.series, self.axes = _described_series(tiff, len(self.pages))
        self.planes: NDArray[Any] | None = None
        if self.series is None:
            lengths = {"Y": size[0], "X": size[1], "S": first.samplesperpixel, "I": len(self.pages)}
        else:
            lengths = {}
            for axis, length in zip(self.axes, self.series.shape, strict=True):
                lengths[axis] = lengths.get(axis, 1) * length
        height, width = lengths.pop("Y"), lengths.pop("X")
        self.has_named_channels = lengths.get("C", 1) > 1
        bands = lengths.pop("S", 1) * lengths.pop("C", 1)
        if self._is_colour_by_palette(first):
            bands = 3
        elif first.photometric == _CMYK and bands >= 4:
            bands -= 1
        if _orientation(first) in (5, 6, 7, 8):
            height, width = width, height
        deep = first.dtype not in (np.uint8, np.bool_) and not self._is_colour_by_palette(first)
        is_stack = lengths.get("Z", 1) * lengths.get("T", 1) > 1
        self.header = Header(height, width, bands, deep, math.prod(lengths.values()), is_stack)

    def read_page(self, page: int) -> Picture:
        source = self.first if self.series is not None else self.pages[page]
        try:
            values = self._stored_values(page)
        except (ImportError, ValueError, NotImplementedError) as error:
            if isinstance(error, ImportError) or "imagecodecs" in str(error):
                raise UnreadableImageError(f"its compression or depth needs imagecodecs; {INSTALL_EXTRA}") from error
            raise
        return self._picture(upright(values, _orientation(source)), source)

    def _stored_values(self, page: int) -> NDArray[Any]:
        """[H, W, bands]."""
        if self.series is None:
            return _as_planes(self.pages[page].asarray(maxworkers=1), self.pages[page].axes)[0]  # type: ignore[no-any-return]
        if self.planes is None:
            self.planes = _as_planes(self.series.asarray(maxworkers=1), self.axes)
        return self.planes[page]  # type: ignore[no-any-return]

    def _is_colour_by_palette(self, page: Any) -> bool:
        """ImageJ stores the false colours of its display as a palette, over values that are measurements."""
        return page.photometric == _PALETTE and page.colormap is not None and not self.first.parent.is_imagej

    def _picture(self, values: NDArray[Any], page: Any) -> Picture:
        kind, extras = page.photometric, tuple(page.extrasamples)
        if self._is_colour_by_palette(page):
            colours = page.colormap.T >> 8 if page.colormap.max() > 255 else page.colormap.T
            return Picture(colours.astype(np.uint8)[values[..., 0].astype(np.intp)], "data", True, page.iccprofile)
        white = 1 if values.dtype.kind == "f" else 2 ** int(np.max(page.bitspersample)) - 1
        if values.dtype.kind in "bu" and white < 255:
            values, white = (values.astype(np.uint16) * 255 // white).astype(np.uint8), 255
        is_rgb_from_jpeg = kind == _YCBCR and page.compression in _JPEG
        if kind == _WHITE_IS_ZERO:
            values = ~values if values.dtype.kind == "i" else white - values
        elif kind == _CMYK and values.shape[2] >= 4:
            colours = (white - values[..., :3]) * (1 - values[..., 3:4] / white)
            values = np.concatenate([colours.astype(values.dtype), values[..., 4:]], axis=2)
        elif kind not in _READ_AS_STORED and not is_rgb_from_jpeg:
            name = getattr(kind, "name", kind)
            raise UnreadableImageError(f"its colour space {name} is read only from one 8-bit page; save it as RGB")

        is_colour = kind in (_RGB, _CMYK, _YCBCR) and not self.has_named_channels
        profile = page.iccprofile if is_colour or values.shape[2] <= 2 else None
        if values.dtype != np.uint8:
            values, profile = deep_to_srgb(values, profile, white), None
        is_marked = extras in ((_PREMULTIPLIED_ALPHA,), (_ALPHA,)) and values.shape[2] in (2, 4)
        is_premultiplied = extras == (_PREMULTIPLIED_ALPHA,)
        last_band: Literal["data", "maybe alpha"] = "maybe alpha" if is_marked else "data"
        return Picture(values, last_band, is_colour, profile, _no_data(page), is_premultiplied)


def _described_series(tiff: Any, pages: int) -> tuple[Any, str]:
    """Return the array that the file's metadata describes, and its axes. Without one, pages stand for themselves."""
    if len(set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or ""))) > 1:  # tifffile would open them all.
        return None, ""
    series = tiff.series[0] if tiff.is_ome or tiff.is_imagej or tiff.is_shaped else None
    if series is None or series.kind not in ("ome", "imagej", "shaped") or not {"Y", "X"} <= set(series.axes):
        return None, ""
    if series.kind == "shaped" and len(series) < pages:  # Each page was written by a call of its own.
        return None, ""
    # Unless it is told otherwise, tifffile writes an array [H, W, bands] as H pages of W rows.
    if series.axes == "QYX" and series.shape[2] <= min(_MOST_BANDS_OF_AN_ARRAY, min(series.shape[:2]) // 2):
        return series, "YXS"
    return series, series.axes


def _as_planes(values: NDArray[Any], axes: str) -> NDArray[Any]:
    """Arrange an array with tifffile's names for its axes as [pages, H, W, bands]."""
    bands = [index for index, axis in enumerate(axes) if axis in "CS"]
    pages = [index for index, axis in enumerate(axes) if axis not in "CSYX"]
    rows, columns = axes.index("Y"), axes.index("X")
    count = math.prod(values.shape[index] for index in pages)
    arranged = values.transpose(*pages, rows, columns, *bands)
    return arranged.reshape(count, values.shape[rows], values.shape[columns], -1)


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _no_data(page: Any) -> float | None:
    try:
        return float(page.tags.valueof(_GDAL_NO_DATA))
    except (TypeError, ValueError):
        return None
