"""Which columns of a table hold the images, the labels and the splits: by a flag, a usual name, or their cells."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from capsulate.data.readers.catalog import corrects_splits, split_named
from capsulate.data.readers.marks import BLANK, YES, cell_value, mark_of
from capsulate.data.readers.sheet import NoLabelsError
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading, UnfitOptionError

# Where a table has several of these columns, the earliest name wins.
_PATH_NAMES = ("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img")
_LABEL_NAMES = ("label", "labels", "labelname", "classname", "class", "category", "target", "classid")
_SPLIT_NAMES = ("split", "subset", "set", "partition")
# These decide only where there is just one.
_LIKELY_LABELS = re.compile(
    r"dx|diagnosis|disease|findings?(labels?)?|emotion|species|breed|grade|level|tags?|classes|y"
)
_POSSIBLE_LABELS = re.compile(r"choices?|groundtruth|classification|annotation|.*(labels?|class)")
_POSSIBLE_PATHS = re.compile(r"(image|img|file|photo|picture)s?(id|name|file|filename|path|url|uri|no|number)?")
_DIGITS, _WORDS = {"0", "1", "", "false", "true"}, {"yes", "no", "y", "n", "x"}
_MOST_LISTED = 30
_MOST_MISTYPED = 0.1

Cells = dict[int, list[str]]  # by the column's place, as they are written


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def is_usual_header(cells: list[str], reading: Reading) -> bool:
    """Return whether a row names both the images and the labels, by their usual names or as the options do."""
    keys = set(map(key_of, cells)) - {""}
    paths, labels = key_of(reading.path_column or ""), key_of(reading.label_column or "")
    return not keys.isdisjoint([paths, *_PATH_NAMES]) and not keys.isdisjoint([labels, *_LABEL_NAMES])


def is_possible_header(cells: list[str], reading: Reading) -> bool:
    """Return whether a row has a heading for the images, and another."""
    keys = [key for key in map(key_of, cells) if key]
    is_asked = key_of(reading.path_column or "") in keys
    return len(keys) > 1 and (is_asked or any(key in _PATH_NAMES or _POSSIBLE_PATHS.fullmatch(key) for key in keys))


def listed(headings: Sequence[str]) -> str:
    names = ", ".join(heading[:40] or "(unnamed)" for heading in headings[:_MOST_LISTED])
    return names if len(headings) <= _MOST_LISTED else f"{names} and {len(headings) - _MOST_LISTED} more"


@dataclass
class Columns:
    title: str
    """What a message calls the table."""
    headings: list[str]
    reading: Reading

    def __post_init__(self) -> None:
        self.keys = list(map(key_of, self.headings))
        self.inferred: list[str] = []  # the choices to tell the user of

    def named(self, *names: str) -> int | None:
        """Return the column with the first of these keys that the table has."""
        name = next((name for name in names if name and name in self.keys), None)
        if name and self.keys.count(name) > 1:
            raise CapsulateError(f"{self.title} has two columns named {name}. Rename or remove one.")
        return self.keys.index(name) if name else None

    def asked(self, option: str) -> list[int]:
        """Return the columns that an option names: one, or several with commas between them."""
        text = getattr(self.reading, option)
        if not text:
            return []
        is_one = key_of(text) in self.keys or option != "label_column"
        columns = [self.named(key_of(name)) for name in ([text] if is_one else text.split(","))]
        if None in columns:
            raise UnfitOptionError(f"{self.title} has no column {text}. {self._all()}", option)
        return [column for column in columns if column is not None]

    def of_files(self, *tests: Callable[[int], bool]) -> int:
        """Return the column of images: by its name, or else by the first of the tests that any column passes."""
        column = self.named(*_PATH_NAMES)
        if column is not None:
            return column
        others = [column for column, key in enumerate(self.keys) if key not in _LABEL_NAMES]
        possible = [column for column in others if _POSSIBLE_PATHS.fullmatch(self.keys[column])]
        if not self.reading.rules.understands_tables:
            possible = []
        for test in tests:
            if found := list(filter(test, others)):
                return self._only(
                    [column for column in found if column in possible] or found, "images", "--path-column"
                )
        return self._only(possible, "images", "--path-column")

    def of_groups(self) -> int | None:
        group = self.reading.group or ""
        return None if group.lower() == "none" and self.reading.rules.finds_groups else self.named(key_of(group))

    def of_splits(self, cells: Cells) -> int | None:
        if asked := self.asked("split_column"):
            return asked[0]
        column = self.named(*_SPLIT_NAMES)
        if column is not None or not corrects_splits(self.reading):
            return column
        taken = {*self.asked("label_column"), self.named(*_LABEL_NAMES)}
        found = [column for column, own in cells.items() if column not in taken and _are_splits(Counter(own))]
        return self._only(found, "splits", "--split-column") if found else None

    def of_labels(self, cells: Cells) -> list[int]:
        """Return one column of names, or several that each say yes or no for a class."""
        if asked := self.asked("label_column"):
            return asked
        column = self.named(*_LABEL_NAMES)
        if column is not None:
            return [column]
        values = {column: set(map(cell_value, set(own))) for column, own in cells.items() if self.keys[column]}
        cells = {column: cells[column] for column, own in values.items() if any(own)}
        if not cells:
            has_splits = self.named(*_SPLIT_NAMES) is not None
            what = "gives each image a split, but no label" if has_splits else "has no labels"
            raise NoLabelsError(f"{self.title} {what}. Add a column named label.")
        likely = [column for column in cells if _LIKELY_LABELS.fullmatch(self.keys[column])]
        marked = self._marked(cells, values)
        tags = sorted(marked + self._mistyped(cells))
        are_tags = not likely and len(tags) > 1 and (self.reading.multi_label or len(tags) == len(cells))
        is_one_hot = len(marked) > 1 and self._are_one_hot([cells[column] for column in marked])
        if is_one_hot or are_tags:
            chosen = marked if is_one_hot else tags
            others = [] if is_one_hot else [column for column in cells if column not in chosen]
            unused = f", and not from {self._some(others)}, whose cells are not yes or no" if others else ""
            self.inferred.append(f"labels from the columns {self._some(chosen)}{unused}")
            return chosen
        if not likely and self.reading.rules.understands_tables:
            likely = [column for column in cells if _POSSIBLE_LABELS.fullmatch(self.keys[column])]
        varied = [column for column, own in cells.items() if 2 <= len(values[column]) <= max(2, len(own) // 2)]
        return [self._only(list(cells) if len(cells) == 1 else likely or varied, "labels", "--label-column")]

    def names_labels(self, column: int) -> bool:
        """Return whether a column's heading says that it holds labels."""
        key = self.keys[column]
        return key in _LABEL_NAMES or bool(_LIKELY_LABELS.fullmatch(key) or _POSSIBLE_LABELS.fullmatch(key))

    def _marked(self, cells: Cells, values: dict[int, set[str]]) -> list[int]:
        """Return the columns that say yes or no. Words count only if no other column could hold the labels."""
        if not self.reading.rules.understands_tables:
            return [column for column in cells if _DIGITS.issuperset(map(str.lower, values[column]))]
        marked = [column for column, own in cells.items() if None not in map(mark_of, set(own))]
        in_digits = [column for column in marked if _WORDS.isdisjoint(map(str.lower, values[column]))]
        varying = [column for column in marked if column in in_digits or len(values[column]) > 1]
        return varying if len(varying) == len(cells) else in_digits

    def _mistyped(self, cells: Cells) -> list[int]:
        """Return the columns that say yes or no in all but a few cells. Those get a message, and do not vanish."""
        if not self.reading.rules.understands_tables:
            return []
        counts = {column: Counter(filter(None, own)) for column, own in cells.items()}
        strays = {column: sum(own[cell] for cell in own if mark_of(cell) is None) for column, own in counts.items()}
        return [column for column, own in counts.items() if 0 < strays[column] <= _MOST_MISTYPED * own.total()]

    def _are_one_hot(self, columns: list[list[str]]) -> bool:
        rows = [list(map(mark_of, row)) for row in set(zip(*columns, strict=True))]
        if self.reading.rules.understands_tables:  # A row that is all blank has no label.
            rows = [row for row in rows if set(row) != {BLANK}]
        return all(row.count(YES) == 1 for row in rows)

    def _only(self, columns: list[int], what: str, flag: str) -> int:
        if len(columns) != 1:
            choice = f"could be in any of {self._some(columns)}" if columns else "are in no column that stands out"
            raise CapsulateError(f"The {what} of {self.title} {choice}. Choose with {flag}. {self._all()}")
        self.inferred.append(f"{what} from the column {self.headings[columns[0]]}")
        return columns[0]

    def _all(self) -> str:
        return f"Its columns are {listed(self.headings)}."

    def _some(self, columns: Sequence[int]) -> str:
        return listed([self.headings[column] for column in columns])


def _are_splits(counts: Counter[str]) -> bool:
    """Return whether most cells name a split, so that a mistyped one is reported and does not hide the column."""
    splits = {cell: split_named(cell) for cell in counts if cell_value(cell)}
    named = sum(counts[cell] for cell, split in splits.items() if split)
    return len(set(splits.values()) - {None}) > 1 and 2 * named > sum(counts[cell] for cell in splits)
