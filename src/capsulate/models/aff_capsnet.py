"""Aff-CapsNets (Gu and Tresp 2020): CapsNet with one transformation for all children, and no routing.

This file uses only the public interface.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Conv2d, Parameter, ReLU, Sequential

from capsulate import CapsulateError, Model, Options, nn

_CHILD_SIZE, _SIZE = 8, 16
_RECONSTRUCTION_WEIGHT = 0.0005


@dataclass(frozen=True)
class AffOptions(Options):
    trunk_widths: tuple[int, ...] = (256,)
    types: tuple[int, ...] = (32,)
    decoder: Literal["plain", "none"] = "plain"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.trunk_widths) == len(self.types) == 1:
            raise CapsulateError("This model takes 1 value for trunk_widths, and 1 for types.")

    def reductions(self) -> Iterable[tuple[int, int]]:
        return [(9, 1), (9, 2)]


class AffCapsNet(Model):
    """Only its decoder is tied to one size of image."""

    name, options_type = "aff-capsnet", AffOptions

    def __init__(self, input_shape: tuple[int, int, int], classes: int, options: AffOptions) -> None:
        super().__init__(input_shape, classes, options)
        [maps], [types] = options.trunk_widths, options.types
        self.trunk = Sequential(Conv2d(input_shape[0], maps, 9), ReLU(inplace=True))
        self.primary = nn.VectorPrimaryCapsules(maps, types)
        children = self.primary.count(input_shape[1] - 8, input_shape[2] - 8)
        self.head = torch.nn.ParameterDict({"weight": Parameter(torch.randn(classes, _CHILD_SIZE, _SIZE))})
        with torch.no_grad():  # small enough that the sum over all children begins far from the squash's limit
            self.head["weight"] *= classes / children
        self.decoder = None if options.decoder == "none" else nn.Decoder(classes, _SIZE, input_shape)

    def capsules(self, images: Tensor) -> nn.Capsules:
        total = self.primary(self.trunk(self.prepare(images))).sum(1)
        poses = nn.squash(torch.einsum("nk,jkd->njd", total, self.head["weight"]) / self.classes)
        return nn.Capsules(poses, torch.linalg.vector_norm(poses, dim=-1))

    def logits(self, images: Tensor) -> Tensor:
        return self.capsules(images).activations

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        poses, lengths = self.capsules(images)
        loss = nn.margin_loss(lengths, labels)
        if self.decoder is None or images.shape[1:] != self.input_shape:
            return loss
        drawn: Tensor = self.decoder(poses, labels)
        return loss + _RECONSTRUCTION_WEIGHT * (drawn - images).square().sum((1, 2, 3)).mean()
