"""What a trainer hands to its model: images, or the features that a frozen trunk made of them once."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from capsulate import console
from capsulate.data import Split, augment
from capsulate.inference.folding import is_worth_folding
from capsulate.inference.scoring import infer, infer_from_features
from capsulate.inference.tensor_file import checksum
from capsulate.lowered import lower
from capsulate.models import ModelOutput
from capsulate.models.base import CachedExamples
from capsulate.training.distributed import Distributed
from capsulate.training.feature_file import FeatureFile
from capsulate.training.plan import Plan

_AUGMENTED_VIEWS = 3
_IMAGES_AT_ONCE = 8
_ROWS_AT_ONCE = 128
_MOST_CACHED_VALUES = 2**19  # of one image, which is a megabyte on disk


class ImageLoader:
    gives_features: ClassVar[bool] = False

    def __init__(self, plan: Plan, device: torch.device, distributed: Distributed) -> None:
        self.plan, self.device, self.distributed = plan, device, distributed
        self.labels = plan.dataset.train.labels.to(device)

    @cached_property
    def images(self) -> Split | Tensor:
        """A GPU gets its own copy of images that are in memory, so that a step need not wait for them."""
        train = self.plan.dataset.train
        return (
            train if self.device.type == "cpu" or isinstance(train.pixels, np.memmap) else train.images.to(self.device)
        )

    def batch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """Return this process's share of these training images, augmented, as floats [N, *input_shape]."""
        dataset, own = self.plan.dataset, self.distributed.own
        if dataset.redraw:
            images = dataset.redraw(self.images[indices].to(self.device), self.labels[indices], generator)[own]
        else:
            images = self.images[indices[own]].to(self.device)
        return augment(images, self.plan.recipe, dataset.preprocessing, generator, (len(indices), own))

    def infer(self, split: Split) -> ModelOutput:
        """Return the model's output for this process's share of a split."""
        model = self.plan.model
        share = split.taken(torch.arange(len(split))[self.distributed.own])
        return infer(model, share, self.plan.dataset.preprocessing, lower(model) if is_worth_folding(model) else None)


class FeatureLoader:
    """With augmentation, each training image has a few fixed views beside itself, and a step draws one."""

    gives_features: ClassVar[bool] = True

    def __init__(self, plan: Plan, device: torch.device, distributed: Distributed, file: FeatureFile) -> None:
        self.plan, self.device, self.distributed, self.file = plan, device, distributed, file
        recipe, train, splits = plan.recipe, plan.dataset.train, plan.dataset.splits.values()
        views = _AUGMENTED_VIEWS if recipe.changes_images or recipe.margin else 0
        generator = torch.Generator().manual_seed(recipe.seed)
        with console.progress("Running the frozen trunk", sum(map(len, splits)) + views * len(train)) as self.advance:
            # The rows of the file: for each row of the decoded images, and for each view [views, training images].
            self.rows = torch.zeros(len(train.pixels), dtype=torch.int64)
            for split in splits:
                self.rows[split.rows] = self._encode(split)
            augmented = [self._encode(train, generator) for _ in range(views)]
            self.views = torch.stack([self.rows[train.rows], *augmented])

    def of_fold(self, plan: Plan, trained: Tensor) -> Self:
        """Return a loader of the same features, for a plan that trains only on the images at positions `trained`."""
        loader = copy.copy(self)
        loader.plan, loader.views = plan, self.views[:, trained]
        return loader

    def batch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """Return the features of this process's share of these training images."""
        views = torch.randint(len(self.views), indices.shape, generator=generator, device=indices.device)
        rows = self.views[views.cpu(), indices.cpu()]
        return self.file[rows[self.distributed.own]].to(self.device)

    def infer(self, split: Split) -> ModelOutput:
        """Return the model's output for this process's share of any images of the dataset."""
        rows = self.rows[split.rows]
        return infer_from_features(self.plan.model, self._batches(rows[self.distributed.own]))

    def draw(self, count: int) -> CachedExamples:
        """Return at most `count` of all the views. A smaller count gives the first of a larger one's."""
        train = self.plan.dataset.train
        order = torch.randperm(self.views.numel(), generator=torch.Generator().manual_seed(0))[:count]
        images = order % len(train)
        weights = train.sample_weights()[images] if self.plan.recipe.balance else torch.ones(len(order))
        weights = weights * len(train) / weights.sum()
        batches = self._batches(self.views.flatten()[order])
        return CachedExamples(batches, train.labels[images].to(self.device), weights.to(self.device))

    def _batches(self, rows: Tensor) -> Iterator[Tensor]:
        return (self.file[part].to(self.device) for part in rows.split(_ROWS_AT_ONCE))

    def _encode(self, split: Split, generator: torch.Generator | None = None) -> Tensor:
        """Return the rows of a split's images as they are or, with a generator, augmented. New ones pass the trunk."""
        recipe, model, preprocessing = self.plan.recipe, self.plan.model, self.plan.dataset.preprocessing

        def batches() -> Iterator[Tensor]:
            for pixels in split.batches(_IMAGES_AT_ONCE):
                images = (
                    augment(pixels, recipe, preprocessing, generator) if generator else preprocessing.to_input(pixels)
                )
                yield images if preprocessing.is_deep else images.mul_(255).round_().byte()
                self.advance(len(pixels))

        def encode(images: Tensor) -> Tensor:
            images = images.to(self.device)
            return model.forward_features(images if preprocessing.is_deep else images / 255)

        model.eval()
        with torch.no_grad():  # and without autocast, so that they are the features that prediction has
            return self.file.rows(batches(), encode)


def open_feature_file(plan: Plan, folder: Path) -> FeatureFile | None:
    """Return the file for the features of the plan's trunk, or None if they cannot be cached or are too large.

    Its name depends on all that decides the features and on nothing else, so that a sweep's heads share it.
    """
    model, trunk = plan.model, plan.model.cacheable_trunk()
    if trunk is None:
        return None
    shape = model.feature_shape()
    if math.prod(shape) > _MOST_CACHED_VALUES:
        return None
    description = {
        "trunk": repr(trunk),
        "input": model.input_shape,
        "standardize": model.standardize.mode,
        "precision": model.trunk_precision,
    }
    # Half precision would round away the faint differences between deep images.
    dtype = np.dtype("<f4" if plan.dataset.preprocessing.is_deep else "<f2")
    if plan.dataset.preprocessing.is_deep:
        description["features"] = dtype.name
    tensors = trunk.state_dict(prefix="trunk.") | model.standardize.state_dict(prefix="standardize.")
    return FeatureFile(folder, checksum(description, tensors), shape, dtype)
