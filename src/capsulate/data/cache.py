"""Decoded images on disk, for data that would crowd memory.

A file holds the pixels, then JSON on the images that could not be read, and then the CRC-32 of both.
"""

import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import platformdirs
from numpy.typing import NDArray

from capsulate.errors import CapsulateError
from capsulate.files import lock_for, patiently

Shape = tuple[int, ...]

_CHECKSUM_BYTES = 4
_BYTES_AT_ONCE = 2**20
_REMEDY = "Make room, name another folder in CAPSULATE_CACHE, or use a smaller --size, --color grey or --limit."


class Pixels(NamedTuple):
    images: NDArray[Any]  # [M, *held_shape]
    reasons: dict[int, str]  # for those that could not be read


@contextmanager
def cache_folder() -> Iterator[Path]:
    """Yield the folder, which exists. A failure to write there gets a message."""
    chosen = os.environ.get("CAPSULATE_CACHE") or platformdirs.user_cache_path("capsulate") / "decoded"
    folder = Path(chosen).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise CapsulateError(f"Cannot keep the images in {folder}: {error.strerror}. {_REMEDY}") from error


def require_disk(folder: Path, shape: Shape, dtype: np.dtype[Any]) -> None:
    needed, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise CapsulateError(
            f"{shape[0]:,} images of {'×'.join(map(str, shape[1:]))} would need about {needed / 1e9:,.1f} GB of disk "
            f"space, and {folder} has {free / 1e9:,.1f} GB. {_REMEDY}"
        )


def mapped_once(shape: Shape, dtype: np.dtype[Any], pieces: Iterable[Pixels]) -> Pixels:
    """Return the pieces in a file that goes with the process."""
    with cache_folder() as folder, tempfile.TemporaryFile(dir=folder) as file:
        require_disk(folder, shape, dtype)
        _write(file, pieces)
        return _mapped(file, shape, dtype)


class DiskCache:
    """The files of one source, of which only those of its present `version` are of use."""

    def __init__(self, folder: Path, source: str, version: str, dtype: np.dtype[Any]) -> None:
        self.folder, self.source, self.version, self.dtype = folder, source, version, dtype
        self.lock = lock_for(folder / f"{source}.lock")

    def path(self, kind: str) -> Path:
        return self.folder / f"{self.source}-{self.version}-{kind}.images"

    def find(self, kind: str, shape: Shape) -> Pixels | None:
        """Return a file's images, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError), patiently(lambda: self.path(kind).open("rb")) as file:
            if _is_intact(file):
                return _mapped(file, shape, self.dtype)
        return None

    def make(self, kind: str, shape: Shape, pieces: Iterable[Pixels]) -> Pixels:
        """Write a file, which gets its name only when it is whole."""
        for old in self.folder.glob(f"{self.source}-*"):
            if not (old.name.startswith(f"{self.source}-{self.version}-") and old.suffix == ".images"):
                discard(old)
        require_disk(self.folder, shape, self.dtype)
        partial = self.path(kind).with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                _write(file, pieces)
                os.fsync(file.fileno())
            patiently(lambda: partial.replace(self.path(kind)), seconds=60)
        finally:
            discard(partial)
        with patiently(lambda: self.path(kind).open("rb")) as file:
            return _mapped(file, shape, self.dtype)


def discard(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is still mapped
        path.unlink()


def _write(file: IO[bytes], pieces: Iterable[Pixels]) -> None:
    """Write without a map, through which a full disk would be a signal and no error."""
    reasons: dict[int, str] = {}
    checksum = 0
    for piece in pieces:
        pixels = np.ascontiguousarray(piece.images).data
        file.write(pixels)
        checksum = zlib.crc32(pixels, checksum)
        reasons |= piece.reasons
    text = json.dumps(list(reasons.items())).encode()
    file.write(text + zlib.crc32(text, checksum).to_bytes(_CHECKSUM_BYTES))
    file.flush()


def _is_intact(file: IO[bytes]) -> bool:
    size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
    checksum = 0
    for start in range(0, size, _BYTES_AT_ONCE):
        checksum = zlib.crc32(file.read(min(_BYTES_AT_ONCE, size - start)), checksum)
    return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)


def _mapped(file: IO[bytes], shape: Shape, dtype: np.dtype[Any]) -> Pixels:
    file.seek(math.prod(shape) * dtype.itemsize)
    reasons = dict(json.loads(file.read()[:-_CHECKSUM_BYTES]))
    return Pixels(np.memmap(file, dtype, "r", shape=shape), reasons)
