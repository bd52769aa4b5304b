"""From what a user typed to the reader that understands it."""

import os
import re
from pathlib import Path

from capsulate import console
from capsulate.data.catalog import Catalog
from capsulate.data.paths import files_in, images_under
from capsulate.data.readers.arrays import read_arrays
from capsulate.data.readers.delimited import TABLE_SUFFIXES
from capsulate.data.readers.folders import read_folder
from capsulate.data.readers.labels import with_settled_labels
from capsulate.data.readers.named import NAMED, read_named, true_name
from capsulate.data.readers.published import with_conventions
from capsulate.data.readers.table import read_table
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading, UnfitOptionError

_ARCHIVES = ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"
# A program that is older than these names means its own folder by them.
_LATER_NAMES = {name for name in NAMED if name.startswith(("multimnist", "affnist", "smallnorb"))}
_KINDS = f"Give a folder with a folder per class, a .csv or .npz file, or one of {', '.join(NAMED)}."


def locate(source: str | Path) -> str:
    """A dataset's name, or an absolute path. A string that is exactly a name is never a path."""
    path = os.path.expanduser(source)  # noqa: PTH111 (Path would drop the dot of ./mnist)
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists can raise)
    if source in NAMED and not (exists and source in _LATER_NAMES):
        if exists:
            console.warn(f"{source} means the named dataset; write ./{source} for the folder of that name.")
        return true_name(str(source))
    if exists:
        return str(Path(path).resolve())
    for name in NAMED:
        if re.sub("[-_ ]", "", path.lower()) == name.replace("-", ""):
            return true_name(name)
    raise CapsulateError(f"There is no file, folder or dataset {path!r}. {_KINDS}")


def require_in_place(location: str) -> None:
    """For what `locate` gave when a run began."""
    if location not in NAMED and not os.path.exists(location):  # noqa: PTH110
        raise CapsulateError(f"The run's data is no longer at {location}. Give its new place with --data.")


def short_name(location: str) -> str:
    path = Path(location)
    return re.sub(r"[^\w-]+", "-", path.stem if path.is_file() else path.name)[:40].strip("-") or "data"


def read_catalog(location: str, reading: Reading, to_train: bool = False) -> Catalog:
    try:
        catalog = read_named(location) if location in NAMED else _read_path(Path(location), reading)
    except OSError as error:
        raise CapsulateError(
            f"Cannot read {error.filename or location}: {error.strerror}. Make it readable."
        ) from error
    if not catalog.has_table and (unused := reading.named_columns):
        flag = f"--{unused[0].replace('_', '-')}"
        raise UnfitOptionError(f"{flag} names a column, and {location} has no table. Leave it out.", unused[0])
    return with_settled_labels(catalog, reading, to_train)


def _read_path(path: Path, reading: Reading) -> Catalog:
    if path.is_dir():
        named = NAMED.get(path.name)
        if named and named.downloads and all(download.is_in(path) for download in named.downloads):
            return named.read(path)
        if not any(images_under(path)):
            if files_in(path, (".npy",)):
                return read_arrays(path)
            if archives := files_in(path, _ARCHIVES):
                raise _packed(archives[0])
        return with_conventions(read_folder(path, reading))
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, reading)
    if path.suffix.lower() == ".npz":
        return read_arrays(path)
    if path.suffix.lower() in _ARCHIVES:
        raise _packed(path)
    raise CapsulateError(f"{path} is of a kind that cannot be read as a dataset. {_KINDS}")


def _packed(path: Path) -> CapsulateError:
    return CapsulateError(f"{path} is an archive. Unpack it, and give the folder or file that it holds.")
