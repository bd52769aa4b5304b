"""Progress and notices on standard error, with users' text kept as text."""

import shlex
import sys
import time
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_PLAIN_LINES = 15
_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}

_silent = ContextVar("silent", default=False)
_warns_in_python = ContextVar("warns_in_python", default=False)
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: object) -> str:
    """`text` on one line, with everything that a terminal would obey or choke on spelled out."""
    if str(text).isprintable():
        return str(text)
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in _UNPRINTABLE or unicodedata.bidirectional(c) in _REORDERING else c
        for c in str(text)
    )


def quoted(path: object) -> str:
    """For a command that the user may paste. cmd.exe knows only double quotes."""
    return f'"{path}"' if sys.platform == "win32" else shlex.quote(str(path))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def notify(message: str) -> None:
    if not _silent.get():
        _stderr.print("\n".join(map(printable, message.split("\n"))))


def warn(message: str) -> None:
    if _warns_in_python.get():
        warnings.warn(message, stacklevel=2)
    else:
        notify(f"warning: {message}")


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    """Hide this thread's progress and notices."""
    warns_in_python = _warns_in_python.get() and not silent
    with _with_value(_silent, _silent.get() or silent), _with_value(_warns_in_python, warns_in_python):
        yield


@contextmanager
def only_python_warnings() -> Iterator[None]:
    """Hide this thread's progress and notices, and pass its warnings to Python's `warnings`."""
    is_heard = not _silent.get()
    with silenced(), _with_value(_warns_in_python, is_heard):
        yield


@contextmanager
def _with_value(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def progress(description: str, total: int | Callable[[], int], done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(steps)`, which moves a bar on a terminal and prints an occasional line elsewhere.

    A `total` that is a function is asked again at each advance.
    """
    description, whole = printable(description), total if callable(total) else lambda: total
    if whole() > 1 and sys.stderr.isatty() and not _silent.get():
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeRemainingColumn(), console=_stderr, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=whole(), completed=done)
            yield lambda steps: bar.update(task, advance=steps, total=whole())
        return

    started = printed = time.monotonic()
    done_before = done

    def advance(steps: int) -> None:
        nonlocal done, printed
        done += steps
        now = time.monotonic()
        if now - printed >= _SECONDS_BETWEEN_PLAIN_LINES and done_before < done < whole():
            printed = now
            left = (now - started) * (whole() - done) / (done - done_before)
            notify(f"{description}: {done}/{whole()}, {duration(left)} left")

    yield advance
