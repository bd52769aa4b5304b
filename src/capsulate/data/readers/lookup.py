"""Finding the files that a table names, in whatever folder, Unicode form, letter case or extension they lie."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote

from capsulate.data.manifest import SplitName
from capsulate.data.paths import images_under, is_image_name, list_folder
from capsulate.data.readers.catalog import corrects_splits, split_named
from capsulate.data.readers.masks import is_mask_name
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

Ending = tuple[str, ...]  # the last folders of a path, and the key of its file's name

_OF_IMAGES = re.compile("ima?g|photo|pic|jpe?g|png", re.IGNORECASE)
_ABSOLUTE = re.compile(r"[/~]|\w+:")
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio gives to each file


class Lookup:
    """Names start at the table's folder, at any folder inside that, at its parent, or at a neighbour of images."""

    def __init__(self, table: Path, reading: Reading) -> None:
        self.table, self.folder, self.reading = table, table.parent, reading
        self.usual_bases = self.folder, table.with_suffix("")
        self.missing: set[Path] = set()
        """The paths that `files` gave for names that it did not find."""

    def finds(self, name: str) -> bool:
        return any(self._as_written(name)) or any(self._by_stem(name))

    def finds_by_ending(self, name: str) -> bool:
        return bool(self._longest_ending(name))

    def files(self, names: list[str], split: SplitName | None) -> list[Path]:
        """Return each name's file. One that is found nowhere gets the path at which it should be."""
        for base in self.usual_bases:
            is_there = [os.path.isfile(base / name) for name in names]  # noqa: PTH113 (Path.is_file can raise)
            if all(is_there) if corrects_splits(self.reading) else any(is_there):
                return [base / name for name in names]
        by_base: dict[Path, dict[str, Path]] = defaultdict(dict)
        for name in names:
            written = dict(self._as_written(name))
            for base, file in written.items():
                by_base[base][name] = file
            for base, file in self._by_stem(name):
                if base not in written and by_base[base].setdefault(name, file) != file:
                    raise self._ambiguous(name, by_base[base][name], file)
        # Folders may share the images out. One that repeats the names of a likelier one holds something else.
        found: dict[str, tuple[Path, Path]] = {}
        ranked = sorted(by_base, key=lambda base: self._rank(base, split))
        for base in ranked:
            shared = next((name for name in by_base[base] if name in found), None)
            if shared is None:
                found |= {name: (base, file) for name, file in by_base[base].items()}
            elif self._rank(found[shared][0], split) == self._rank(base, split):
                raise self._ambiguous(shared, found[shared][0], base)
        likeliest = ranked[0] if ranked else self.folder
        self.missing.update(likeliest / name for name in names if name not in found)
        return [found[name][1] if name in found else likeliest / name for name in names]

    def by_ending(self, names: Mapping[int, str], splits: Mapping[int, SplitName], taken: set[Path]) -> dict[int, Path]:
        """Find paths of another machine, addresses and numbers without their zeros, each by its longest ending.

        A file goes to one name alone, so a lost `dog/1.png` never becomes `cat/1.png`.

        Args:
            names: By row, those that `files` did not find.
            splits: The split of each row that has a label.
            taken: The files that other rows have.
        """
        if not self.reading.rules.understands_tables:
            return {}
        claims: dict[Path, list[tuple[int, int]]] = defaultdict(list)
        has_local_paths = not taken <= self.missing
        for row, name in names.items():
            ending = self._longest_ending(name)
            if has_local_paths and not _ABSOLUTE.match(name) and len(ending) <= name.count("/"):
                continue  # The table was written here, so a folder that it names is lost and not renamed.
            files = [file for file in self._endings.get(ending, ()) if file not in taken] if ending else []
            if len(files) > 1:
                ranks = {file: self._rank_of_ending(file, name, splits.get(row)) for file in files}
                best = min(ranks.values())
                files = [file for file in files if ranks[file] == best]
            if len(files) > 1 and row in splits:
                raise self._ambiguous(name, files[0], files[1])
            if len(files) == 1:
                claims[files[0]].append((len(ending), row))
        found = {}
        for file, claimed in claims.items():
            (length, row), *others = sorted(claimed, reverse=True)
            if not others or others[0][0] < length:
                found[row] = file
        return found

    def _longest_ending(self, name: str) -> Ending:
        """Return the longest ending that a name shares with any file, or none if the name is plainly another file's."""
        if not self.reading.rules.understands_tables:
            return ()
        for *folders, last in _readings(name):
            for key in dict.fromkeys([_key(last), _key(_UPLOAD_PREFIX.sub("", last))]):
                for start in range(len(folders) + 1):
                    ending = (*folders[start:], key)
                    if ending in self._endings:
                        return () if start and self._is_elsewhere(folders[start - 1], ending) else ending
        return ()

    def _is_elsewhere(self, dropped: str, ending: Ending) -> bool:
        """Return whether the files with this ending lie beside the folder that the name gives, or in another split."""
        split = split_named(dropped)
        for file in self._endings[ending]:
            holder = file.parents[len(ending) - 1]
            is_beside = holder != self.folder and (holder.parent, dropped) in self._folders
            if not is_beside and not (split and split_named(holder.name) not in (None, split)):
                return False
        return True

    def _rank_of_ending(self, file: Path, name: str, split: SplitName | None) -> tuple[bool, ...]:
        _, is_mask, is_of_other_split, _ = self._rank(file.parent, split)
        return is_mask, is_of_other_split, not _folded(name).endswith(_folded(file.name))

    def _ambiguous(self, name: str, first: Path, second: Path) -> CapsulateError:
        return CapsulateError(
            f"The images that {self.table} lists, such as {name}, are in both {first} and {second}. "
            f"Give whole paths from {self.folder}."
        )

    def _rank(self, base: Path, split: SplitName | None) -> tuple[bool, bool, bool, bool]:
        """Return a key that sorts the likeliest folder first."""
        inner = base.parts[len(self.folder.parent.parts) :]
        inner = inner[1:] if base.is_relative_to(self.folder) else inner
        is_of_split = split in set(filter(None, map(split_named, inner)))
        return base != self.folder, any(map(is_mask_name, inner)), not is_of_split, base not in self.usual_bases

    def _as_written(self, name: str) -> Iterator[tuple[Path, Path]]:
        for base in (self.folder,) if Path(name).is_absolute() else (*self.usual_bases, self.folder.parent):
            if os.path.isfile(base / name):  # noqa: PTH113
                yield base, base / name

    def _by_stem(self, name: str) -> Iterator[tuple[Path, Path]]:
        """Yield the files that end in the name, each with its base. Those with the extension that was written win."""
        *folders, last = _folded(name).split("/")
        files = self._stems.get(_stem(last), [])
        for file in [file for file in files if _folded(file.name) == last] or files:
            if list(map(_folded, file.parts[-1 - len(folders) : -1])) == folders:
                yield file.parents[len(folders)], file

    @cached_property
    def _images(self) -> list[Path]:
        files = list(images_under(self.folder))
        if not files and os.access(self.folder.parent, os.R_OK):
            neighbours, files = list_folder(self.folder.parent)
            files += (file for folder in neighbours if _OF_IMAGES.search(folder.name) for file in images_under(folder))
        return files

    @cached_property
    def _stems(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in self._images:
            index[_stem(_folded(file.name))].append(file)
        return index

    @cached_property
    def _endings(self) -> dict[Ending, list[Path]]:
        index = defaultdict(list)
        for file in self._images:
            *folders, last = map(_folded, file.parts[len(self.folder.parent.parts) :])
            key = _key(last)
            for start in range(len(folders) + 1):
                index[(*folders[start:], key)].append(file)
        return dict(index)

    @cached_property
    def _folders(self) -> set[tuple[Path, str]]:
        """Each folder that has images at any depth, as its parent and its name."""
        holders = {file.parent for file in self._images}
        return {(folder.parent, _folded(folder.name)) for holder in holders for folder in (holder, *holder.parents)}


def _readings(name: str) -> list[list[str]]:
    """Return the parts of a name as a path, and then as an address with escapes and a query."""
    address, _, query = name.partition("?")
    served = parse_qs(query).get("d", [unquote(address)])[0]  # Label Studio serves local files as ?d=PATH.
    return [_folded(path).replace("\\", "/").split("/") for path in dict.fromkeys([name, served])]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def _key(name: str) -> str:
    """Return a file's name without its extension, and without what a spreadsheet does to a number."""
    return _LEADING_ZEROS.sub("", re.sub(r"^([0-9]+)\.0$", r"\1", _stem(name)))
