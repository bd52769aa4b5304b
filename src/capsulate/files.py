"""Writing files so that a kill or a full disk never leaves half of one."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from capsulate.errors import CapsulateError

PathLike = str | os.PathLike[str]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        remedy = "close any program that has it open" if isinstance(error, PermissionError) else "make room"
        raise CapsulateError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact; {remedy} or choose another place."
        ) from error


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CapsulateError(f"Cannot make {folder}: {error.strerror}. Choose another --out.") from error


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, newest: int, shape: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return a JSON object whose "format" is at most `newest`. `shape` gives the keys that it must have, with types."""
    try:
        content = dict(json.loads(path.read_bytes()))
        is_newer = content["format"] > newest
    except (OSError, KeyError, ValueError, TypeError, RecursionError) as error:
        raise CapsulateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    if is_newer:
        raise newer_format(path, content["format"], newest)
    for key, kind in shape.items():
        if key not in content or not isinstance(content[key], kind):
            raise CapsulateError(
                f"{path} is damaged: its {key} is missing or of the wrong kind. Restore it from a copy."
            )
    return content


def newer_format(path: Path, found: int, newest: int) -> CapsulateError:
    return CapsulateError(
        f"{path} has the newer format {found}, and this version of Capsulate reads up to {newest}. Upgrade Capsulate."
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system lets go of the lock when its process dies."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise CapsulateError(f"Another process is writing {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise CapsulateError(f"Cannot write in {folder}: {error.strerror}. Choose another place.") from error
    try:
        yield
    finally:
        lock.release()


def guarded(cell: object) -> object:
    """Return the cell with an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    lines = []
    for row in rows:
        # The writer quotes only the line ends that it uses itself, so it keeps both of its own until here.
        line = io.StringIO()
        csv.writer(line).writerow(map(guarded, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)
