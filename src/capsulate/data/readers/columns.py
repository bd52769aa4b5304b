"""Which columns of a table hold the images, the labels and the splits: by a flag, a usual name, or their cells."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from capsulate.data.readers.catalog import split_named
from capsulate.data.readers.delimited import NoLabelsError
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading, UnfitOptionError

# Where a table has several of these columns, the earliest name wins.
PATH_NAMES = ("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img")
LABEL_NAMES = ("label", "labels", "labelname", "classname", "class", "category", "target", "classid")
SPLIT_NAMES = ("split", "subset", "set", "partition")
# These decide only where there is just one.
_LIKELY_LABELS = re.compile(
    r"dx|diagnosis|disease|findings?(labels?)?|emotion|species|breed|grade|level|tags?|classes|y"
)
_MOST_LISTED = 30

Cells = dict[int, list[str]]  # by the column's place


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


@dataclass
class Columns:
    file: Path
    headings: list[str]
    reading: Reading

    def __post_init__(self) -> None:
        self.keys = list(map(key_of, self.headings))
        self.inferred: list[str] = []  # the choices to tell the user of

    def named(self, *names: str) -> int | None:
        name = next((name for name in names if name and name in self.keys), None)
        if name and self.keys.count(name) > 1:
            raise CapsulateError(f"{self.file} has two columns named {name}. Rename or remove one.")
        return self.keys.index(name) if name else None

    def asked(self, option: str) -> list[int]:
        """The columns that an option names: one, or several with commas between them."""
        if not (text := getattr(self.reading, option)):
            return []
        is_one = key_of(text) in self.keys or option != "label_column"
        columns = [self.named(key_of(name)) for name in ([text] if is_one else text.split(","))]
        if None in columns:
            raise UnfitOptionError(f"{self.file} has no column {text}. {self._listed()}", option)
        return [column for column in columns if column is not None]

    def of_files(self, names_files: Callable[[int], bool]) -> int:
        if (column := self.named(*PATH_NAMES)) is not None:
            return column
        found = [column for column, key in enumerate(self.keys) if key not in LABEL_NAMES and names_files(column)]
        return self._only(found, "images", "--path-column")

    def of_splits(self, cells: Cells) -> int | None:
        if asked := self.asked("split_column"):
            return asked[0]
        if (column := self.named(*SPLIT_NAMES)) is not None or self.reading.as_is:
            return column
        taken = {*self.asked("label_column"), self.named(*LABEL_NAMES)}
        found = [column for column, each in cells.items() if column not in taken and _are_splits(Counter(each))]
        return self._only(found, "splits", "--split-column") if found else None

    def of_labels(self, cells: Cells) -> list[int]:
        """One column of names, or several of 0 and 1."""
        if asked := self.asked("label_column"):
            return asked
        if (column := self.named(*LABEL_NAMES)) is not None:
            return [column]
        cells = {column: each for column, each in cells.items() if self.keys[column] and any(each)}
        if not cells:
            what = "gives each image a split, but no label" if len(self.keys) > 1 else "has no labels"
            raise NoLabelsError(f"{self.file} {what}. Add a column named label.")
        likely = [column for column in cells if _LIKELY_LABELS.fullmatch(self.keys[column])]
        hot = [
            column for column, each in cells.items() if {"0", "1", "", "false", "true"}.issuperset(map(str.lower, each))
        ]
        if len(hot) > 1 and (
            _are_one_hot([cells[each] for each in hot]) or (not likely and self._are_tags(hot, cells))
        ):
            self.inferred.append(f"labels from the columns {self._some(hot)}")
            return hot
        varied = [column for column, each in cells.items() if 2 <= len(set(each)) <= max(2, len(each) // 2)]
        return [self._only(list(cells) if len(cells) == 1 else likely or varied, "labels", "--label-column")]

    def _are_tags(self, hot: list[int], cells: Cells) -> bool:
        return self.reading.multi_label or len(hot) == len(cells)

    def _only(self, columns: list[int], what: str, flag: str) -> int:
        if len(columns) != 1:
            choice = f"could be in any of {self._some(columns)}" if columns else "are in no column that stands out"
            raise CapsulateError(f"The {what} of {self.file} {choice}. Choose with {flag}. {self._listed()}")
        self.inferred.append(f"{what} from the column {self.headings[columns[0]]}")
        return columns[0]

    def _listed(self) -> str:
        return f"Its columns are {self._some(range(len(self.keys)))}."

    def _some(self, columns: Sequence[int]) -> str:
        more = f" and {len(columns) - _MOST_LISTED} more" * (len(columns) > _MOST_LISTED)
        return ", ".join(self.headings[column] or "(unnamed)" for column in columns[:_MOST_LISTED]) + more


def _are_splits(values: Counter[str]) -> bool:
    """Mostly, so that a mistyped one is reported and does not hide the column."""
    named = {value: split for value in values if (split := split_named(value))}
    return len(set(named.values())) > 1 and 2 * sum(map(values.__getitem__, named)) > values.total() - values[""]


def _are_one_hot(columns: list[list[str]]) -> bool:
    return all(sum(cell.lower() in ("1", "true") for cell in row) == 1 for row in zip(*columns, strict=True))
