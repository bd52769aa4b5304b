"""Writing files so that a kill or a full disk never leaves half of one."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from capsulate.errors import CapsulateError

Place = str | os.PathLike[str]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
        raise CapsulateError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact; make room or choose another place."
        ) from error


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """An object whose "format" is at most `newest`."""
    try:
        content = dict(json.loads(path.read_bytes()))
        is_newer = content["format"] > newest
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise CapsulateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    if is_newer:
        raise newer_format(path, content["format"], newest)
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


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which an apostrophe guards each text cell that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()
