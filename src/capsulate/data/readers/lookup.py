"""Finding the files that a table names, in whatever folder, Unicode form, letter case or extension they lie."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from capsulate.data.manifest import SplitName
from capsulate.data.paths import images_under, is_image_name, list_folder
from capsulate.data.readers.catalog import split_named
from capsulate.data.readers.masks import is_mask_name
from capsulate.errors import CapsulateError

_OF_IMAGES = re.compile("ima?g|photo|pic|jpe?g|png", re.IGNORECASE)


class Lookup:
    """Names start at the table's folder, at any folder inside that, at its parent, or at a neighbour of images."""

    def __init__(self, table: Path) -> None:
        self.table, self.folder = table, table.parent
        self.usual_bases = self.folder, table.with_suffix("")

    def finds(self, name: str) -> bool:
        return any(self._as_written(name)) or any(self._by_stem(name))

    def files(self, names: list[str], split: SplitName | None, as_is: bool) -> list[Path]:
        """A name that is found nowhere gets the path at which it should be, so that decoding reports it."""
        for base in self.usual_bases:
            there = [os.path.isfile(base / name) for name in names]  # noqa: PTH113 (Path.is_file can raise)
            if any(there) if as_is else all(there):
                return [base / name for name in names]
        by_base: dict[Path, dict[str, Path]] = defaultdict(dict)
        for name in names:
            written = dict(self._as_written(name))
            for base, file in (*written.items(), *(each for each in self._by_stem(name) if each[0] not in written)):
                if (other := by_base[base].setdefault(name, file)) != file and base not in written:
                    raise self._ambiguous(name, other, file)
        # Folders may share the images out. One that repeats the names of a likelier one holds something else.
        found: dict[str, tuple[Path, Path]] = {}
        ranked = sorted(by_base, key=lambda base: self._rank(base, split))
        for base in ranked:
            if (shared := next((name for name in by_base[base] if name in found), None)) is None:
                found |= {name: (base, file) for name, file in by_base[base].items()}
            elif self._rank(found[shared][0], split) == self._rank(base, split):
                raise self._ambiguous(shared, found[shared][0], base)
        return [found[name][1] if name in found else [*ranked, self.folder][0] / name for name in names]

    def _ambiguous(self, name: str, first: Path, second: Path) -> CapsulateError:
        return CapsulateError(
            f"The images that {self.table} lists, such as {name}, are in both {first} and {second}. "
            f"Give whole paths from {self.folder}."
        )

    def _rank(self, base: Path, split: SplitName | None) -> tuple[bool, ...]:
        inner = base.parts[len(self.folder.parent.parts) :]
        inner = inner[1:] if base.is_relative_to(self.folder) else inner
        is_of_split = split in set(filter(None, map(split_named, inner)))
        return base != self.folder, any(map(is_mask_name, inner)), not is_of_split, base not in self.usual_bases

    def _as_written(self, name: str) -> Iterator[tuple[Path, Path]]:
        for base in (self.folder,) if Path(name).is_absolute() else (*self.usual_bases, self.folder.parent):
            if os.path.isfile(base / name):  # noqa: PTH113
                yield base, base / name

    def _by_stem(self, name: str) -> Iterator[tuple[Path, Path]]:
        """Files with the extension that was written go before the others."""
        *folders, last = _folded(name).split("/")
        files = self._index.get(_stem(last), [])
        for file in [each for each in files if _folded(each.name) == last] or files:
            if list(map(_folded, file.parts[-1 - len(folders) : -1])) == folders:
                yield file.parents[len(folders)], file

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        files = list(images_under(self.folder))
        if not files and os.access(self.folder.parent, os.R_OK):
            neighbours, files = list_folder(self.folder.parent)
            files += (file for each in neighbours if _OF_IMAGES.search(each.name) for file in images_under(each))
        for file in files:
            index[_stem(_folded(file.name))].append(file)
        return index


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name
