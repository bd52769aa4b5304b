"""Progress and notices on standard error, with users' text kept as text."""

import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_PLAIN_LINES = 15
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: object) -> str:
    """`text` on one line, with everything that a terminal would obey or choke on spelled out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def notify(message: str) -> None:
    _stderr.print("\n".join(map(printable, message.split("\n"))))


def warn(message: str) -> None:
    notify(f"warning: {message}")


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    """Hide progress and notices, as every process but the leader should."""
    before = _stderr.quiet
    _stderr.quiet = before or silent
    try:
        yield
    finally:
        _stderr.quiet = before


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(steps)`, which moves a bar on a terminal and prints an occasional line elsewhere."""
    description = printable(description)
    if sys.stderr.isatty() and not _stderr.quiet:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeRemainingColumn(), console=_stderr, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total, completed=done)
            yield lambda steps: bar.advance(task, steps)
        return

    started = printed = time.monotonic()
    done_before = done

    def advance(steps: int) -> None:
        nonlocal done, printed
        done += steps
        now = time.monotonic()
        if now - printed >= _SECONDS_BETWEEN_PLAIN_LINES and done_before < done < total:
            printed = now
            left = (now - started) * (total - done) / (done - done_before)
            notify(f"{description}: {done}/{total}, {duration(left)} left")

    yield advance
