"""Self-routing capsule networks (Hahn, Pyeon and Kim 2019). This file uses only the public interface."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Conv2d, Module, ModuleList, ReLU, Sequential, functional as F

from capsulate import CapsulateError, Model, Options, nn

_SIZE = 16  # of a pose


@dataclass(frozen=True)
class SelfRoutingOptions(Options):
    """SR-1 on ResNet-20. A second of `types` gives SR-2, and the `plain` trunk is that of smallNORB."""

    trunk: Literal["plain", "residual"] = "residual"
    trunk_widths: tuple[int, ...] = ()
    trunk_strides: tuple[int, ...] = ()
    trunk_depth: int | None = None
    types: tuple[int, ...] = (32,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trunk == "residual":
            self.set_defaults(trunk_widths=(16, 32, 64), trunk_depth=6)
            self.set_defaults(trunk_strides=(1, *[2] * (len(self.trunk_widths) - 1)))
            if (self.trunk_depth or 0) % 2 or list(self.trunk_widths) != sorted(self.trunk_widths):
                raise CapsulateError("This residual trunk takes an even trunk_depth, and trunk_widths that never fall.")
        else:
            self.set_defaults(trunk_widths=(16, 32, 32, 64, 64, 128))
            self.set_defaults(trunk_strides=tuple(1 + stage % 2 for stage in range(len(self.trunk_widths))))
            if self.trunk_depth:
                raise CapsulateError("trunk_depth is an option of the residual trunk only.")
        if len(self.trunk_strides) != len(self.trunk_widths) or not self.types:
            raise CapsulateError("trunk_strides takes a value for each trunk width, and types at least one.")

    def reductions(self) -> Iterable[tuple[int, int]]:
        return [(1, stride) for stride in (*self.trunk_strides, *[2] * (len(self.types) - 1))]


@dataclass(frozen=True)
class _Published(nn.SelfRouting):
    """Its votes are linear maps of whole poses. The class layer has none."""

    batch_norm: Literal["none", "plain", "affine"] = "none"
    size: int = _SIZE

    def initial_weight(self, sizes: nn.LayerSizes) -> Tensor:
        limit = math.sqrt(6 / (_SIZE**2 * sizes.parents))
        return torch.empty(sizes.children, sizes.parents, _SIZE, self.size).uniform_(-limit, limit)


def _normed(inputs: int, outputs: int, stride: int = 1) -> Sequential:
    convolution = Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    torch.nn.init.kaiming_uniform_(convolution.weight)
    return Sequential(convolution, nn.BatchNorm(outputs))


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


class SelfRoutingNetwork(Model):
    name, options_type, fixed_size = "self-routing", SelfRoutingOptions, True

    def __init__(self, input_shape: tuple[int, int, int], classes: int, options: SelfRoutingOptions) -> None:
        super().__init__(input_shape, classes, options)
        (channels, height, width), self.trunk = input_shape, Sequential()
        if options.trunk_depth:
            self.trunk.extend([*_normed(channels, channels := options.trunk_widths[0]), ReLU(inplace=True)])
        for maps, stride in zip(options.trunk_widths, options.trunk_strides, strict=True):
            if options.trunk_depth:
                others = (_Block(maps, maps, 1) for _ in range(options.trunk_depth // 2 - 1))
                self.trunk.extend([_Block(channels, maps, stride), *others])
            else:
                self.trunk.extend([*_normed(channels, maps, stride), ReLU(inplace=True)])
            channels = maps
        self.pose, self.activation = _normed(channels, options.types[0] * _SIZE), _normed(channels, options.types[0])
        self.convolutional = ModuleList(
            nn.ConvCapsules(*pair, 3, 2, padding=1, variant=_Published()) for pair in pairwise(options.types)
        )
        self.norms = ModuleList(nn.BatchNorm(types * _SIZE) for types in options.types[1:])
        for _, stride in options.reductions():
            height, width = -(-height // stride), -(-width // stride)
        # Each position has weights of its own, so the class layer sees the grid as one position of many types.
        self.head = nn.ConvCapsules(height * width * options.types[-1], classes, 1, variant=_Published(size=0))

    def _last_children(self, images: Tensor) -> nn.Capsules:
        features = self.trunk(self.prepare(images))
        poses = self.pose(features).movedim(1, 3).unflatten(3, (-1, _SIZE))
        activations = self.activation(features).movedim(1, 3).sigmoid()
        for layer, norm in zip(self.convolutional, self.norms, strict=True):
            poses, activations = layer(nn.Capsules(poses, activations))
            poses = norm(poses.flatten(0, 2).flatten(1)).view_as(poses)
        return nn.Capsules(poses.flatten(1, 3)[:, None, None], activations.flatten(1)[:, None, None])

    def logits(self, images: Tensor) -> Tensor:
        """The logarithms of the activations, which sum to 1."""
        return F.logsigmoid(self.head.route(self._last_children(images))[1].flatten(1))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.exp()

    def capsules(self, images: Tensor) -> nn.Capsules:
        """They have no poses, so each is just its activation."""
        activations = self.head(self._last_children(images)).activations.flatten(1)
        return nn.Capsules(activations[..., None], activations)

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        """Several labels share the one unit of activation."""
        targets = labels if labels.ndim == 1 else labels / labels.sum(1, keepdim=True).clamp_min(1)
        return F.cross_entropy(self.logits(images), targets)
