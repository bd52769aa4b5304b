"""Reading images and labels from an .npz file, or from a folder of .npy files, which stay on disk."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.manifest import SplitName, classes_of
from capsulate.data.paths import files_in
from capsulate.data.pixels import channels_last
from capsulate.data.readers.catalog import Catalog, Part, class_name, split_named
from capsulate.data.readers.marks import MINUS_ONE, NO, UNCERTAIN, YES, Labels, labels_of_marks
from capsulate.errors import CapsulateError
from capsulate.memory import require_memory
from capsulate.options.data import Reading

_ROLES = {"images": "x|images?|imgs?|data|arr_0", "labels": "y|labels?|targets?|arr_1"}
_CLASS_KEYS = ("classes", "class_names", "label_names")
_REMEDY = "Save it with numpy.savez(file, images=..., labels=...), or with x_train, y_train, x_test and y_test."


def read_arrays(file: Path, reading: Reading) -> Catalog:
    arrays = _load(file)
    class_key = next((key for key in arrays if key.lower() in _CLASS_KEYS), None)
    classes = [] if class_key is None else _texts(arrays[class_key].ravel())
    if len(set(classes)) < len(classes):
        raise CapsulateError(f"{class_key} in {file} names a class twice. List each class once, in label order.")
    keys: dict[SplitName, dict[str, str]] = {}
    for key in arrays:
        if meaning := _meaning(key):
            split, role = meaning
            if (other := keys.setdefault(split, {}).setdefault(role, key)) != key:
                raise CapsulateError(f"Both {other} and {key} in {file} would be the {split} {role}. Keep one.")
    if not keys or any(len(pair) != 2 for pair in keys.values()):
        raise CapsulateError(f"{file} does not pair images with labels: it has {', '.join(arrays)}. {_REMEDY}")

    parts: dict[SplitName, Part] = {}
    for split, pair in keys.items():
        try:
            images = channels_last(arrays[pair["images"]])
        except UnreadableImageError as error:
            raise UnreadableImageError(error.reason, f"{pair['images']} in {file}") from error
        labels, uncertain = labels_of_array(arrays[pair["labels"]], classes, f"{pair['labels']} in {file}", reading)
        if len(images) != len(labels):
            raise CapsulateError(f"{file} has {len(images)} {split} images but {len(labels)} labels. Give each one.")
        if labels:
            parts[split] = Part.from_array(split, images, labels, uncertain=uncertain)
    if not parts:
        raise CapsulateError(f"The arrays in {file} are empty. {_REMEDY}")
    found = classes_of(parts["train"].labels if "train" in parts else ())
    return Catalog(parts, list(dict.fromkeys(classes + found)))


def _meaning(key: str) -> tuple[SplitName, str] | None:
    """Return the split and the role of an array named such as `images`, `x_train` or `val_labels`."""
    for role, spelling in _ROLES.items():
        for pattern in (rf"(?:{spelling})_?(?P<split>.*)", rf"(?P<split>.*?)_?(?:{spelling})"):
            match = re.fullmatch(pattern, key, re.IGNORECASE)
            if match and (split := split_named(match["split"] or "train")):
                return split, role
    return None


def _is_used(key: str) -> bool:
    return bool(_meaning(key)) or key.lower() in _CLASS_KEYS


def _load(file: Path) -> dict[str, NDArray[Any]]:
    """Return every array by its name, with an empty one for those that play no role."""
    arrays = {}
    try:
        if file.is_dir():
            files = files_in(file, (".npy",))
            return {path.stem: np.load(path, "r") if _is_used(path.stem) else np.empty(0) for path in files}
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
            require_memory(size, f"The arrays in {file}", "Save each as an .npy file, and give their folder.")
            for member in archive.namelist():
                key = member.removesuffix(".npy")
                with archive.open(member) as stream:
                    arrays[key] = np.lib.format.read_array(stream, allow_pickle=False) if _is_used(key) else np.empty(0)
    except CapsulateError:
        raise
    # A damaged file fails in zipfile, zlib or numpy's parser, each with errors of its own.
    except Exception as error:
        cause = "it holds Python objects, which could run code" if re.search("pickle|objects", str(error)) else error
        raise CapsulateError(f"Cannot read {file}: {cause}. Use plain arrays of numbers or text. {_REMEDY}") from error
    return arrays


def labels_of_array(values: NDArray[Any], classes: list[str], where: str, reading: Reading) -> Labels:
    """Return the labels that names [N], numbers [N] or rows [N, classes] of 1, 0 and -1 for uncertain give.

    NaN is no label, and so is -1 where `classes` names the numbers.
    """
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and values.dtype.kind in "SU":
        return Labels(list(_texts(values)))
    is_numeric = values.dtype.kind in "buif"
    known = values[~np.isnan(values)] if is_numeric else values
    # A tuple is never split again, as the text "red fox" would be into two labels.
    keeps_names_whole = reading.multi_label and reading.rules.understands_tables
    if is_numeric and values.ndim == 2 and np.isin(known, (0, 1, -1)).all():
        found = _labels_of_rows(values, classes, where)
        if keeps_names_whole or any(label is not None and len(label) != 1 for label in found.labels):
            return found
        return Labels([label and label[0] for label in found.labels])
    if values.ndim != 1 or not is_numeric or not (np.isfinite(known).all() and (known % 1 == 0).all()):
        raise CapsulateError(f"{where} must give each image one class: a whole number, a name or a one-hot row.")
    numbers = set(map(int, known.tolist())) - ({-1} if classes else set())
    if classes and not numbers <= set(range(len(classes))):
        raise CapsulateError(f"{where} must count from 0 to {len(classes) - 1}, since that many classes are named.")
    names = {number: classes[number] if classes else str(number) for number in numbers}
    labels = {number: (name,) if keeps_names_whole and classes else name for number, name in names.items()}
    return Labels([labels.get(value) for value in values.tolist()])


def _labels_of_rows(rows: NDArray[Any], classes: list[str], where: str) -> Labels:
    names = classes or [str(number) for number in range(rows.shape[1])]
    if len(names) < rows.shape[1]:
        raise CapsulateError(f"{where} has {rows.shape[1]} columns, but only {len(names)} classes are named.")
    marks = np.select([rows == 1, rows == 0, rows < 0], [YES, NO, MINUS_ONE], UNCERTAIN)
    return labels_of_marks(marks.astype(np.int8), names)


def _texts(values: NDArray[Any]) -> list[str]:
    return [
        class_name(v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v)) for v in values.tolist()
    ]
