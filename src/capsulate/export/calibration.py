"""The images on which an int8 export finds its ranges, and those on which it is then scored."""

import tomllib
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.data import Split, decode_images, find_images, load_dataset
from capsulate.data.paths import list_folder
from capsulate.data.readers.sources import require_in_place
from capsulate.files import PathLike
from capsulate.inference.classifier import Classifier
from capsulate.inference.model_file import MODEL_FILE, RECIPE_FILE
from capsulate.options.data import DataOptions, of_a_run
from capsulate.validation import require

_CALIBRATED, _SCORED = 1024, 10_000


class Examples(NamedTuple):
    images: Tensor  # uint8 [N, *held_shape]
    labelled: Split | None  # by the model's classes
    title: str  # of `labelled`


def examples_for(classifier: Classifier, data: PathLike | None) -> Examples:
    """Of `data`, which may be a folder of images without labels, or else of the model's own run."""
    preprocessing = classifier.preprocessing
    if data is None:
        options = _of_the_run(classifier._source)
    elif Path(data).is_dir() and not list_folder(Path(data))[0]:
        files = find_images([Path(data)])
        images = decode_images(files[:: len(files) // _CALIBRATED + 1], preprocessing).images
        require(len(images), f"{data} holds no readable image to calibrate on.")
        return Examples(images, None, "")
    else:
        options = DataOptions(data=str(data), limit=_CALIBRATED, multi_label=classifier._task.multilabel)
    dataset = load_dataset(options.data, replace(options, **preprocessing.as_options()))
    require(dataset.preprocessing == preprocessing, f"{options.data} has other channels than the model.")
    scored, images = (dataset.val or dataset.train).at_most(_SCORED), dataset.train.at_most(_CALIBRATED).images
    if not set(dataset.classes) <= set(classifier.classes):
        return Examples(images, None, "")
    places = torch.tensor([classifier.classes.index(name) for name in dataset.classes])
    several = scored.labels.ndim == 2
    labels = scored.labels @ F.one_hot(places, len(classifier.classes)) if several else places[scored.labels]
    title = ("validation images" if dataset.val else "training images") if data is None else f"images of {dataset.name}"
    return Examples(images, replace(scored, labels=labels), title)


def _of_the_run(source: Path | None) -> DataOptions:
    folder = source.parent if source and source.name == MODEL_FILE else source
    try:
        settings = tomllib.loads((folder / RECIPE_FILE).read_text(encoding="utf-8-sig")) if folder else {}
    except (OSError, ValueError):
        settings = {}
    require("data" in settings, "--int8 calibrates on images, and this model has no run to name them. Give --data.")
    settings = of_a_run(settings, folder or Path())
    options = DataOptions(**{each.name: settings[each.name] for each in fields(DataOptions) if each.name in settings})
    require_in_place(options.data)
    return options
