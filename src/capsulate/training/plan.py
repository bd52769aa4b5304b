"""From what a user asked for to data, a model and a recipe with every value settled. Nothing is written yet."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from capsulate.data import Dataset, Preprocessing, load_dataset
from capsulate.data.catalog import Part
from capsulate.inference import Classifier
from capsulate.inference.classifier import read_classifier
from capsulate.models import Model, create_model
from capsulate.models.base import too_small
from capsulate.training.budget import require_room_for_step, require_room_for_weights
from capsulate.training.callbacks import require_tensorboard
from capsulate.training.defaults import epochs_to_see, fit_to_data
from capsulate.training.devices import backend_of, choose_device, precision_on
from capsulate.training.distributed import process_count
from capsulate.training.parsing import read_settings
from capsulate.training.presets import compose, read_recipe, require_storable, settings_of
from capsulate.training.recipe import MOST_EPOCHS, Recipe
from capsulate.training.transfer import transfer
from capsulate.validation import require

_SMALL_DATA = 5_000
_IMAGES_TO_SEE = 25_000
_IMAGES_FOR_STATISTICS, _VALUES_FOR_STATISTICS = 2_000, 2**25
_PIXELS_WORTH_A_CHECK = 256**2


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    dataset: Dataset
    model: Model


def choose_recipe(
    recipe: str | os.PathLike[str] | None,
    changes: Mapping[str, Any],
    *,
    by_data: bool = True,
    also_asked: Mapping[str, Any] | None = None,
    fetch: bool = True,
) -> tuple[Recipe, Classifier | None]:
    """The recipe that a name or file and these changes make, and the model that it starts from, if any.

    Without a recipe or a model to start from, and unless `by_data` is off, the data chooses the defaults.
    """
    from_file, given = {} if recipe is None else read_recipe(os.fspath(recipe)), read_settings(changes)
    if (source := (from_file | given).get("start_from")) is None:
        choice, later = by_data and recipe is None, read_settings(also_asked or {})
        return fit_to_data(from_file, given, open_choice=choice, also_asked=later, fetch=fetch), None
    start = read_classifier(source)
    for layer in from_file, given:
        if layer.get("backbone") == "auto":
            del layer["backbone"]
    absolute = {"start_from": str(Path(source).resolve())}
    # A run's own recipe names its start, and already holds all that was taken from it or changed.
    layers = (settings_of(start), from_file) if "start_from" in from_file else (from_file, settings_of(start))
    return compose(*layers, given | absolute), start


def start_of(recipe: Recipe) -> Classifier | None:
    return None if recipe.start_from is None else read_classifier(recipe.start_from)


def dataset_of(recipe: Recipe, *, to_train: bool = False) -> Dataset:
    least = recipe.options().smallest_side()
    if recipe.size and 0 < min(recipe.size) < least:
        raise too_small(recipe.size, least)

    def admit(preprocessing: Preprocessing, train: Part) -> None:
        # The trainer checks again, so data that is read in a moment is spared building the model twice.
        if to_train and preprocessing.height * preprocessing.width > _PIXELS_WORTH_A_CHECK:
            model = _build(recipe, preprocessing, max(2, len(train.class_counts()))).to(choose_device(recipe))
            with backend_of(recipe):
                require_room_for_step(
                    model, math.ceil(min(_batch_size(recipe, len(train)), len(train)) / process_count())
                )

    return load_dataset(recipe.data, recipe, least, admit)


def _build(recipe: Recipe, preprocessing: Preprocessing, classes: int) -> Model:
    def build() -> Model:
        model = create_model(recipe.model, preprocessing.input_shape, classes, **recipe.architecture)
        return model.requires_grad_() if recipe.finetune else model

    require_room_for_weights(build)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        return build()


def _batch_size(recipe: Recipe, images: int) -> int:
    return recipe.batch_size or (32 if images < _SMALL_DATA else 64)


def make_plan(recipe: Recipe, start: Classifier | None = None, dataset: Dataset | None = None) -> Plan:
    """`dataset` saves loading the recipe's data again."""
    device = choose_device(recipe)  # which refuses a bad one before the data is read
    if recipe.tensorboard:
        require_tensorboard()
    dataset = dataset or dataset_of(recipe, to_train=True)
    require(
        dataset.val is not None or not (recipe.plateau or recipe.patience),
        "plateau and patience watch validation accuracy, and there is no validation split. Set them to 0.",
    )
    preprocessing, images = dataset.preprocessing, dataset.train
    model = _build(recipe, preprocessing, len(dataset.classes))
    sampled = min(_IMAGES_FOR_STATISTICS, _VALUES_FOR_STATISTICS // images[0].numel() + 1)
    model.standardize.fit(preprocessing.to_input(images[:: len(images) // sampled + 1]))
    if start is not None:
        transfer(start, model, dataset.classes)

    settled = replace(
        recipe,
        architecture=model.options.given(),
        data=dataset.source,
        multi_label=images.labels.ndim == 2,
        **preprocessing.as_options(),
        epochs=recipe.epochs or (MOST_EPOCHS if recipe.minutes else epochs_to_see(_IMAGES_TO_SEE, len(images))),
        batch_size=_batch_size(recipe, len(images)),
        precision=precision_on(device, recipe.precision),
    )
    require_storable(settled)
    return Plan(settled, dataset, model)
