"""Capsules with inverted dot-product attention routing (Tsai et al. 2020)."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn import Conv2d, Identity, LayerNorm, Linear, Module, ModuleList, ReLU, Sequential, functional as F

from capsulate.models.base import ModelOutput, Shape, Targets, TrunkAndHead
from capsulate.nn import BatchNorm, Capsules, ConvCapsules, InvertedAttention
from capsulate.options.later_models import InvertedAttentionOptions

_SIZE = 16  # of a pose
_RULE = InvertedAttention(batch_norm="none", activations=False)


def _normed(inputs: int, outputs: int, window: int = 3, stride: int = 1) -> Sequential:
    return Sequential(Conv2d(inputs, outputs, window, stride, window // 2, bias=False), BatchNorm(outputs))


class _Block(Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.change = Sequential(*_normed(inputs, outputs, 3, stride), ReLU(inplace=True), *_normed(outputs, outputs))
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else Identity()

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.change(features) + self.shortcut(features))


def _trunk(channels: int, options: InvertedAttentionOptions) -> Sequential:
    trunk = Sequential()
    if options.trunk == "residual":
        first, second = options.trunk_widths
        trunk.extend([*_normed(channels, first), ReLU(), *(_Block(first, first) for _ in range(3))])
        trunk.extend([_Block(first, second, 2), *(_Block(second, second) for _ in range(3))])
        return trunk
    for stage, (inputs, outputs) in enumerate(pairwise([channels, *options.trunk_widths])):
        if options.trunk == "stem":
            trunk.append(Conv2d(inputs, outputs, 3, 2, 1))
        else:
            trunk.extend(_normed(inputs, outputs, 3, 1 + stage % 2))
        trunk.append(ReLU(inplace=True))
    return trunk


class InvertedAttentionNetwork(TrunkAndHead):
    name = "inverted-attention"
    fixed_size = True
    options: InvertedAttentionOptions

    def __init__(self, input_shape: Shape, classes: int, options: InvertedAttentionOptions) -> None:
        super().__init__(input_shape, classes, options)
        channels, height, width = input_shape
        types = options.types
        self.trunk = _trunk(channels, options)
        self.primary = Conv2d(options.trunk_widths[-1], types[0] * _SIZE, 1, bias=False)
        self.primary_norm = LayerNorm(_SIZE)
        for window, stride in options.reductions():
            height, width = (height - window) // stride + 1, (width - window) // stride + 1
        # Each layer's children, parents, window and stride.
        shapes = [(*pair, 3, 1 if layer else 2) for layer, pair in enumerate(pairwise(types))]
        # Each position has weights of its own, so the class layer sees the grid as one position of many types.
        shapes.append((height * width * types[-1], classes, 1, 1))
        self.layers = ModuleList(
            ConvCapsules(*shape, iterations=options.iterations[0], variant=_RULE) for shape in shapes
        )
        self.readout = Linear(_SIZE, 1)

    def _class_poses(self, features: Tensor) -> Tensor:
        """Return [N, classes, 16]."""
        primary = self.primary(features).movedim(1, 3).unflatten(3, (-1, _SIZE))
        poses: list[Tensor] = [self.primary_norm(primary)]
        count = len(self.layers)

        def routed(layer: int, earlier: Tensor | None, iterations: int | None) -> Tensor:
            below = poses[layer].flatten(1, 3)[:, None, None] if layer == count - 1 else poses[layer]
            parents: Capsules = self.layers[layer](Capsules(below, torch.ones_like(below[..., 0])), earlier, iterations)
            return parents.poses

        for layer in range(count):
            poses.append(routed(layer, None, None if self.options.sequential else 1))
        # Then all layers step at once, each from the last iteration's poses. A step rises one layer an iteration,
        # so those that could no longer reach the classes are left out.
        concurrent_steps = 0 if self.options.sequential else cast(int, self.layers[-1].iterations) - 1
        for steps_left in range(concurrent_steps, 0, -1):
            for layer in reversed(range(max(0, count - steps_left), count)):
                poses[layer + 1] = routed(layer, poses[layer + 1], 1)
        return poses[-1].flatten(1, 3)

    def forward_head(self, features: Tensor) -> ModelOutput:
        logits = self.readout(self._class_poses(features))[..., 0]
        return ModelOutput(logits, logits)

    def forward_capsules(self, features: Tensor) -> Capsules:
        poses = self._class_poses(features)
        return Capsules(poses, self.scores(self.readout(poses)[..., 0]))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        return targets.cross_entropy(output.logits)
