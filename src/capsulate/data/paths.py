"""Finding image files, in the order in which people count."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from capsulate.data.formats import dicom
from capsulate.errors import CapsulateError

_READABLE = "avif bmp dcm dicom gif ima jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
# These count as images so that they are named as unreadable, and do not vanish without a word.
_UNREADABLE = "heic heif jxl psd svg"
_SUFFIXES = tuple(f".{suffix}" for suffix in f"{_READABLE} {_UNREADABLE}".split())
_JUNK = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_NUMBER = re.compile(r"([0-9]{1,100})")


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Return a key that sorts `2` before `10` and `apple` before `Banana`."""
    pieces = _NUMBER.split(text.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], text


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def was_listed_by_format_2(name: str) -> bool:
    return is_image_name(name) and not name.lower().endswith((".dicom", ".ima"))


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the subfolders and the image files directly in `folder`."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name.lower() not in _JUNK]
        entries.sort(key=lambda entry: natural_key(entry.name))
        folders = [folder / entry.name for entry in entries if entry.is_dir()]
        return folders, [folder / entry.name for entry in entries if _is_image(entry)]
    except OSError as error:
        raise CapsulateError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from error


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Only a file without an extension is opened to tell, and ordinary folders have none."""
    if is_image_name(entry.name):
        return not entry.is_dir()
    return dicom.lacks_extension(entry.name) and dicom.is_dicom_file(entry.path)


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files with these endings that lie directly in `folder` and are not hidden."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(suffixes) and not name.startswith("."))  # noqa: PTH208 (a Path for each image is slow)
    return [folder / name for name in sorted(names) if (folder / name).is_file()]


def images_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every image at any depth. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if not any(ancestor.is_relative_to(real) for ancestor in ancestors):
        folders, images = list_folder(folder)
        yield from images
        for subfolder in folders:
            yield from images_under(subfolder, (*ancestors, real))


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """Return files as given, whether they exist or not, and in each folder's place the images under it."""
    found: list[Path] = []
    for path in map(Path, paths):
        found += images_under(path) if os.path.isdir(path) else [path]  # noqa: PTH112 (Path.is_dir can raise)
    return found
