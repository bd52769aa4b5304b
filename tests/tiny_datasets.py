"""A few real images from the bundled sample, laid out as the named datasets are."""

import gzip
import shutil
import struct

import numpy as np
import tomli_w
from PIL import Image
from toys import ROOT, SMALL

from capsulate.data.readers.published import CIFAR_FILES, CIFAR_FOLDER
from capsulate.settings import files

SAMPLE = ROOT / "src/capsulate/data/sample"


def sample(count, start=0):
    images = gzip.decompress((SAMPLE / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((SAMPLE / "train-labels-idx1-ubyte.gz").read_bytes())
    chosen = slice(start, start + count)
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[chosen], np.frombuffer(labels[8:], np.uint8)[
        chosen
    ]


def write_idx(folder):
    folder.mkdir(parents=True)
    for stem, count, start in ("train", 60, 0), ("t10k", 20, 100):
        images, labels = sample(count, start)
        (folder / f"{stem}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 0x803, count, 28, 28) + images.tobytes())
        (folder / f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, count) + labels.tobytes())


def write_cifar(folder):
    (folder / CIFAR_FOLDER).mkdir(parents=True)
    for number, name in enumerate(CIFAR_FILES["train"] + CIFAR_FILES["test"]):
        images, labels = sample(20, 20 * number)
        planes = np.tile(np.pad(images, ((0, 0), (2, 2), (2, 2))).reshape(20, -1), 3)
        (folder / CIFAR_FOLDER / name).write_bytes(np.column_stack([labels, planes]).tobytes())


def write_belgium(folder):
    for part, start in ("Training", 0), ("Testing", 100):
        for pole, (image, label) in enumerate(zip(*sample(40, start), strict=True)):
            (folder / part / f"{label % 3:05}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).convert("RGB").save(folder / part / f"{label % 3:05}/{pole:05}_00000.ppm")


def write_yale(folder):
    for number, (image, label) in enumerate(zip(*sample(60), strict=True)):
        subject = folder / f"CroppedYale/yaleB0{label % 3 + 1}"
        subject.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(subject / f"{subject.name}_P00A+{number:03}E+00.pgm")


def use_narrow_recipes(tmp_path, monkeypatch):
    """Narrow the networks of the papers in their recipes. The tests of the models check the published widths."""
    recipes = shutil.copytree(files._SHIPPED, tmp_path / "recipes")
    for file in [*recipes.glob("paper-*"), *recipes.glob("hasani-*"), *recipes.glob("short-capsnet-*")]:
        settings = files.read_recipe(file)
        no_decoder = {"decoder": "none"} if settings["model"] != "matrix" else {}
        file.write_text(tomli_w.dumps(settings | SMALL[settings["model"]] | no_decoder | {"epochs": 2}))
    monkeypatch.setattr(files, "_SHIPPED", recipes)
