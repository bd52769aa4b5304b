"""From what a user gave to the reader that understands it."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from capsulate.data.notices import Notice, warning
from capsulate.data.paths import files_in, images_under
from capsulate.data.readers.arrays import read_arrays
from capsulate.data.readers.catalog import Catalog, refuse_named_columns
from capsulate.data.readers.folders import read_folder
from capsulate.data.readers.given_copy import INDEX_FILE, link_copy, read_copy, write_copy
from capsulate.data.readers.in_memory import InMemory, read_in_memory
from capsulate.data.readers.named import NAMED, read_named, true_name
from capsulate.data.readers.published import with_conventions
from capsulate.data.readers.table_file import read_table, table_suffixes
from capsulate.errors import CapsulateError
from capsulate.files import PathLike
from capsulate.options.data import GIVEN, Reading

_ARCHIVES = ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"
_KINDS = f"Give a folder with a folder per class, a .csv, .xlsx or .npz file, or one of {', '.join(NAMED)}."


def read_source(data: PathLike | InMemory, reading: Reading) -> tuple[str, Catalog]:
    """Return the `source` of a manifest, and what it holds."""
    if not isinstance(data, str | os.PathLike):
        catalog = read_in_memory(data, reading)
        return GIVEN, replace(catalog, save_copy=partial(write_copy, catalog))
    location, notices = locate(data)
    try:
        catalog = read_named(location) if location in NAMED else _read_path(Path(location), reading)
    except OSError as error:
        name = error.filename or location
        raise CapsulateError(f"Cannot read {name}: {error.strerror}. Make it readable.") from error
    if Path(location).name == GIVEN:
        return GIVEN, replace(catalog, tables=[], save_copy=partial(link_copy, Path(location)))
    if not catalog.has_table:
        refuse_named_columns(location, reading)
    return location, replace(catalog, notices=notices + catalog.notices)


def locate(source: PathLike) -> tuple[str, list[Notice]]:
    """Return a dataset's name or an absolute path. A string that is exactly a dataset's name is never a path."""
    path = os.path.expanduser(source)  # noqa: PTH111 (Path would drop the dot of ./mnist)
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists can raise)
    if isinstance(source, str) and source in NAMED:
        name, notices = true_name(source)
        if exists:
            notices.append(warning(f"{source} means the named dataset; write ./{source} for the folder of that name."))
        return name, notices
    if exists:
        return str(Path(path).resolve()), []
    for name in NAMED:
        if re.sub("[-_ ]", "", path.lower()) == name.replace("-", ""):
            return true_name(name)
    raise CapsulateError(f"There is no file, folder or dataset {path!r}. {_KINDS}")


def require_in_place(location: str) -> None:
    """Raise if what `locate` gave when a run began is no longer there."""
    if location not in NAMED and not os.path.exists(location):  # noqa: PTH110
        raise CapsulateError(f"The run's data is no longer at {location}. Give its new place with --data.")


def short_name(location: str) -> str:
    path = Path(location)
    return re.sub(r"[^\w-]+", "-", path.stem if path.is_file() else path.name)[:40].strip("-") or "data"


def _read_path(path: Path, reading: Reading) -> Catalog:
    if path.is_dir():
        return _read_folder(path, reading)
    if path.suffix.lower() in table_suffixes(reading):
        return read_table(path, reading)
    if path.suffix.lower() == ".npz":
        return read_arrays(path, reading)
    if path.suffix.lower() in _ARCHIVES:
        raise _packed(path)
    raise CapsulateError(f"{path} is of a kind that cannot be read as a dataset. {_KINDS}")


def _read_folder(folder: Path, reading: Reading) -> Catalog:
    if (folder / INDEX_FILE).is_file():
        return read_copy(folder)
    named = NAMED.get(folder.name)
    if named and named.downloads and all(download.is_in(folder) for download in named.downloads):
        return named.read(folder)
    if not any(images_under(folder)):
        if files_in(folder, (".npy",)):
            return read_arrays(folder, reading)
        if archives := files_in(folder, _ARCHIVES):
            raise _packed(archives[0])
    return with_conventions(read_folder(folder, reading))


def _packed(path: Path) -> CapsulateError:
    return CapsulateError(f"{path} is an archive. Unpack it, and give the folder or file that it holds.")
