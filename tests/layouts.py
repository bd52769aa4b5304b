"""Small datasets, laid out as people publish them."""

import csv
import zlib

import numpy as np
from PIL import Image

CLASSES = "fern", "moss", "reed"


def pixels(kind, key, side=32):
    """Noise that `key` seeds, with a bright bar whose place tells the class."""
    array = np.random.default_rng(zlib.crc32(str(key).encode())).integers(0, 90, (side, side, 3), dtype=np.uint8)
    array[2 + 6 * kind : 6 + 6 * kind, 3:-3] += 160
    return array


def image(path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(kind, path.parts[-3:])).save(path)


def mask(path, size=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.pad(np.full((8 + size, 8), 255, np.uint8), [(4, 20 - size), (12, 12)])).save(path)


def class_folders(folder, count, classes=CLASSES, inner=""):
    for kind, name in enumerate(classes):
        for number in range(count):
            image(folder / name / inner / f"{number}.png", kind)
    return folder


def loose(folder, count, name="{}.png", first=0):
    """So many of each class. Returns the name without its extension, and the class's number, of each."""
    for number in range(first, first + 3 * count):
        image(folder / name.format(number), number % 3)
    return [(name.format(number).rpartition(".")[0], number % 3) for number in range(first, first + 3 * count)]


def table(path, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path
