"""The file formats and conventions of the published datasets."""

import gzip
import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import Label, SplitName
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.catalog import Catalog, Part
from capsulate.errors import CapsulateError

CIFAR_FOLDER = "cifar-10-batches-bin"
CIFAR_FILES: dict[SplitName, list[str]] = {
    "train": [f"data_batch_{number}.bin" for number in range(1, 6)],
    "test": ["test_batch.bin"],
}
IDX_FILES: dict[SplitName, tuple[str, str]] = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BELGIUM_NAME = re.compile(r"(?:.*/)?\d{5}/(\d{5})_\d{5}\.ppm")
_YALE_NAME = re.compile(r"(?:.*/)?yaleB\d\d/yaleB\d\d_P00[^/]*\.pgm")


def find_file(folder: Path, name: str) -> Path | None:
    """Return the file or folder `name`, also under the names that tools give an unpacked IDX file."""
    unpacked = name.removesuffix(".gz")
    spellings = (unpacked, unpacked.replace("-idx", ".idx"))
    candidates = [folder / spelling for spelling in spellings if unpacked != name and (folder / spelling).is_file()]
    return next((path for path in (*candidates, folder / name) if path.exists()), None)


def read_idx(folder: Path, classes: Sequence[str]) -> Catalog:
    """Read MNIST, or a dataset in its format."""
    parts = {}
    for split, names in IDX_FILES.items():
        image_file, label_file = (find_file(folder, name) or folder / name for name in names)
        images, labels = _idx_array(image_file, 3), _idx_array(label_file, 1)
        if len(images) != len(labels) or labels.max() >= len(classes):
            raise damaged(label_file, f"it does not hold the labels of {image_file.name}")
        parts[split] = Part.from_array(split, images[..., None], [classes[label] for label in labels.tolist()])
    return Catalog(parts, list(classes), usual=Preprocessing(28, 28, 1))


def read_cifar(folder: Path) -> Catalog:
    parts = {}
    for split, names in CIFAR_FILES.items():
        records = np.concatenate([_cifar_records(folder / CIFAR_FOLDER / name) for name in names])
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        parts[split] = Part.from_array(split, images, [_CIFAR_CLASSES[label] for label in records[:, 0].tolist()])
    return Catalog(parts, list(_CIFAR_CLASSES), usual=Preprocessing(32, 32, 3))


def with_conventions(catalog: Catalog) -> Catalog:
    """Recognise BelgiumTS and Yale B by the names of their files, wherever the folders lie."""

    def all_named(pattern: re.Pattern[str]) -> bool:
        return all(pattern.fullmatch(name) for part in catalog.parts.values() for name in part.names)

    if all_named(_BELGIUM_NAME):  # Each split numbers its poles afresh.
        parts = {
            split: replace(part, groups=[_BELGIUM_NAME.sub(rf"{split} \1", name) for name in part.names])
            for split, part in catalog.parts.items()
        }
        return replace(catalog, parts=parts, usual=Preprocessing(40, 40, 3), grouped_by="the pole of each sign")
    return _yale(catalog) if list(catalog.parts) == ["train"] and all_named(_YALE_NAME) else catalog


def _yale(catalog: Catalog) -> Catalog:
    """Every fifth face of a subject is for testing. Ambient files show the room's light and no face."""
    whole = catalog.parts["train"]
    indices: dict[SplitName, list[int]] = {"train": [], "test": []}
    faces: Counter[Label | None] = Counter()
    for index in sorted(range(len(whole)), key=whole.names.__getitem__):
        if not whole.names[index].endswith("_Ambient.pgm"):
            faces[whole.labels[index]] += 1
            indices["train" if faces[whole.labels[index]] % 5 else "test"].append(index)
    parts = {split: whole.take(sorted(chosen)) for split, chosen in indices.items() if chosen}
    return replace(catalog, parts=parts, usual=Preprocessing(40, 40, 1, "crop"))


def _idx_array(file: Path, dimensions: int) -> NDArray[np.uint8]:
    content = content_of(file)
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[offset : offset + 4]) for offset in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, dimensions]) or not all(shape) or len(content) != start + math.prod(shape):
        raise damaged(file, "it is not a complete IDX file")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _cifar_records(file: Path) -> NDArray[np.uint8]:
    content, length = np.frombuffer(content_of(file), np.uint8), 1 + 3 * 32 * 32
    if not len(content) or len(content) % length or content[::length].max() >= len(_CIFAR_CLASSES):
        raise damaged(file, "it is not a complete batch of CIFAR-10's binary version")
    return content.reshape(-1, length)


def content_of(file: Path) -> bytes:
    try:
        return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(file, getattr(error, "strerror", None) or str(error)) from error


def damaged(file: Path, cause: str) -> CapsulateError:
    return CapsulateError(f"Cannot read {file}: {cause}. Replace it, or delete it to have it downloaded again.")
