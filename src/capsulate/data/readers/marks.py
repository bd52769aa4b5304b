"""How people and programs spell things in a label: no label at all, a number, and yes, no or uncertain."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import Label
from capsulate.data.readers.catalog import class_name

YES, NO, UNCERTAIN, BLANK = 1, 0, -1, 2  # What a cell says of one class.
MINUS_ONE = 3  # It is uncertain beside 0 and 1, and no beside 1 alone.

_MISSING_CELL = re.compile(r"|(?i:#?n/a)|NaN|NULL|#[A-Z/0]+[!?]")
_COMPUTED_NUMBER = re.compile(r"-?[0-9]{1,15}(\.0+|(\.[0-9]+)?[eE]\+[0-9]{2})")
_NUMBER = re.compile(r"[-+]?([0-9]{1,30}([.,][0-9]{0,30})?|\.[0-9]{1,30})")
_NEVER_A_CLASS = re.compile(r"nan|NAN|<NA>|NaT|\\N|#NV|(?i:n\.a\.)")
_SAYS_UNLABELLED = re.compile(r"_*(no|not|un|non|without)[-_ ]?label(s|l?ed)?([-_ ]?(images|data))?_*", re.IGNORECASE)
_MISSING_AMONG_NUMBERS = {"na", "nan", "none", "null", "nil", "missing"}
_PUNCTUATION = re.compile(r"[-?._\u2013\u2014]{1,3}")
_NEGATIVE_MARK = re.compile(r"-(1|9{1,4})")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
# A typographer's minus, and the full-width signs and digits of an East Asian keyboard.
_TYPED_DIGITS = {0x2212: "-"} | {0xFEE0 + ord(sign): sign for sign in "+-.0123456789"}
_CELL_MARKS = {
    "": BLANK,
    "-1": MINUS_ONE,
    **dict.fromkeys(["1", "true", "yes", "y", "x", "+1"], YES),
    **dict.fromkeys(["0", "false", "no", "n"], NO),
    **dict.fromkeys(["?", "u", "uncertain", "unsure", "unknown", "na", "n/a", "#n/a", "nan", "null"], UNCERTAIN),
}


class Labels(NamedTuple):
    """The fields of a manifest, for some images."""

    labels: list[Label | None]
    uncertain: list[tuple[str, ...]] | None = None


def cell_value(text: str) -> str:
    """Return a table's cell as it is meant: empty where a program marked it as missing, and 5 where one wrote 5.0."""
    if _COMPUTED_NUMBER.fullmatch(text) and float(text).is_integer():
        return f"{float(text):.0f}"
    return "" if _MISSING_CELL.fullmatch(text) else class_name(text)


def mark_of(cell: str) -> int | None:
    """Return what a cell in the column of one class says, or None if it is no such mark."""
    text = cell.lower()
    return _CELL_MARKS.get(text if text in _CELL_MARKS else plain_number(text) or cell_value(cell) or "?")


def labels_of_marks(marks: NDArray[np.int8], classes: Sequence[str]) -> Labels:
    """Return a tuple of classes for each row of marks [N, classes]. A row that is all uncertain has no label."""
    has_zero = np.isin(marks, (NO, BLANK)).any()
    marks = np.where(marks == MINUS_ONE, UNCERTAIN if has_zero else NO, marks)
    distinct, positions = np.unique(marks, axis=0, return_inverse=True)

    def named(mark: int) -> list[tuple[str, ...]]:
        names = [tuple(classes[column] for column in np.flatnonzero(row == mark).tolist()) for row in distinct]
        return [names[position] for position in positions.ravel().tolist()]

    uncertain = named(UNCERTAIN)
    labels = [None if len(doubts) == marks.shape[1] else own for own, doubts in zip(named(YES), uncertain, strict=True)]
    return Labels(list(labels), uncertain if any(uncertain) else None)


def tidy(name: str) -> str:
    """Return a name without spaces at its ends, and with one plain space between its words."""
    return " ".join(name.translate(_INVISIBLE).split())


def plain_number(name: str) -> str | None:
    """Return the shortest spelling of a number such as 01, +1 or 1.0, and None for a name that is no number."""
    name = name.translate(_TYPED_DIGITS)
    if not _NUMBER.fullmatch(name) or re.search(r",[0-9]{3}$", name):  # 1,000 might be a thousand.
        return None
    digits = f"{Decimal(name.replace(',', '.')):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def marks_for_no_label(names: Collection[str]) -> set[str]:
    """Return those of a dataset's labels that mean that an image has none. Most do so only beside certain others.

    `NA` is a mark among numbers, and may be a class among words. -1 is a class beside 1 alone, or beside -2.
    """
    marks = {name for name in names if _MISSING_CELL.fullmatch(name) or _NEVER_A_CLASS.fullmatch(name)}
    unlabelled = {name for name in names if says_unlabelled(name)}
    punctuation = {name for name in names if _PUNCTUATION.fullmatch(name)}
    words = {name for name in names if name.lower() in _MISSING_AMONG_NUMBERS}
    negative = {name for name in names if _NEGATIVE_MARK.fullmatch(plain_number(name) or "")}
    others = set(names) - marks - unlabelled - punctuation - words - negative
    numbers = {plain_number(name) for name in others}
    if len(others) < 2:
        return marks
    if not any("label" in name.lower() for name in others):  # Beside crooked_label, no_label is a kind of bottle.
        marks |= unlabelled
    if None not in numbers:
        marks |= words
    if None not in numbers or all(len(name) > 1 for name in others):  # Among single characters, ? is one more.
        marks |= punctuation
    if not any(number and number.startswith("-") for number in numbers):
        marks |= negative
    return marks


def says_unlabelled(name: str) -> bool:
    return bool(_SAYS_UNLABELLED.fullmatch(name))
