"""Capsules with inverted dot-product attention routing (Tsai et al. 2020). This file uses only the public interface."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, cast

import torch
from torch import Tensor
from torch.nn import Conv2d, Identity, LayerNorm, Linear, Module, ModuleList, ReLU, Sequential, functional as F

from capsulate import CapsulateError, Model, Options, nn, option

_SIZE = 16  # of a pose
_RULE = nn.InvertedAttention(batch_norm="none", activations=False)


@dataclass(frozen=True)
class InvertedAttentionOptions(Options):
    """The `stem` trunk is the paper's simple backbone. The `plain` one is ours: every second convolution halves."""

    trunk: Literal["stem", "plain", "residual"] = "stem"
    trunk_widths: tuple[int, ...] = ()
    types: tuple[int, ...] = (32, 32, 32)
    iterations: tuple[int, ...] = (2,)
    sequential: bool = option("Architecture", "For inverted-attention: finish each layer before the next", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_defaults(trunk_widths={"stem": (256,), "plain": (16, 32, 32, 64), "residual": (64, 128)}[self.trunk])
        if len(self.iterations) != 1 or not self.types or (self.trunk == "residual" and len(self.trunk_widths) != 2):
            raise CapsulateError("This model takes 1 value for iterations, some types, and 2 residual trunk_widths.")

    def reductions(self) -> Iterable[tuple[int, int]]:
        halvings = len(self.trunk_widths) // (1 if self.trunk == "stem" else 2)
        return [(1, 2)] * halvings + [(3, 1 if layer else 2) for layer in range(len(self.types) - 1)]


def _normed(inputs: int, outputs: int, window: int = 3, stride: int = 1) -> Sequential:
    return Sequential(Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm(outputs))


class _Block(Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.change = Sequential(*_normed(inputs, outputs, 3, stride), ReLU(inplace=True), *_normed(outputs, outputs))
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else Identity()

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.change(features) + self.shortcut(features))


class InvertedAttentionNetwork(Model):
    name, options_type, fixed_size = "inverted-attention", InvertedAttentionOptions, True
    options: InvertedAttentionOptions

    def __init__(self, input_shape: tuple[int, int, int], classes: int, options: InvertedAttentionOptions) -> None:
        super().__init__(input_shape, classes, options)
        (channels, height, width), widths, types = input_shape, options.trunk_widths, options.types
        if options.trunk == "stem":
            pairs = pairwise([channels, *widths])
            self.trunk = Sequential(*(each for pair in pairs for each in (Conv2d(*pair, 3, 2, 1), ReLU(inplace=True))))
        elif options.trunk == "plain":
            stages = (_normed(*pair, 3, 1 + stage % 2) for stage, pair in enumerate(pairwise([channels, *widths])))
            self.trunk = Sequential(*(each for stage in stages for each in (*stage, ReLU(inplace=True))))
        else:
            first, second = widths
            self.trunk = Sequential(*_normed(channels, first), ReLU(), *(_Block(first, first) for _ in range(3)))
            self.trunk.extend([_Block(first, second, 2), *(_Block(second, second) for _ in range(3))])
        self.primary, self.primary_norm = Conv2d(widths[-1], types[0] * _SIZE, 1, bias=False), LayerNorm(_SIZE)
        for window, stride in options.reductions():
            height, width = (height - window) // stride + 1, (width - window) // stride + 1
        # Each position has weights of its own, so the class layer sees the grid as one position of many types.
        shapes = [(*pair, 3, 1 if layer else 2) for layer, pair in enumerate(pairwise(types))]
        shapes.append((height * width * types[-1], classes, 1, 1))
        self.layers = ModuleList(
            nn.ConvCapsules(*each, iterations=options.iterations[0], variant=_RULE) for each in shapes
        )
        self.readout = Linear(_SIZE, 1)

    def _poses(self, images: Tensor) -> Tensor:
        """Of the classes, [N, classes, 16]."""
        features = self.primary(self.trunk(self.prepare(images)))
        poses: list[Tensor] = [self.primary_norm(features.movedim(1, 3).unflatten(3, (-1, _SIZE)))]

        def routed(layer: int, earlier: Tensor | None = None, iterations: int | None = None) -> Tensor:
            below = poses[layer].flatten(1, 3)[:, None, None] if layer == len(self.layers) - 1 else poses[layer]
            parents: nn.Capsules = self.layers[layer](
                nn.Capsules(below, torch.ones_like(below[..., 0])), earlier, iterations
            )
            return parents.poses

        for layer in range(len(self.layers)):
            poses.append(routed(layer, None, None if self.options.sequential else 1))
        # Then all layers step at once, each from the last iteration's poses. A step rises one layer an iteration,
        # so those that could no longer reach the classes are left out.
        for left in reversed(range(0 if self.options.sequential else cast(int, self.layers[-1].iterations) - 1)):
            for layer in reversed(range(len(self.layers))[-1 - left :]):
                poses[layer + 1] = routed(layer, poses[layer + 1], 1)
        return poses[-1].flatten(1, 3)

    def logits(self, images: Tensor) -> Tensor:
        return self.readout.forward(self._poses(images))[..., 0]

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def capsules(self, images: Tensor) -> nn.Capsules:
        poses = self._poses(images)
        return nn.Capsules(poses, self.scores(self.readout(poses)[..., 0]))

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        return nn.class_loss(self.logits(images), labels)
