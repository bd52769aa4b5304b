"""DICOM files, through pydicom.

A header names a patient, so no message here quotes one, nor any error of pydicom's, which might.
"""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.formats import dicom_codecs
from capsulate.data.formats.base import INSTALL_EXTRA, Header, ImageFile, Picture, UnreadableImageError
from capsulate.data.formats.profiles import deep_to_srgb
from capsulate.data.formats.quiet import quiet_decoders

SUFFIXES = ".dcm", ".dicom", ".ima"

_PREAMBLE, _SIGNATURE = 128, b"DICM"
_PIXEL_ELEMENTS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
_BYTES_READ_AT_ONCE = 2**20  # Larger elements, such as the pixels, are read only when they are needed.
_adding_codecs = threading.Lock()


def is_dicom(start: bytes) -> bool:
    """Return whether a file that begins with these bytes is DICOM."""
    return start[_PREAMBLE : _PREAMBLE + len(_SIGNATURE)] == _SIGNATURE


def lacks_extension(name: str) -> bool:
    """Scanners write names such as `IM0001`, or a UID such as `1.2.840.7`. DICOMDIR is their index, and no image."""
    _, dot, ending = name.rpartition(".")
    return (not dot or ending.isdecimal()) and name.upper() != "DICOMDIR"


def is_dicom_file(path: str | os.PathLike[str]) -> bool:
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return is_dicom(file.read(_PREAMBLE + len(_SIGNATURE)))
    return False


def patient_key(path: str | os.PathLike[str]) -> str | None:
    """Return a hash of the patient's id, from the header alone. It is None for other files, and for an empty id.

    A file with the extension of another format is not opened. A short id can be found from its hash by trying
    them all, so number the patients before you store or show them.
    """
    name = os.fspath(path).rpartition(os.sep)[2]
    if not (name.lower().endswith(SUFFIXES) or lacks_extension(name)) or not Path(path).is_file():
        return None
    # Whatever is wrong with the file, decoding it will say so.
    with suppress(Exception), quiet_decoders():
        import pydicom

        header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
        patient = str(header.get("PatientID") or "").strip()
        if patient:
            return hashlib.sha256(f"capsulate patient {patient}".encode(errors="replace")).hexdigest()[:32]
    return None


class DicomFile(ImageFile):
    """Values are in the modality's units, such as Hounsfield's, and higher is brighter. Frames are pages."""

    def __init__(self, stream: IO[bytes]) -> None:
        try:
            import pydicom
        except ImportError:
            raise UnreadableImageError(f"it is a DICOM file, which needs pydicom; {INSTALL_EXTRA}") from None
        with _failing_as("its DICOM header is damaged"):
            dataset = self.dataset = pydicom.dcmread(stream, defer_size=_BYTES_READ_AT_ONCE, force=True)
            if not any(name in dataset for name in _PIXEL_ELEMENTS):
                if "Rows" in dataset and "BitsAllocated" in dataset:
                    raise UnreadableImageError("its DICOM header describes an image, but the pixels are missing")
                raise UnreadableImageError("it is a DICOM file without an image, such as a report, a plan or an index")
            if not all(dataset.get(name) for name in ("Rows", "Columns", "BitsAllocated", "PhotometricInterpretation")):
                raise UnreadableImageError("its DICOM header does not give the size and depth of its pixels")
            if not dataset.file_meta.get("TransferSyntaxUID"):
                is_implicit, is_little_endian = dataset.original_encoding
                syntax = pydicom.uid.ExplicitVRLittleEndian if is_little_endian else pydicom.uid.ExplicitVRBigEndian
                dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian if is_implicit else syntax
            self.has_palette = dataset.PhotometricInterpretation == "PALETTE COLOR"
            frames = int(dataset.get("NumberOfFrames") or 1)
            bands = 3 if self.has_palette else int(dataset.get("SamplesPerPixel") or 1)
            self.header = Header(int(dataset.Rows), int(dataset.Columns), bands, self._is_deep(), frames, frames > 1)

    def read_page(self, page: int) -> Picture:
        from pydicom import pixels

        dataset, values = self.dataset, self._stored_values(page)
        with _failing_as("its DICOM header has a damaged rescale or lookup table"):
            if self.has_palette:
                values = pixels.apply_color_lut(values, dataset)[..., :3]
                return Picture(values if values.dtype == np.uint8 else (values >> 8).astype(np.uint8), is_colour=True)
            white = 2 ** int(dataset.get("BitsStored") or dataset.BitsAllocated) - 1
            if not self.header.deep and white < 255:
                values, white = (values.astype(np.uint16) * 255 // white).astype(np.uint8), 255
            if values.ndim == 3:
                profile = dataset.get("ICCProfile")
                if self.header.deep:
                    values, profile = deep_to_srgb(values, profile, white), None
                return Picture(values, is_colour=True, profile=profile)
            return Picture(self._grey_values(values, page, white)[..., None])

    def _grey_values(self, stored: NDArray[Any], page: int, white: int) -> NDArray[Any]:
        from pydicom.pixels import apply_modality_lut

        rescale = self._rescale(page)
        values: NDArray[Any] = stored if rescale is None else apply_modality_lut(stored, rescale)
        if self.dataset.PhotometricInterpretation != "MONOCHROME1":
            return values
        # pydicom's apply_presentation_lut mirrors about each image's own maximum, which would lose the common scale.
        if stored.dtype.kind == "f":
            return -values
        lowest = -(white + 1) // 2 if stored.dtype.kind == "i" else 0
        ends = np.array([lowest, lowest + white]).astype(stored.dtype)
        ends = ends if rescale is None else apply_modality_lut(ends, rescale)
        return (ends.sum(dtype=np.float64) - values).astype(values.dtype)  # type: ignore[no-any-return]

    def _stored_values(self, page: int) -> NDArray[Any]:
        from pydicom.pixels import pixel_array

        with _adding_codecs:
            _add_codecs()
        syntax = self.dataset.file_meta.TransferSyntaxUID
        with _failing_as(_why_undecodable(syntax)):
            values = pixel_array(self.dataset, index=page)
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def _rescale(self, page: int) -> Any:
        """Return the part of the header that rescales this frame, or None if its values stay as they are."""
        holder = self.dataset
        for name, index in ("SharedFunctionalGroupsSequence", 0), ("PerFrameFunctionalGroupsSequence", page):
            groups = self.dataset.get(name) or []
            if index < len(groups) and groups[index].get("PixelValueTransformationSequence"):
                holder = groups[index].PixelValueTransformationSequence[0]
        slope, intercept = holder.get("RescaleSlope"), holder.get("RescaleIntercept")
        is_linear = slope is not None and intercept is not None and (slope, intercept) != (1, 0)
        return holder if is_linear or holder.get("ModalityLUTSequence") else None

    def _is_deep(self) -> bool:
        if self.has_palette:
            return False
        is_rescaled = self.dataset.get("SamplesPerPixel", 1) == 1 and self._rescale(0) is not None
        return bool(self.dataset.BitsAllocated > 8 or self.dataset.get("PixelRepresentation") or is_rescaled)


def _why_undecodable(syntax: Any) -> str:
    from pydicom.pixels import get_decoder

    try:
        get_decoder(syntax)
    except NotImplementedError:
        return "its DICOM pixels are a video or in a private encoding; export them uncompressed"
    if not syntax.is_compressed:
        return "its DICOM pixels are truncated, or do not match their header"
    if dicom_codecs.decodes(syntax) and not dicom_codecs.is_available(syntax):
        return f"its compressed DICOM pixels need imagecodecs; {INSTALL_EXTRA}"
    return "its compressed DICOM pixels are damaged, or do not match their header"


@cache
def _add_codecs() -> None:
    from pydicom.pixels import get_decoder

    for syntax in dicom_codecs.DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("capsulate", (dicom_codecs.__name__, "decode_frame"))


@contextmanager
def _failing_as(reason: str) -> Iterator[None]:
    try:
        yield
    except (UnreadableImageError, MemoryError):
        raise
    except Exception:
        raise UnreadableImageError(reason) from None
