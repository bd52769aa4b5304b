"""What `predict --sort` does: copying each image into the folder of its class."""

import hashlib
import os
import re
import shutil
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from capsulate import console
from capsulate.errors import CapsulateError
from capsulate.evaluation.file_names import numbered_paths, shortened
from capsulate.inference import Prediction
from capsulate.validation import require

REJECTED_FOLDER, NO_LABEL_FOLDER = "_rejected", "_no_label"

# The rules are those of every system at once, so that the folders can be copied to any disk.
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]|^[. ]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_TRAILING_NUMBERS = re.compile(r"(-[0-9]*)+$")


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """Return a folder's name for each class. No two are alike, even on a disk that ignores letter case."""
    taken = {REJECTED_FOLDER, NO_LABEL_FOLDER}
    names = {}
    # A class whose name needs no change has the first claim to it.
    for label in sorted(classes, key=lambda label: (_allowed_name(label) != label, label)):
        name = _allowed_name(label)
        numbers = count(2)
        while _folded(name) in taken:
            name = f"{_allowed_name(label)}-{next(numbers)}"
        taken.add(_folded(name))
        names[label] = name
    return names


def _allowed_name(label: str) -> str:
    name = _FORBIDDEN.sub("_", label)
    name = _FORBIDDEN.sub("_", shortened(name))  # The cut may have left a dot at the end.
    return f"_{name}" if _DEVICE.match(name) or not name else name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).upper().casefold()


class Sorter:
    """Copies images into the subfolders of `root`. It never changes a file that is already there."""

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        self.root = root
        self.class_folders = {label: _Folder(root / name) for label, name in folder_names(classes).items()}
        self.rejected_folder = _Folder(root / REJECTED_FOLDER)
        self.no_label_folder = _Folder(root / NO_LABEL_FOLDER)
        self.sorted_images: set[Path] = set()
        self.new_copies = 0
        self.earlier_copies = 0
        for path in self._paths():
            is_in_the_way = os.path.lexists(path) and not path.is_dir()
            require(not is_in_the_way, f"{path} is not a folder. Move it away, or give another folder as --sort.")

    def without_copies(self, given: Path, images: list[Path]) -> list[Path]:
        """Return the images that were found under `given`, but none from a subfolder that is sorted into."""
        ours = {_identity(path) for path in self._paths() if path.is_dir()}
        left_out = set()
        for folder in {image.parent for image in images}:
            below_given = [step for step in (folder, *folder.parents) if given in step.parents]
            if any(_identity(step) in ours for step in below_given):
                left_out.add(folder)
        kept = [image for image in images if image.parent not in left_out]
        require(kept, f"Every image in {given} is in a folder that --sort fills. Give another folder as --sort.")
        if left_out:
            console.notify(f"Left out, as already sorted into {self.root}: {len(images) - len(kept):,} images")
        return kept

    def add(self, prediction: Prediction) -> None:
        """Copy the predicted image into the folder of each of its labels."""
        assert prediction.path is not None
        image = Path(prediction.path)
        real_path = image.parent.resolve() / image.name
        if real_path in self.sorted_images:
            return
        self.sorted_images.add(real_path)
        for folder in self._folders_for(prediction):
            try:
                if folder.claim_earlier_copy(image):
                    self.earlier_copies += 1
                else:
                    folder.copy(image)
                    self.new_copies += 1
            except OSError as error:
                raise CapsulateError(
                    f"Cannot copy {image} to {folder.path}: {error.strerror}. "
                    "Put that right and run this again, or give another folder as --sort."
                ) from error

    def summary(self) -> str:
        text = f"New copies in {self.root}: {self.new_copies:,}"
        return f"{text}. Already there: {self.earlier_copies:,}" if self.earlier_copies else text

    def _folders_for(self, prediction: Prediction) -> list["_Folder"]:
        if prediction.label is None:
            return [self.rejected_folder]
        return [self.class_folders[label] for label in prediction.labels] or [self.no_label_folder]

    def _paths(self) -> list[Path]:
        folders = *self.class_folders.values(), self.rejected_folder, self.no_label_folder
        return [self.root, *(folder.path for folder in folders)]


class _Folder:
    """The folder of one class. It is made when its first image arrives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unread: dict[str, list[Path]] | None = None
        """The files that were there before, by their names without a number, until their checksums are needed."""
        self.unclaimed: dict[tuple[str, bytes], int] = defaultdict(int)
        """How many of those files, by such a name and checksum, no image has yet been matched with."""
        self.free_paths: dict[str, Iterator[Path]] = {}

    def claim_earlier_copy(self, image: Path) -> bool:
        """Return whether a copy of the image was there before. Each such copy counts for one image."""
        if self.unread is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self.unread = defaultdict(list)
            for file in filter(Path.is_file, self.path.iterdir()):
                self.unread[_without_number(file)].append(file)
        name = _without_number(image)
        for file in self.unread.pop(name, []):
            self.unclaimed[name, _checksum(file)] += 1
        key = name, _checksum(image)
        if not self.unclaimed.get(key):
            return False
        self.unclaimed[key] -= 1
        return True

    def copy(self, image: Path) -> None:
        """Copy the image under its own name, or with a number if that is taken. A kill leaves no half of an image."""
        partial = self.path / f".{uuid.uuid4().hex}.partial"
        try:
            shutil.copy2(image, partial)
            partial.replace(self._reserve(image.name))
        finally:
            partial.unlink(missing_ok=True)

    def _reserve(self, name: str) -> Path:
        """Make an empty file under the first free name. The disk itself says which are taken, by its own rules."""
        paths = self.free_paths.setdefault(name, numbered_paths(self.path / name))
        while True:
            path = next(paths)
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path


def _without_number(path: Path) -> str:
    """Return what an image's name has in common with the numbered name of any copy of it."""
    return _folded(_TRAILING_NUMBERS.sub("", shortened(path.stem)) + path.suffix)


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _identity(folder: Path) -> tuple[int, int]:
    """Return what is the same for every path to a folder, through links and in any letter case."""
    status = folder.stat()
    return status.st_dev, status.st_ino
