"""A decoding plugin for pydicom, so that imagecodecs reads lossless and 12-bit JPEG, JPEG-LS and all of JPEG 2000.

The names `DECODER_DEPENDENCIES` and `is_available` are pydicom's. It tries its own plugins first.
"""

from importlib.util import find_spec
from typing import Any

_JPEG = "1.2.840.10008.1.2.4."
_CODECS = {
    f"{_JPEG}51": "jpeg8",
    f"{_JPEG}57": "jpeg8",
    f"{_JPEG}70": "jpeg8",
    f"{_JPEG}80": "jpegls",
    f"{_JPEG}81": "jpegls",
    f"{_JPEG}90": "jpeg2k",
    f"{_JPEG}91": "jpeg2k",
    f"{_JPEG}201": "jpeg2k",
    f"{_JPEG}202": "jpeg2k",
    f"{_JPEG}203": "jpeg2k",
}
DECODER_DEPENDENCIES = dict.fromkeys(_CODECS, ("imagecodecs",))


def decodes(syntax: str) -> bool:
    return syntax in _CODECS


def is_available(syntax: str) -> bool:
    return decodes(syntax) and find_spec("imagecodecs") is not None


def decode_frame(content: bytes, runner: Any) -> bytes:
    """Return one frame's samples pixel by pixel, in the colour space in which they are stored."""
    import imagecodecs

    codec = _CODECS[runner.transfer_syntax]
    if codec == "jpeg8" and runner.samples_per_pixel == 3:
        # With the same space on both sides libjpeg converts nothing, and leaves that to pydicom.
        values = imagecodecs.jpeg8_decode(content, colorspace="RGB", outcolorspace="RGB")
    else:
        values = getattr(imagecodecs, f"{codec}_decode")(content)
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("The frame has another size than its header says.")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytes(values.tobytes())
