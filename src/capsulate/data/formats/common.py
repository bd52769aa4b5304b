"""The common formats, which Pillow reads. Where it would drop the low byte of a colour, another decoder does."""

from functools import cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from capsulate.data.formats.base import INSTALL_EXTRA, Header, ImageFile, Picture, UnreadableImageError, upright
from capsulate.data.formats.profiles import deep_to_srgb, to_srgb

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
_PNG_BANDS = {"LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}


class PillowFile(ImageFile):
    """Of an animation, this is the first frame. A PIL image that is passed in stays as it is."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        bands = len(image.getbands())
        if image.mode not in ("L", "LA", "RGB", "RGBA"):
            bands = 1 if image.mode.startswith(("1", "I", "F")) else 3
        self.header = Header(*upright_size(image), bands, deep=is_deep(image))

    def read_page(self, page: int) -> Picture:
        image = loaded_upright(self.image)
        if is_deep(image):
            values = np.atleast_3d(np.asarray(image))
            if zero_is_white(self.image):
                values = ~values if values.dtype.kind == "u" else 1 - values
            return Picture(values)
        profile = image.info.get("icc_profile")
        if image.mode == "CMYK":
            image, profile = to_srgb(image, profile), None
        if image.has_transparency_data:
            image = image if image.mode in ("LA", "RGBA") else image.convert("RGBA")
            is_marked_by_habit = isinstance(self.image, TiffImageFile)
            return Picture(image, "maybe alpha" if is_marked_by_habit else "alpha", image.mode == "RGBA", profile)
        image = image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")
        return Picture(image, is_colour=image.mode == "RGB", profile=profile)


class DeepColourFile(ImageFile):
    """A PNG, PPM or JPEG 2000 file with several bands of more than 8 bits."""

    def __init__(self, image: Any, stream: IO[bytes], bits: int) -> None:
        self.image, self.stream, self.bits = image, stream, bits
        bands = _PNG_BANDS[image.tile[0].args] if image.format == "PNG" else len(image.getbands())
        self.header = Header(*upright_size(image), bands, deep=True)

    def read_page(self, page: int) -> Picture:
        values = self._ppm_values() if self.image.format == "PPM" else self._decoded_values()
        values = deep_to_srgb(values, self.image.info.get("icc_profile"), 2**self.bits - 1)
        values = upright(values, _orientation(self.image) if "exif" in self.image.info else 1)
        bands = values.shape[2]
        return Picture(values, "alpha" if bands in (2, 4) else "data", is_colour=bands > 2)

    def _ppm_values(self) -> NDArray[Any]:
        shape = self.image.height, self.image.width, 3
        self.stream.seek(self.image.tile[0].offset)
        content = self.stream.read(2 * self.header.values)
        if len(content) < 2 * self.header.values:
            raise UnreadableImageError("it is truncated")
        return np.frombuffer(content, ">u2").reshape(shape).astype(np.uint16)

    def _decoded_values(self) -> NDArray[Any]:
        try:
            import imagecodecs
        except ImportError:
            raise UnreadableImageError(f"colour of more than 8 bits needs imagecodecs; {INSTALL_EXTRA}") from None
        self.stream.seek(0)
        content = self.stream.read()
        return imagecodecs.png_decode(content) if self.image.format == "PNG" else imagecodecs.jpeg2k_decode(content)


def common_file(image: Any, stream: IO[bytes], start: bytes) -> ImageFile:
    """Choose the reader for a file that Pillow has opened, and that begins with the bytes `start`."""
    bits = 8
    if image.format == "PNG" and image.tile and image.tile[0].args in _PNG_BANDS:
        bits = 16
    elif image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name == "ppm":
        bits = int(image.tile[0].args[-1]).bit_length()
    elif image.format == "JPEG2000" and len(image.getbands()) > 1 and b"ihdr" in start[:-14]:
        bits = (start[start.index(b"ihdr") + 14] & 0x7F) + 1
    return DeepColourFile(image, stream, bits) if 8 < bits <= 16 else PillowFile(image)


@cache
def pillow_formats() -> list[str]:
    return [name for name in _FORMATS if name in Image.registered_extensions().values()]


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def zero_is_white(image: Image.Image) -> bool:
    """Pillow inverts such a TIFF itself only if it has at most 8 bits."""
    return isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the height and width from the header alone."""
    # Pillow turns a TIFF itself, and would decode a whole PNG to look for EXIF data at its end.
    is_sideways = "exif" in image.info and _orientation(image) in (5, 6, 7, 8)
    return (image.width, image.height) if is_sideways else (image.height, image.width)


def loaded_upright(image: Image.Image) -> Image.Image:
    if isinstance(image, TiffImageFile):
        # Given the name, Pillow maps an uncompressed TIFF, and takes a sideways one's height for its width.
        name, image.filename = image.filename, ""
        try:
            image.load()
        finally:
            image.filename = name
    else:
        image.load()
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data raises errors of many types. A viewer shows the picture as it is stored.
        return 1
