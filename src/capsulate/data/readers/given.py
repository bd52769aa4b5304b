"""Data that a program passes in memory. It is written out once, and from then on read like any other folder."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsulate import console
from capsulate.data.cache import cache_folder
from capsulate.data.catalog import SplitName, classes_of, split_named
from capsulate.data.pixels import UnreadableImageError, as_array, channels_last, opened
from capsulate.errors import CapsulateError
from capsulate.files import PathLike, csv_text
from capsulate.options.data import GIVEN
from capsulate.validation import require

Pairs: TypeAlias = Sequence[Any] | torch.utils.data.Dataset[Any]
Data: TypeAlias = PathLike | Pairs | Mapping[str, Pairs]

_KINDS = (
    "Give (images, labels), a map-style torch Dataset of such pairs, or a mapping from train, val and test to either."
)
_LARGEST_SHORT_SIDE = 1024


class _UnevenError(Exception):
    """The images make no array."""


@contextmanager
def on_disk(data: Data | None) -> Iterator[Any]:
    """A name or a path as it is. Anything else as a folder, which lasts for the block."""
    if data is None or isinstance(data, str | os.PathLike):
        yield data
        return
    splits: dict[SplitName, _Items] = {}
    for key, pairs in data.items() if isinstance(data, Mapping) else [("train", data)]:
        split = split_named(str(key))
        if split is None or split in splits:
            raise CapsulateError(f"{key!r} is no split, or names one again. {_KINDS}")
        if pairs is not None:
            splits[split] = _Items(pairs)
    with ExitStack() as held:
        with cache_folder(tempfile.gettempdir()) as cache:
            scratch = held.enter_context(tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True))
            (folder := Path(scratch) / GIVEN).mkdir()
            try:
                _write_arrays(folder, splits)
            except _UnevenError:
                for file in folder.iterdir():
                    file.unlink()
                _write_pictures(folder, splits)
        yield folder


def keep_given(source: str, folder: Path) -> None:
    """If `source` came from memory, put it into a run's or a sweep's folder, which then needs nothing else."""

    def link(origin: str, target: str) -> None:
        try:
            os.link(origin, target)
        except OSError:  # as from another disk
            shutil.copyfile(origin, target)

    if Path(source).name == GIVEN and not (folder / GIVEN).exists():
        try:
            shutil.copytree(source, partial := folder / f".{GIVEN}", copy_function=link, dirs_exist_ok=True)
            partial.rename(folder / GIVEN)
        except OSError as error:
            raise CapsulateError(f"Cannot keep the data in {folder}. Make room, or choose another place.") from error


class _Items:
    """Images and labels by index."""

    def __init__(self, pairs: Any) -> None:
        self.pairs, self.classes = pairs, getattr(pairs, "classes", None)
        self.is_pair = isinstance(pairs, tuple | list) and len(pairs) == 2
        is_indexed = isinstance(pairs, Sized) and hasattr(pairs, "__getitem__") and not hasattr(pairs, "shape")
        is_indexed &= not isinstance(pairs, torch.utils.data.IterableDataset)
        require(is_indexed, f"{type(pairs).__name__} is no data. {_KINDS}")
        if self.is_pair:
            require(all(isinstance(each, Sized) for each in pairs), f"That pair has no images and labels. {_KINDS}")
            self.pairs = [each.to_numpy() if hasattr(each, "to_numpy") else each for each in pairs]
            images, labels = map(len, pairs)
            require(images == labels, f"There are {images} images but {labels} labels. Give each one.")
        self.count = len(pairs[0] if self.is_pair else pairs)
        require(self.count, "A split has no images. Leave it out.")

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        with console.progress("Taking the images", self.count) as advance:
            for index in range(self.count):
                item = [each[index] for each in self.pairs] if self.is_pair else self.pairs[index]
                if isinstance(item, Mapping):  # as from the datasets library
                    item = [item[key] for key in ("image", "img", "label", "labels") if key in item]
                require(isinstance(item, Sequence) and len(item) > 1, f"Item {index} is no (image, label). {_KINDS}")
                yield item[0], _plain(item[1])
                advance(1)


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _write_arrays(folder: Path, splits: Mapping[SplitName, _Items]) -> None:
    labels = {split: _write_images(folder / f"x_{split}.npy", items) for split, items in splits.items()}
    classes = next((items.classes for items in splits.values() if isinstance(items.classes, Sequence)), None)
    if any(map(_is_list_of_names, labels.values())):
        classes = classes_of(tuple(map(str, row)) for rows in labels.values() for row in rows)
        labels = {split: [np.isin(classes, list(map(str, row))) for row in rows] for split, rows in labels.items()}
    for split, rows in labels.items():
        require(np.array(rows).dtype != object, f"A {split} label is missing, or is no number or name.")
        np.save(folder / f"y_{split}.npy", np.array(rows))
    if classes:
        np.save(folder / "classes.npy", np.array(list(map(str, classes))))


def _is_list_of_names(labels: list[Any]) -> bool:
    """Several labels as lists or sets, and not as rows of 0 and 1."""
    if not all(isinstance(label, list | tuple | set) for label in labels):
        return False
    is_even = len(set(map(len, labels))) == 1 and not isinstance(labels[0], set)
    return not (is_even and (len(labels[0]) == 1 or all(value in (0, 1) for label in labels for value in label)))


def _write_images(file: Path, items: _Items) -> list[Any]:
    """As [N, H, W, C], one by one unless they are an array already. Returns their labels."""
    if items.is_pair and isinstance(stack := items.pairs[0], np.ndarray | torch.Tensor) and stack.ndim > 1:
        np.save(file, channels_last(as_array(stack), isinstance(stack, torch.Tensor)))
        return list(map(_plain, items.pairs[1]))
    labels, header = [], None
    with file.open("wb") as stream:
        for image, label in items:
            array = _as_image_array(image)
            own = {"descr": array.dtype.str, "fortran_order": False, "shape": (items.count, *array.shape)}
            if header is None:
                np.lib.format.write_array_header_1_0(stream, header := own)
            if own != header:
                raise _UnevenError
            stream.write(array.tobytes())
            labels.append(label)
    return labels


def _as_image_array(image: Any) -> NDArray[Any]:
    if isinstance(image, str | os.PathLike):
        raise _UnevenError
    if isinstance(image, Image.Image):
        with opened(image) as picture:
            return np.atleast_3d(np.asarray(picture))
    array: NDArray[Any] = channels_last(as_array(image)[None], isinstance(image, torch.Tensor))[0]
    return array


def _write_pictures(folder: Path, splits: Mapping[SplitName, _Items]) -> None:
    rows: list[Iterable[object]] = [("path", "label", "split")]
    for split, items in splits.items():
        (folder / split).mkdir()
        for index, (image, label) in enumerate(items):
            path = Path(image).absolute() if isinstance(image, str | os.PathLike) else Path(split, f"{index}.png")
            if not path.is_absolute():
                _save_picture(image, folder / path)
            if isinstance(label, list) and len(label) > 1 and all(value in (0, 1) for value in label):
                label = np.flatnonzero(label).tolist()
            names = label if isinstance(label, list | tuple | set) else [label]
            names = [items.classes[name] if items.classes and isinstance(name, int) else name for name in names]
            rows.append((path.as_posix(), "|".join(map(str, names)), split))
    (folder / "labels.csv").write_text(csv_text(map(tuple, rows)), encoding="utf-8")


def _save_picture(image: Any, path: Path) -> None:
    try:
        with opened(image) as picture:
            picture.reduce(max(1, min(picture.size) // _LARGEST_SHORT_SIDE)).save(path, compress_level=1)
    except UnreadableImageError as error:
        raise UnreadableImageError(
            error.reason, f"{path.parent.name} image {path.stem}, among images of several sizes"
        ) from error
