"""Breaking a class name into lines that fit a picture."""

import re
from collections.abc import Callable

from capsulate.console import printable

_LONGEST_NAME = 255  # No folder's name is longer.


def wrapped(text: str, width: float, width_of: Callable[[str], float]) -> list[str]:
    """Return the lines of `text`. They break after a space or a separator, and inside a word only if it is too wide."""
    pieces: list[str] = []
    for word in re.split(r"(?<=[ _/-])", text):
        pieces += [word] if width_of(word) <= width else list(word)
    lines = [""]
    for piece in pieces:
        if lines[-1] and width_of((lines[-1] + piece).rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def shown_name(name: str) -> str:
    """Return a class name as a picture shows it. Only one of hundreds of characters loses its middle."""
    name = printable(name)
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[:half]}…{name[-half:]}"
