"""Self-routing capsule networks (Hahn, Pyeon and Kim 2019)."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Conv2d, Module, ModuleList, ReLU, Sequential, functional as F

from capsulate.models.base import ModelOutput, Shape, Targets, TrunkAndHead
from capsulate.nn import BatchNorm, Capsules, ConvCapsules, LayerSizes, SelfRouting
from capsulate.options.later_models import SelfRoutingOptions

_SIZE = 16  # of a pose


@dataclass(frozen=True)
class _Published(SelfRouting):
    """Its votes are linear maps of whole poses. The class layer has none."""

    batch_norm: Literal["none", "plain", "affine"] = "none"
    size: int = _SIZE

    def initial_weight(self, sizes: LayerSizes) -> Tensor:
        limit = math.sqrt(6 / (_SIZE**2 * sizes.parents))
        return torch.empty(sizes.children, sizes.parents, _SIZE, self.size).uniform_(-limit, limit)


def _normed(inputs: int, outputs: int, stride: int = 1) -> Sequential:
    convolution = Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    torch.nn.init.kaiming_uniform_(convolution.weight)
    return Sequential(convolution, BatchNorm(outputs))


class _Block(Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.change = Sequential(*_normed(inputs, outputs, stride), ReLU(inplace=True), *_normed(outputs, outputs))
        self.stride, self.added = stride, outputs - inputs

    def forward(self, features: Tensor) -> Tensor:
        shortcut = features[..., :: self.stride, :: self.stride]
        if self.added:
            shortcut = F.pad(shortcut, (0, 0, 0, 0, self.added // 2, self.added - self.added // 2))
        return F.relu(self.change(features) + shortcut)


class SelfRoutingNetwork(TrunkAndHead):
    name = "self-routing"
    fixed_size = True

    def __init__(self, input_shape: Shape, classes: int, options: SelfRoutingOptions) -> None:
        super().__init__(input_shape, classes, options)
        channels, height, width = input_shape
        self.trunk = Sequential()
        if options.trunk_depth:
            self.trunk.extend([*_normed(channels, options.trunk_widths[0]), ReLU(inplace=True)])
            channels = options.trunk_widths[0]
        for maps, stride in zip(options.trunk_widths, options.trunk_strides, strict=True):
            if options.trunk_depth:
                others = (_Block(maps, maps, 1) for _ in range(options.trunk_depth // 2 - 1))
                self.trunk.extend([_Block(channels, maps, stride), *others])
            else:
                self.trunk.extend([*_normed(channels, maps, stride), ReLU(inplace=True)])
            channels = maps
        self.pose, self.activation = _normed(channels, options.types[0] * _SIZE), _normed(channels, options.types[0])
        self.convolutional = ModuleList(
            ConvCapsules(*pair, 3, 2, padding=1, variant=_Published()) for pair in pairwise(options.types)
        )
        self.norms = ModuleList(BatchNorm(types * _SIZE) for types in options.types[1:])
        for _, stride in options.reductions():
            height, width = math.ceil(height / stride), math.ceil(width / stride)
        # Each position has weights of its own, so the class layer sees the grid as one position of many types.
        self.head = ConvCapsules(height * width * options.types[-1], classes, 1, variant=_Published(size=0))

    def _last_children(self, features: Tensor) -> Capsules:
        poses = self.pose(features).movedim(1, 3).unflatten(3, (-1, _SIZE))
        activations = self.activation(features).movedim(1, 3).sigmoid()
        for layer, norm in zip(self.convolutional, self.norms, strict=True):
            poses, activations = layer(Capsules(poses, activations))
            poses = norm(poses.flatten(0, 2).flatten(1)).view_as(poses)
        return Capsules(poses.flatten(1, 3)[:, None, None], activations.flatten(1)[:, None, None])

    def forward_head(self, features: Tensor) -> ModelOutput:
        """The logits are the logarithms of the activations, which sum to 1."""
        _, activation_logits = self.head.route(self._last_children(features))
        logits = F.logsigmoid(activation_logits.flatten(1))
        return ModelOutput(logits, logits)

    def forward_capsules(self, features: Tensor) -> Capsules:
        """The class capsules have no poses, so each is just its activation."""
        activations = self.head(self._last_children(features)).activations.flatten(1)
        return Capsules(activations[..., None], activations)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.exp()

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        return targets.task.share_loss(output.logits, targets.labels).mean()
