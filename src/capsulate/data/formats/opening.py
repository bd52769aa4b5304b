"""Opening a file with the reader that its first bytes call for, and naming the cause when that fails."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from PIL import Image, UnidentifiedImageError

from capsulate.data.formats import dicom, tiff
from capsulate.data.formats.base import TOO_LARGE, ImageFile, UnreadableImageError
from capsulate.data.formats.common import PillowFile, common_file, pillow_formats
from capsulate.data.formats.quiet import quiet_decoders

_START = 256
_LARGE_VALUES = 48_000_000
# Peak memory must not grow with the number of cores.
_large_images = threading.Semaphore(2)

_CONVERT = "save it as JPEG, PNG or TIFF"
_OTHER_CONTENTS = {
    (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1"): f"it is HEIC, which is no supported format; {_CONVERT}",
    (b"\xff\x0a", b"JXL "): f"it is JPEG XL, which is no supported format; {_CONVERT}",
    (b"8BPS",): f"it is a Photoshop file, which is no supported format; {_CONVERT}",
    (b"%PDF", b"%!PS"): f"it is PDF or PostScript, which is no supported format; {_CONVERT}",
    (b"<svg", b"<?xml"): f"it is SVG or other XML, which is no supported format; {_CONVERT}",
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<HTML"): "it is a web page, as a failed download leaves; fetch it again",
    (b"version https://git-lfs",): "it is only a pointer of Git LFS; run git lfs pull",
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8"): "its header is damaged or truncated",
}


@contextmanager
def open_image(source: str | os.PathLike[str] | bytes | Image.Image) -> Iterator[ImageFile]:
    """Open a file, its content or a PIL image. Any failure within the block becomes an `UnreadableImageError`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with naming_failures(name), ExitStack() as resources:
        if isinstance(source, Image.Image):
            file: ImageFile = PillowFile(source)
        elif isinstance(source, bytes):
            file = _reader(io.BytesIO(source), "", resources)
        elif os.path.isfile(source):  # noqa: PTH113 (a Path for each image is slow)
            stream = resources.enter_context(open(source, "rb"))  # noqa: PTH123
            file = _reader(stream, name or "", resources)
        else:
            raise UnreadableImageError("there is no such file")
        file.header.require_within_limits()
        if file.header.values > _LARGE_VALUES:
            resources.enter_context(_large_images)
        yield file


@contextmanager
def naming_failures(name: str | None) -> Iterator[None]:
    try:
        yield
    except UnreadableImageError as error:
        raise UnreadableImageError(error.reason, name or "the image") from None
    except Exception as error:  # The decoders raise errors of many types on damaged files.
        raise UnreadableImageError(_reason(error), name or "the image") from error


def _reader(stream: IO[bytes], name: str, resources: ExitStack) -> ImageFile:
    start = stream.read(_START)
    stream.seek(0)
    # The preamble of a DICOM file may be that of a TIFF, and an old one begins with its first element.
    if dicom.is_dicom(start) or (
        start[:2] in (b"\2\0", b"\x08\0", b"\0\x08") and name.lower().endswith(dicom.SUFFIXES)
    ):
        resources.enter_context(quiet_decoders())
        return dicom.DicomFile(stream)
    if start.startswith(tiff.SIGNATURES):
        resources.enter_context(quiet_decoders())
        return _tiff_reader(stream, resources)
    try:
        return common_file(Image.open(stream, formats=pillow_formats()), stream, start)
    except UnidentifiedImageError:
        raise UnreadableImageError(_what_it_is(start)) from None


def _tiff_reader(stream: IO[bytes], resources: ExitStack) -> ImageFile:
    with suppress(Exception):  # Pillow refuses many a valid TIFF, with errors of many types.
        image = Image.open(stream, formats=["TIFF"])
        if tiff.pillow_reads_all_of(image):
            return PillowFile(image)
    import tifffile

    stream.seek(0)
    return tiff.TiffFile(resources.enter_context(tifffile.TiffFile(stream)))


def _what_it_is(start: bytes) -> str:
    if not start:
        return "it is empty"
    for signatures, reason in _OTHER_CONTENTS.items():
        if start.lstrip().startswith(signatures) or start[4:].startswith(signatures):
            return reason
    return f"it is damaged or no image of a supported format; {_CONVERT}"


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, damaged or no image of a supported format; save it as JPEG or PNG"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"it cannot be decoded ({error or type(error).__name__})"
