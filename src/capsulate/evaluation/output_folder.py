"""Saving a set of files into a folder that may also hold a user's own.

A hidden record lists the checksum of each file that was saved. Only a file that still has that checksum is ever
replaced or removed.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from capsulate import console
from capsulate.errors import CapsulateError
from capsulate.evaluation.file_names import numbered_paths
from capsulate.evaluation.unrecorded_files import unrecorded_files
from capsulate.files import make_folder, write_atomically

RECORD_FILE = ".capsulate-files"
_EARLIER_FOLDER = "earlier"


def save_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Put these files in place of those that were last saved in `folder`, and return their paths."""
    make_folder(folder)
    try:
        if not (folder / RECORD_FILE).exists():
            _set_aside(folder, [path for path in unrecorded_files(folder) if not _holds(path, files.get(path.name))])
        earlier = _recorded_files(folder)
        planned = {_path_for(folder / name, content, earlier): content for name, content in files.items()}
        entries = [_entry(path, content) for path, content in planned.items()]

        # Until the last file is written the record lists both sets, so that a kill disowns no file.
        _write_record(folder, [*earlier.values(), *entries])
        for path, content in planned.items():
            write_atomically(path, content)
        for path in earlier.keys() - planned.keys():
            path.unlink()
        _write_record(folder, entries)
    except OSError as error:
        raise CapsulateError(
            f"Cannot save in {folder}: {error.strerror}. Close any program that has its files open, "
            "or choose another place."
        ) from error
    return list(planned)


def _entry(path: Path, content: bytes) -> str:
    """Return a file's line in the record, which is as `sha256sum` writes it."""
    return f"{hashlib.sha256(content).hexdigest()}  {path.name}"


def _write_record(folder: Path, entries: Iterable[str]) -> None:
    write_atomically(folder / RECORD_FILE, "".join(f"{entry}\n" for entry in entries))


def _recorded_files(folder: Path) -> dict[Path, str]:
    """Return the files that are still as they were saved, each with its line in the record."""
    record = folder / RECORD_FILE
    entries = record.read_text("utf-8", "replace").splitlines() if record.exists() else []
    names = {entry.partition("  ")[2] for entry in entries}
    listed = [path for path in folder.iterdir() if path.name in names and _is_plain_file(path)]
    present = {path: _entry(path, path.read_bytes()) for path in listed}
    return {path: entry for path, entry in present.items() if entry in entries}


def _path_for(wanted: Path, content: bytes, earlier: Mapping[Path, str]) -> Path:
    """Return the wanted path, or a numbered one if a user's file is there."""
    path = next(
        path for path in numbered_paths(wanted) if path in earlier or not os.path.lexists(path) or _holds(path, content)
    )
    if path != wanted:
        console.warn(f"{wanted} is yours, or you have changed it, so it stays as it is. The new one is {path.name}.")
    return path


def _set_aside(folder: Path, paths: list[Path]) -> None:
    """Move files into a new subfolder. Without a checksum nothing tells whether a user has edited them."""
    if not paths:
        return
    subfolder = next(path for path in numbered_paths(folder / _EARLIER_FOLDER) if not os.path.lexists(path))
    subfolder.mkdir()
    for path in paths:
        path.rename(subfolder / path.name)
    console.notify(f"The files of the earlier evaluation are now in {subfolder}.")


def _holds(path: Path, content: bytes | None) -> bool:
    if content is None or not _is_plain_file(path):
        return False
    return path.stat().st_size == len(content) and path.read_bytes() == content


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
