"""Aff-CapsNets (Gu and Tresp 2020): CapsNet with one transformation for all children, and no routing."""

import torch
from torch import Tensor, nn

from capsulate.models.base import ModelOutput, Shape, Targets, TrunkAndHead
from capsulate.nn import Capsules, Decoder, VectorPrimaryCapsules, margin_loss, squash
from capsulate.options.later_models import AffCapsNetOptions

_CHILD_SIZE, _SIZE = 8, 16
_RECONSTRUCTION_WEIGHT = 0.0005


class AffCapsNet(TrunkAndHead):
    """Only its decoder is tied to one size of image."""

    name = "aff-capsnet"

    def __init__(self, input_shape: Shape, classes: int, options: AffCapsNetOptions) -> None:
        super().__init__(input_shape, classes, options)
        channels, height, width = input_shape
        maps = options.trunk_widths[0]
        self.trunk = nn.Sequential(nn.Conv2d(channels, maps, 9), nn.ReLU(inplace=True))
        self.primary = VectorPrimaryCapsules(maps, options.types[0])
        # Small enough that the sum over all children begins far from the squash's limit.
        scale = classes / self.primary.count(height - 8, width - 8)
        self.head = nn.ParameterDict({"weight": nn.Parameter(scale * torch.randn(classes, _CHILD_SIZE, _SIZE))})
        self.decoder = None if options.decoder == "none" else Decoder(classes, _SIZE, input_shape)

    def forward_capsules(self, features: Tensor) -> Capsules:
        total = self.primary(features).sum(1)
        poses = squash(torch.einsum("nk,jkd->njd", total, self.head["weight"]) / self.classes)
        return Capsules(poses, torch.linalg.vector_norm(poses, dim=-1))

    def forward_head(self, features: Tensor) -> ModelOutput:
        poses, lengths = self.forward_capsules(features)
        return ModelOutput(lengths, lengths, {"poses": poses})

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        loss = margin_loss(output.logits, targets.labels)
        if self.decoder is None or targets.images is None or targets.images.shape[1:] != self.input_shape:
            return loss
        drawn: Tensor = self.decoder(output.extras["poses"], targets.labels)
        return loss + _RECONSTRUCTION_WEIGHT * (drawn - targets.images).square().sum((1, 2, 3)).mean()
