"""What each contender learns from, and how it is scored. It is tuned on `val`, and confirmed on `test`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from capsulate.data import DataOptions, Dataset, Split, load_dataset, scan
from capsulate.data.readers.digits import distorted
from capsulate.inference import Classifier
from capsulate.options.recipe import Recipe
from capsulate.settings import read_request
from capsulate.settings.merging import merge
from capsulate.training.plan import load_data
from capsulate.training.run import Run

Stage = Literal["val", "test"]
Metrics = dict[str, float]

_MNIST_TEST_DIGITS = 10_000
_KNOWN_CLASSES, _KINDS = 6, ("near", "far")
_FOREIGN_IMAGES, _REFERENCE_IMAGES, _NEIGHBOUR = 1_000, 1_500, 3


@dataclass(frozen=True)
class Task:
    """Scored by accuracy, on the data's own splits."""

    settings: dict[str, Any] = field(hash=False)  # of `capsulate.train`

    metric: ClassVar[str] = "accuracy"

    def splits(self, data: Dataset) -> Dataset:
        return data

    def metrics(self, run: Run, data: Dataset, stage: Stage) -> Metrics:
        """Score a finished run. The first metric is the one to tune by."""
        return {self.metric: run.evaluation().metrics[self.metric].value}

    def columns(self, validated: Metrics) -> dict[str, str]:
        """Return the metric to show under each heading, given the metrics of validation."""
        return {self.metric: self.metric}


class Overlapping(Task):
    """Right where the two highest scores are the two digits. Each test digit comes first in one pair."""

    metric = "top_match"

    def splits(self, data: Dataset) -> Dataset:
        return replace(data, test=data.test.taken(torch.arange(_MNIST_TEST_DIGITS)))


class Distorted(Task):
    """Validation digits are distorted as test digits are, of which each counts once."""

    def splits(self, data: Dataset) -> Dataset:
        mnist = load_dataset(scan("mnist"), DataOptions(val_fraction=0)).train
        digits = distorted(mnist[len(data.train) :][:, 0], torch.Generator().manual_seed(1))
        val = replace(data.val, held=digits[:, None].numpy(), rows=np.arange(len(digits)))
        return replace(data, val=val, test=data.test.taken(torch.arange(_MNIST_TEST_DIGITS)))


@dataclass(frozen=True)
class NewViews(Task):
    """ETH-80. Objects 1 to 5 train from the familiar views and validate from the others, from which 6 to 10 test."""

    angle: Literal["azimuth", "elevation"]

    def splits(self, data: Dataset) -> Dataset:
        views = data.train
        polar, azimuth = (torch.tensor(views.columns[name].astype(int)) for name in ("polar", "azimuth"))
        is_known = torch.tensor([int(name[-2:]) <= 5 for name in views.columns["object"]])
        is_frontal = (polar > 0) & (torch.minimum(azimuth, 360 - azimuth) <= 63)
        is_familiar = is_frontal if self.angle == "azimuth" else polar == 90
        chosen = is_known & is_familiar, is_known & ~is_familiar, ~is_known & ~is_familiar
        train, val, test = (_where(views, mask) for mask in chosen)
        return replace(data, train=train, val=val, test=test)


@dataclass(frozen=True)
class Unfamiliar(Task):
    """Six classes train. By AUROC, each score tells them from the other four (near) and from another dataset (far)."""

    foreign: str

    def splits(self, data: Dataset) -> Dataset:
        known = {name: _where(split, split.labels < _KNOWN_CLASSES) for name, split in data.splits.items()}
        return replace(data, manifest=replace(data.manifest, classes=data.classes[:_KNOWN_CLASSES]), **known)

    @torch.no_grad()
    def metrics(self, run: Run, data: Dataset, stage: Stage) -> Metrics:
        classifier, reference = Classifier.open(run.path), data.train.at_most(_REFERENCE_IMAGES)
        own, foreign = (_named(name).splits[stage] for name in (self.settings["data"], self.foreign))
        inputs = {"known": data.splits[stage], "near": _where(own, own.labels >= _KNOWN_CLASSES), "far": foreign}
        model = classifier.model.eval()

        def trunk_means(split: Split) -> Tensor:
            batches = (model.prepare(classifier.preprocessing.to_input(batch)) for batch in split.batches(100))
            return torch.cat([model.trunk(batch).mean((2, 3)) for batch in batches])

        features, of_trunk, scores = classifier.infer(reference).embeddings, trunk_means(reference), {}
        for kind, split in inputs.items():
            split = split.at_most(_FOREIGN_IMAGES)
            seen = classifier.infer(split)
            in_trunk = _closeness(trunk_means(split), of_trunk, reference.labels)
            probabilities = (seen.logits / classifier.temperature).softmax(1)
            scores[kind] = {
                "probability": probabilities.amax(1),
                "logit": seen.logits.amax(1),
                "familiarity": classifier.calibration.familiarity(probabilities, seen.embeddings),
                **dict(_closeness(seen.embeddings, features, reference.labels)),
                **{f"trunk {name}": score for name, score in in_trunk},
            }
        metrics = {
            f"{kind}/{name}": _auroc(known, scores[kind][name])
            for kind in _KINDS
            for name, known in scores["known"].items()
        }
        near, far = (metrics[self.columns(metrics)[kind]] for kind in _KINDS)
        return {"mean_of_best": (near + far) / 2, **super().metrics(run, data, stage), **metrics}

    def columns(self, validated: Metrics) -> dict[str, str]:
        best = {kind: max((key for key in validated if key.startswith(kind)), key=validated.get) for kind in _KINDS}
        return best | {f"far, by {score}": f"far/{score}" for score in ("probability", "familiarity")}


def _closeness(features: Tensor, known: Tensor, labels: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The two usual feature distances, negated: by Lee et al. (2018), and by Sun et al. (2022)."""
    means = torch.stack([known[labels == label].mean(0) for label in labels.unique()])
    covariance = (known - means[labels]).double().T.cov()
    covariance += 1e-4 * covariance.diagonal().mean() * torch.eye(len(covariance))
    whitening = torch.linalg.cholesky(covariance).inverse().T.float()
    yield "mahalanobis", -torch.cdist(features @ whitening, means @ whitening).amin(1)
    directions = (torch.nn.functional.normalize(vectors) for vectors in (features, known))
    yield "neighbours", -torch.cdist(*directions).kthvalue(_NEIGHBOUR).values


def _auroc(known: Tensor, unknown: Tensor) -> float:
    return float(roc_auc_score([1] * len(known) + [0] * len(unknown), torch.cat([known, unknown])))


def _where(split: Split, chosen: Tensor) -> Split:
    return split.taken(chosen.nonzero()[:, 0])


@cache
def _named(name: str) -> Dataset:
    return load_dataset(scan(name), DataOptions())


def recipe_of(settings: dict[str, object]) -> Recipe:
    """Return the recipe of these settings over the model's own defaults, with no preset for the data."""
    return merge(*read_request(None, settings).layers)


@cache
def data_of(task: Task) -> Dataset:
    """Return the task's data, with one split for all seeds."""
    recipe = recipe_of(task.settings)
    return task.splits(load_data(recipe, scan(recipe.data, recipe)))


_FOLDER = Path(os.environ.get("CAPSULATE_DATA", ""))
_LEAN = {"trunk_widths": (16, 48, 64), "types": (8, 8, 16), "optimizer": "muon"}
_ETH_80 = _LEAN | {"data": str(_FOLDER / "eth-80/views.csv"), "val_fraction": 0, "size": (32, 32), "color": "grey"}
_VIEWS = _ETH_80 | {"epochs": 20, "shift": 0.1, "flip": True}
_DEEPER = _LEAN | {"trunk_widths": (16, 32, 48, 64), "trunk_strides": (2, 1, 2, 1), "trunk_window": 5}

TASKS: dict[str, Task] = {
    "unfamiliar-mnist": Unfamiliar(_LEAN | {"data": "mnist", "epochs": 1}, "fashion-mnist"),
    "unfamiliar-fashion-mnist": Unfamiliar(_LEAN | {"data": "fashion-mnist", "epochs": 1}, "mnist"),
    "multimnist": Overlapping(_DEEPER | {"data": "multimnist", "epochs": 3}),
    "affnist": Distorted(_DEEPER | {"data": "affnist-imitation", "epochs": 1}),
    "azimuths": NewViews(_VIEWS, "azimuth"),
    "elevations": NewViews(_VIEWS, "elevation"),
    "trashnet": Task({"model": "capsule-head", "data": str(_FOLDER / "trashnet")}),
}
