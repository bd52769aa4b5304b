"""What a trainer hands to its model: images, or the features that a frozen backbone made of them once."""

from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from capsulate import console
from capsulate.data import Split, augment
from capsulate.inference.scoring import ModelOutput, infer, quick_program
from capsulate.inference.tensor_file import checksum
from capsulate.models.linear_probe import LinearProbe
from capsulate.training.devices import autocast
from capsulate.training.distributed import Distributed
from capsulate.training.feature_file import FeatureFile
from capsulate.training.plan import Plan

_AUGMENTED_VIEWS = 3
_IMAGES_AT_ONCE = 8
_ROWS_AT_ONCE = 128
_ROWS_FOR_CENTRING, _VALUES_FOR_THE_PROBE = 256, 2**25


class ImageLoader:
    def __init__(self, plan: Plan, device: torch.device, peers: Distributed) -> None:
        train = plan.dataset.train
        self.plan, self.device, self.peers = plan, device, peers
        # A GPU holds its own copy of images that are in memory, so that a step need not wait for them.
        self.images = train if device.type == "cpu" or isinstance(train.held, np.memmap) else train.images.to(device)
        self.labels = train.labels.to(device)

    def batch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """This process's share of these training images, augmented."""
        dataset, own = self.plan.dataset, self.peers.own
        if dataset.redraw:
            images = dataset.redraw(self.images[indices].to(generator.device), self.labels[indices], generator)[own]
        else:
            images = self.images[indices[own]]
        return augment(images.to(self.device), self.plan.recipe, dataset.preprocessing, generator, (len(indices), own))

    def evidence(self, split: Split) -> ModelOutput:
        """Of this process's share."""
        model, own = self.plan.model, split.taken(torch.arange(len(split))[self.peers.own])
        return infer(model, own, self.plan.dataset.preprocessing, quick_program(model))


class OneImageLoader(ImageLoader):
    """The features of one image, over and over, to time a head without its backbone."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.features = plan.model.encode(plan.dataset.preprocessing.to_input(plan.dataset.train[:1]).to(device))

    def batch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        return self.features.expand(len(indices), -1, -1)


class FeatureLoader:
    """With augmentation, each training image has a few fixed views beside itself, and a step draws one."""

    def __init__(self, plan: Plan, folder: Path, peers: Distributed) -> None:
        assert isinstance(plan.model, LinearProbe)
        self.peers = peers
        self.plan, self.model, self.device = plan, plan.model, plan.model.trunk.mean.device
        key = [self.model.options.backbone_description, self.model.input_shape, plan.recipe.precision]
        self.file = FeatureFile(folder, checksum({"key": key}, self.model.trunk.state_dict()), self.model.feature_shape)
        self.rows: WeakKeyDictionary[Split, Tensor] = WeakKeyDictionary()
        train, splits = plan.dataset.train, plan.dataset.splits.values()
        views = _AUGMENTED_VIEWS * bool(plan.recipe.changes_images or plan.recipe.margin)
        generator = torch.Generator().manual_seed(plan.recipe.seed)
        with console.progress("Running the backbone", sum(map(len, splits)) + views * len(train)) as self.advance:
            self.rows.update({split: self._encoded(split) for split in splits})
            self.views = torch.stack([self.rows[train], *(self._encoded(train, generator) for _ in range(views))])
        self.advance = lambda images: None

    def batch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        views = torch.randint(len(self.views), indices.shape, generator=generator, device=indices.device)
        return self.file[self.views[views.cpu(), indices.cpu()][self.peers.own]].to(self.device)

    def evidence(self, split: Split) -> ModelOutput:
        rows = (self.rows[split] if split in self.rows else self._encoded(split))[self.peers.own]
        preprocessing = self.plan.dataset.preprocessing
        return ModelOutput.joined(
            [infer(self.model, self.file[each], preprocessing) for each in rows.split(_ROWS_AT_ONCE)]
        )

    def solve_probe(self) -> None:
        """On every view, or on a random share of them that fits in memory."""
        centring, probe, labels = self.model.centring, self.model.probe, self.plan.dataset.train.labels
        order = torch.randperm(self.views.numel(), generator=torch.Generator().manual_seed(0))
        order = order[: _VALUES_FOR_THE_PROBE // probe.weight.shape[1]]
        rows, chosen = self.views.flatten()[order], labels[order % len(labels)]
        centring.fit(self.file[rows[:_ROWS_FOR_CENTRING]].to(self.device))
        summary = torch.cat([centring.summary(self.file[each].to(self.device)) for each in rows.split(_ROWS_AT_ONCE)])
        rarities = self.plan.dataset.train.sample_weights()[order % len(labels)]
        weights = rarities if self.plan.recipe.balance else torch.ones(len(rows))
        probe.solve(summary, chosen.to(self.device), (weights * len(labels) / weights.sum()).to(self.device))

    def _encoded(self, split: Split, generator: torch.Generator | None = None) -> Tensor:
        """The rows of its images as they are or, with a generator, augmented."""
        recipe, preprocessing = self.plan.recipe, self.plan.dataset.preprocessing

        def batches() -> Iterator[Tensor]:
            for held in split.batches(_IMAGES_AT_ONCE):
                images = augment(held, recipe, preprocessing, generator) if generator else preprocessing.to_input(held)
                yield images.mul_(255).round_().byte()
                self.advance(len(held))

        with torch.no_grad(), autocast(recipe, self.device):
            return self.file.rows(batches(), lambda images: self.model.encode(images.to(self.device) / 255))
