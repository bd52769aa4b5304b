"""The images on which an int8 export finds its ranges, and those on which it is then scored."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from capsulate.data import Dataset, Split, announce, decode_images, find_images, load_dataset, scan
from capsulate.data.paths import list_folder
from capsulate.files import PathLike
from capsulate.inference import Classifier
from capsulate.inference.model_file import MODEL_FILE
from capsulate.options.data import DataOptions
from capsulate.settings.files import RECIPE_FILE
from capsulate.training.run import Run
from capsulate.validation import require

_CALIBRATED, _SCORED = 1024, 10_000


class Examples(NamedTuple):
    images: Tensor  # decoded
    labelled: Split | None  # by the model's classes
    title: str  # of `labelled`


def examples_for(classifier: Classifier, data: PathLike | None) -> Examples:
    """Return examples from `data`, which may be a folder of images without labels, or else from the model's own run."""
    if data is None:
        dataset = _dataset_of_its_run(classifier)
        return _from_dataset(classifier, dataset, "validation images" if dataset.val else "training images")
    if Path(data).is_dir() and not list_folder(Path(data))[0]:
        files = find_images([Path(data)])
        images = decode_images(files[:: len(files) // _CALIBRATED + 1], classifier.preprocessing).images
        require(len(images), f"{data} holds no readable image to calibrate on.")
        return Examples(images, None, "")
    options = DataOptions(limit=_CALIBRATED, **classifier.calibration.task.settings)
    manifest = scan(data, options)
    dataset = load_dataset(manifest, options, preprocessing=classifier.preprocessing)
    announce([*manifest.notices, *dataset.notices])
    return _from_dataset(classifier, dataset, f"images of {dataset.name}")


def _dataset_of_its_run(classifier: Classifier) -> Dataset:
    source = classifier.source
    folder = source.parent if source and source.name == MODEL_FILE else source
    require(
        folder and (folder / RECIPE_FILE).is_file(),
        "--int8 calibrates on images, and this model has no run to name them. Give --data.",
    )
    assert folder is not None
    run = Run(folder)
    return load_dataset(run.manifest(), run.recipe)


def _from_dataset(classifier: Classifier, dataset: Dataset, title: str) -> Examples:
    require(dataset.preprocessing == classifier.preprocessing, f"{dataset.source} is not read as the model reads it.")
    images = dataset.train.at_most(_CALIBRATED).images
    if not set(dataset.classes) <= set(classifier.classes):
        return Examples(images, None, "")
    scored = (dataset.val or dataset.train).at_most(_SCORED)
    places = torch.tensor([classifier.classes.index(name) for name in dataset.classes])
    labels = classifier.calibration.task.renumber(scored.labels, places, len(classifier.classes))
    return Examples(images, replace(scored, labels=labels), title)
