"""Tables in memory: a pandas frame, or a Hugging Face dataset. Their columns are chosen as those of a file are."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from capsulate import console
from capsulate.data.manifest import SplitName, Store
from capsulate.data.paths import is_image_name
from capsulate.data.readers import table_pixels
from capsulate.data.readers.catalog import Catalog, class_name
from capsulate.data.readers.columns import Columns
from capsulate.data.readers.marks import Labels
from capsulate.data.readers.memory_values import is_instance, is_missing, labels_of_values, plain, take_images
from capsulate.data.readers.sheet import HEAD_ROWS, cell_text
from capsulate.data.readers.table import Table, catalog_of
from capsulate.options.data import Reading
from capsulate.validation import require

_TITLE = "the table"
_MOST_CHARACTERS = 200  # of a cell that is neither text nor a number


def is_frame(data: object) -> bool:
    return is_instance(data, "pandas", "DataFrame") or is_instance(data, "datasets", "Dataset")


def feature_classes(feature: Any) -> list[str]:
    """Return the names of a `ClassLabel` of the datasets library, or of a list of them. Anything else has none."""
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return [class_name(name) for name in getattr(inner, "names", None) or ()]


def read_frame(frame: Any, split: SplitName | None, reading: Reading) -> Catalog:
    """Read a table in memory. Unless the user has said which `split` it is, it may have a column of splits."""
    require(len(frame), "A split has no images. Leave it out.")
    if is_instance(frame, "pandas", "DataFrame"):
        frame = frame.reset_index(drop=not _holds_images(frame.index[:HEAD_ROWS].tolist()))
        headings = [str(heading) for heading in frame.columns]
        values: list[Any] = [column.tolist() for _, column in frame.items()]
        classes: list[list[str]] = [[] for _ in headings]
    else:
        by_heading = _columns_of_dataset(frame)
        headings, values = list(by_heading), list(by_heading.values())
        classes = [feature_classes(frame.features.get(heading)) for heading in headings]
    columns = Columns(_TITLE, headings, reading)
    places = [f"row {row}" for row in range(len(frame))]
    image_columns, names, images = _images(columns, values, places)
    # A second image, such as a mask, is no cell.
    others = [column for column, own in enumerate(values) if column not in image_columns and not _is_picture(own[0])]
    typed: dict[int, Callable[[], Labels]] = {
        column: partial(_typed_labels, values[column], classes[column], headings[column], reading)
        for column in others
        if classes[column] or any(isinstance(value, list | tuple | set | np.ndarray) for value in values[column])
    }
    cells = {column: [_text(value, classes[column]) for value in values[column]] for column in others}
    table = Table(columns, places, names, cells, images=images, typed_labels=typed)
    catalog = catalog_of(table, split or "train", reads_splits=split is None)
    named = next((own for own in classes if own and set(catalog.classes) <= set(own)), None)
    return replace(catalog, classes=named) if named and catalog.classes else catalog


def _columns_of_dataset(dataset: Any) -> dict[str, list[Any]]:
    """Return the columns as the program would see them. An image that is a file, and not transformed, is its path."""
    image_feature = sys.modules["datasets"].Image
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
        for heading, feature in dataset.features.items():
            if isinstance(feature, image_feature) and feature.mode is None:
                dataset = dataset.cast_column(heading, image_feature(decode=False))
    columns: dict[str, list[Any]] = {}
    with console.progress("Taking the images", len(dataset)) as advance:
        for row in dataset:
            for heading, value in row.items():
                columns.setdefault(heading, []).append(value)
            advance(1)
    return columns


def _is_picture(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], list)
    is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 1
    return is_array or isinstance(value, Image.Image | bytes)


def _holds_images(values: Sequence[Any]) -> bool:
    present = [value for value in values[:HEAD_ROWS] if not is_missing(value)]
    are_images = [_is_picture(value) or is_image_name(str(value)) for value in present]
    return 2 * sum(are_images) > len(present)


def _images(columns: Columns, values: list[list[Any]], places: list[str]) -> tuple[list[int], list[str], Store]:
    """Return the columns that hold the images, and each row's name and image. A row without an image has no name."""
    asked = columns.asked("path_column")
    pictures = [column for column, own in enumerate(values) if _is_picture(own[0])]
    pixels = table_pixels.pixel_columns(columns.headings)
    if pixels and not asked and not any(map(_holds_images, values)):
        rows = [table_pixels.as_bytes(row) for row in np.array([values[column] for column in pixels], np.float32).T]
        return pixels, places, table_pixels.as_images(_TITLE, rows, places, columns.headings[pixels[-1]])
    if asked or len(pictures) == 1:
        column = (asked or pictures)[0]
    else:
        column = columns.of_files(lambda column: _holds_images(values[column]))
    present = [row for row, value in enumerate(values[column]) if not _is_blank(value)]
    taken = take_images((_source(values[column][row]) for row in present), len(present))
    by_row = dict(zip(present, taken, strict=True))
    images = [by_row.get(row, Path()) for row in range(len(places))]
    names = [
        image.as_posix() if isinstance(image, Path) else place for image, place in zip(images, places, strict=True)
    ]
    return [column], [name if row in by_row else "" for row, name in enumerate(names)], images


def _is_blank(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def _source(value: Any) -> Any:
    """Return a cell as an image. The datasets library stores one as its bytes or its path, and an array as lists."""
    if isinstance(value, Mapping) and _is_picture(value):
        return value["bytes"] or value["path"]
    if isinstance(value, list):
        return np.array(value)
    return value if _is_picture(value) or isinstance(value, os.PathLike) else cell_text(value).strip()


def _text(value: Any, classes: list[str]) -> str:
    if is_missing(value):
        return ""
    value = plain(value)
    if classes and isinstance(value, int):
        return classes[value] if 0 <= value < len(classes) else ""
    return value.strip() if isinstance(value, str) else cell_text(value)[:_MOST_CHARACTERS]


def _typed_labels(values: list[Any], classes: list[str], heading: str, reading: Reading) -> Labels:
    if classes:  # A list is then of class numbers, even if it looks like a row of 0 and 1.
        values = [set(value) if isinstance(value, list) else value for value in map(plain, values)]
    found = labels_of_values(values, classes, f"The labels in the column {heading}", reading)
    blank = () if reading.multi_label else None
    return found._replace(labels=[blank if label == "" else label for label in found.labels])
