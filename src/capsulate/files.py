"""Writing files so that a kill or a full disk never leaves half of one."""

import csv
import hashlib
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from capsulate.errors import CapsulateError

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_SCANNED_BYTES_A_SECOND = 1e7


def patiently(action: Callable[[], Result], seconds: float = 5) -> Result:
    """Return the result of a file operation, which is tried again for about this long while it is denied.

    On Windows, a virus scanner or an indexer opens each new file for a moment, and nobody can rename it meanwhile.
    """
    waited, pause = 0.0, 0.01
    while waited < seconds:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
        waited += pause
        pause = min(2 * pause, 0.25)
    return action()


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        # The wait is short for a small file, which a user may keep open in a spreadsheet through many epochs.
        patiently(lambda: partial.replace(path), seconds=1 + len(content) / _SCANNED_BYTES_A_SECOND)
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


def lock_for(path: Path) -> BaseFileLock:
    """Return a lock that is kept in the file `path`, whose folder must exist.

    Some network file systems have no locks. The lock is then kept among this machine's temporary files. That excludes
    only this machine's processes, but a job that is killed leaves nothing in the way of one on another machine.
    """
    if _has_locks(path.parent):
        return FileLock(path)
    digest = hashlib.sha256(os.fsencode(path.resolve()) + os.fsencode(Path.home())).hexdigest()
    local = Path(tempfile.gettempdir(), f"capsulate-{digest[:32]}.lock")
    return FileLock(local) if _has_locks(local.parent) else SoftFileLock(local)


def _has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system lets go of the lock when its process dies."""
    try:
        lock = lock_for(folder / ".lock")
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
