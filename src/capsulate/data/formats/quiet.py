"""Keeping the image libraries' own warnings off the terminal."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LOGGERS = "PIL.TiffImagePlugin", "tifffile", "imagecodecs", "pydicom", "pydicom.pixels.decoders.base"

# Python's filters are global, so the first thread to enter sets them and the last one to leave restores them.
_lock = threading.Lock()
_restore = ExitStack()
_users = 0


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Drop what the libraries say. It names no file, and pydicom's may quote a header."""
    global _users
    with _lock:
        if not _users:
            _silence()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _silence() -> None:
    _restore.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"(PIL|tifffile|pydicom)\b")
    for logger in map(logging.getLogger, _LOGGERS):
        logger.addFilter(_drop)
        _restore.callback(logger.removeFilter, _drop)


def _drop(record: logging.LogRecord) -> bool:
    return False
