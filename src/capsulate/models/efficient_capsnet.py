"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge 2021)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import Conv2d, GroupNorm, LeakyReLU, Linear, Module, ReLU, Sequential, Upsample, functional as F

from capsulate.models.base import ModelOutput, Shape, Targets, TrunkAndHead
from capsulate.nn import BatchNorm, Capsules, Decoder, LayerSizes, Routing, VectorClassCapsules, Votes, margin_loss
from capsulate.options.later_models import EfficientCapsNetOptions

_CHILD_SIZE, _SIZE = 8, 16
_RECONSTRUCTION_WEIGHT = 0.392


def _squash(vectors: Tensor) -> Tensor:
    length = (vectors.square().sum(-1, keepdim=True) + 1e-20).sqrt()
    return (1 - (-length).exp()) * vectors / length


def _truncated_normal(weight: Tensor, inputs: int) -> Tensor:
    std = math.sqrt(2 / inputs) / 0.8796  # which the truncation narrows again
    return torch.nn.init.trunc_normal_(weight, 0, std, -2 * std, 2 * std)


@dataclass(frozen=True)
class _SelfAttention(Routing):
    """A vote counts by its agreement with the sum of all votes for that parent, and by a learned prior."""

    takes_iterations: ClassVar[bool] = False
    weigh_children: bool = False

    def initial_weight(self, sizes: LayerSizes) -> Tensor:
        return _truncated_normal(torch.empty(sizes.weight), sizes.children * sizes.child_size * sizes.parents)

    def initial_parameters(self, sizes: LayerSizes) -> dict[str, Tensor]:
        return {"prior": torch.zeros(sizes.children, sizes.parents)}

    def route(self, votes: Votes, iterations: int, biases: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        dense = votes.dense()
        agreement = (dense * dense.sum(3, keepdim=True)).sum(-1) / math.sqrt(_SIZE)
        poses = _squash(votes.combine(agreement.softmax(-1)) + (biases["prior"][..., None] * dense).sum(3))
        return poses, torch.zeros_like(poses[..., 0])


class _NorbDecoder(Module):
    def __init__(self, classes: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape, self.first, self.layers = shape, Linear(classes * _SIZE, 64), Sequential()
        for inputs, outputs in (1, 64), (64, 128), (128, 128):
            self.layers.extend([Upsample(scale_factor=2, mode="bilinear"), Conv2d(inputs, outputs, 3), LeakyReLU(0.2)])
        self.layers.append(Conv2d(128, shape[0], 3))

    def forward(self, poses: Tensor, chosen: Tensor) -> Tensor:
        present = chosen if chosen.ndim == 2 else F.one_hot(chosen, poses.shape[1])
        drawn = self.layers(self.first((poses * present[..., None]).flatten(1)).view(-1, 1, 8, 8)).sigmoid()
        return F.interpolate(drawn, self.shape[1:], mode="bilinear")


class EfficientCapsNet(TrunkAndHead):
    name = "efficient-capsnet"
    fixed_size = True

    def __init__(self, input_shape: Shape, classes: int, options: EfficientCapsNetOptions) -> None:
        super().__init__(input_shape, classes, options)
        channels, height, width = input_shape
        self.trunk = Sequential()
        for maps, (window, stride) in zip(options.trunk_widths, options.reductions(), strict=False):
            convolution = Conv2d(channels, maps, window, stride)
            _truncated_normal(convolution.weight, channels * window**2)
            norm = GroupNorm(maps, maps, 1e-3) if options.norb else BatchNorm(maps, 1e-3, 0.01)
            if options.norb:
                for parameter in norm.parameters():
                    torch.nn.init.uniform_(parameter, -0.05, 0.05)
            self.trunk.extend([convolution, LeakyReLU(0.3) if options.norb else ReLU(inplace=True), norm])
            channels, height, width = maps, (height - window) // stride + 1, (width - window) // stride + 1
        rows, columns = options.windows * 2 or (height, width)
        self.primary = Conv2d(channels, channels, (rows, columns), groups=channels)
        limit = math.sqrt(6 / ((channels + 1) * rows * columns))
        torch.nn.init.uniform_(self.primary.weight, -limit, limit)
        for module in self.modules():
            if isinstance(module, Conv2d) and module.bias is not None:
                torch.nn.init.zeros_(module.bias)
        self.head = VectorClassCapsules(channels // _CHILD_SIZE, classes, variant=_SelfAttention())
        self.decoder: Module | None = None
        if options.decoder != "none":
            self.decoder = _NorbDecoder(classes, input_shape) if options.norb else Decoder(classes, _SIZE, input_shape)

    def forward_capsules(self, features: Tensor) -> Capsules:
        weight, bias = self.primary.weight[:, 0], self.primary.get_parameter("bias")
        features = features[..., : weight.shape[1], : weight.shape[2]]
        # With one output position the convolution is a weighted sum, which is far quicker.
        summed = (features * weight).sum((2, 3)) + bias
        poses = self.head(_squash(summed.unflatten(1, (-1, _CHILD_SIZE))))
        return Capsules(poses, (poses.square().sum(-1) + 1e-7).sqrt())

    def forward_head(self, features: Tensor) -> ModelOutput:
        poses, lengths = self.forward_capsules(features)
        return ModelOutput(lengths, lengths, {"poses": poses})

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        loss = margin_loss(output.logits, targets.labels)
        if self.decoder is None:
            return loss
        assert targets.images is not None
        drawn = self.decoder(output.extras["poses"], targets.labels)
        return loss + _RECONSTRUCTION_WEIGHT * F.mse_loss(drawn, targets.images)
