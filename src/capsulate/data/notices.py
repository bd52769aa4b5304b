"""What reading data has to tell the user. Each step returns its notices as values, and one function prints them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from capsulate import console

_MOST_OF_ONE_KIND = 3


class Skipped(NamedTuple):
    """A file, a folder or a table's row that is not used."""

    name: str
    reason: str


class Notice(NamedTuple):
    level: Literal["note", "warning"]
    text: str
    kind: str = ""
    """What notices that differ only in their subject have in common. Many of one kind are counted."""


def note(text: str) -> Notice:
    return Notice("note", text)


def warning(text: str, kind: str = "") -> Notice:
    return Notice("warning", text, kind)


def warnings_of(skipped: Iterable[Skipped]) -> list[Notice]:
    """Return a warning for each. Reasons that differ only in numbers or in a detail in brackets are of one kind."""
    return [
        warning(f"Skipped {console.printable(name)}: {reason}.", kind=re.sub(r"\(.*\)|\d+", "", reason))
        for name, reason in skipped
    ]


def counted(notices: Iterable[Notice]) -> list[Notice]:
    """Return the notices without repeats, and with many of one kind replaced by the first and their count."""
    by_kind: dict[str, list[Notice]] = defaultdict(list)
    for notice in dict.fromkeys(notices):
        by_kind[notice.kind or notice.text].append(notice)
    result = []
    for alike in by_kind.values():
        if len(alike) <= _MOST_OF_ONE_KIND:
            result += alike
        else:
            first = alike[0]
            result.append(first._replace(text=f"{first.text} The same goes for {len(alike) - 1:,} more."))
    return result


def announce(notices: Iterable[Notice]) -> None:
    """Print notices on standard error, counting those of one kind."""
    for notice in counted(notices):
        if notice.level == "warning":
            console.warn(notice.text)
        else:
            console.notify(notice.text)
