"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge 2021). This file uses only the public interface."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import Conv2d, GroupNorm, LeakyReLU, Linear, Module, ReLU, Sequential, Upsample, functional as F

from capsulate import CapsulateError, Model, Options, nn, option

_CHILD_SIZE, _SIZE = 8, 16
_RECONSTRUCTION_WEIGHT = 0.392


@dataclass(frozen=True)
class EfficientOptions(Options):
    trunk_widths: tuple[int, ...] = (32, 64, 64, 128)
    trunk_strides: tuple[int, ...] = (1, 1, 1, 2)
    trunk_window: int = 5
    windows: tuple[int, ...] = ()  # of the depthwise convolution; by default the whole grid
    decoder: Literal["plain", "none"] = "plain"
    norb: bool = option("Architecture", "For efficient-capsnet: the norms and the decoder of smallNORB", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        widths = self.trunk_widths
        if not widths or len(widths) != len(self.trunk_strides) or widths[-1] % _CHILD_SIZE or len(self.windows) > 1:
            raise CapsulateError(
                "This model takes a stride for each trunk width, a last width that 8 divides, and at most one window."
            )

    def reductions(self) -> Iterable[tuple[int, int]]:
        windows = self.trunk_window, *[3] * (len(self.trunk_widths) - 1)
        return [*zip(windows, self.trunk_strides, strict=True), *((window, 1) for window in self.windows)]


def _squash(vectors: Tensor) -> Tensor:
    length = (vectors.square().sum(-1, keepdim=True) + 1e-20).sqrt()
    return (1 - (-length).exp()) * vectors / length


def _truncated_normal(weight: Tensor, inputs: int) -> Tensor:
    spread = math.sqrt(2 / inputs) / 0.8796  # which the truncation narrows again
    return torch.nn.init.trunc_normal_(weight, 0, spread, -2 * spread, 2 * spread)


@dataclass(frozen=True)
class _SelfAttention(nn.Routing):
    """A vote counts by its agreement with the sum of all votes for that parent, and by a learned prior."""

    takes_iterations: ClassVar[bool] = False
    weigh_children: bool = False

    def initial_weight(self, sizes: nn.LayerSizes) -> Tensor:
        return _truncated_normal(torch.empty(sizes.weight), sizes.children * sizes.child_size * sizes.parents)

    def initial_parameters(self, sizes: nn.LayerSizes) -> dict[str, Tensor]:
        return {"prior": torch.zeros(sizes.children, sizes.parents)}

    def route(self, votes: nn.Votes, iterations: int, biases: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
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


class EfficientCapsNet(Model):
    name, options_type, fixed_size = "efficient-capsnet", EfficientOptions, True

    def __init__(self, input_shape: tuple[int, int, int], classes: int, options: EfficientOptions) -> None:
        super().__init__(input_shape, classes, options)
        (channels, height, width), self.trunk = input_shape, Sequential()
        for maps, (window, stride) in zip(options.trunk_widths, options.reductions(), strict=False):
            convolution = Conv2d(channels, maps, window, stride)
            _truncated_normal(convolution.weight, channels * window**2)
            norm = GroupNorm(maps, maps, 1e-3) if options.norb else nn.BatchNorm(maps, 1e-3, 0.01)
            if options.norb:
                for each in norm.parameters():
                    torch.nn.init.uniform_(each, -0.05, 0.05)
            self.trunk.extend([convolution, LeakyReLU(0.3) if options.norb else ReLU(inplace=True), norm])
            channels, height, width = maps, (height - window) // stride + 1, (width - window) // stride + 1
        rows, columns = options.windows * 2 or (height, width)
        self.primary = Conv2d(channels, channels, (rows, columns), groups=channels)
        limit = math.sqrt(6 / ((channels + 1) * rows * columns))
        torch.nn.init.uniform_(self.primary.weight, -limit, limit)
        for name, each in self.named_parameters():
            if name.endswith("bias") and isinstance(self.get_submodule(name.removesuffix(".bias")), Conv2d):
                torch.nn.init.zeros_(each)
        self.head = nn.VectorClassCapsules(channels // _CHILD_SIZE, classes, variant=_SelfAttention())
        self.decoder: Module | None = None
        if options.decoder != "none":
            self.decoder = (
                _NorbDecoder(classes, input_shape) if options.norb else nn.Decoder(classes, _SIZE, input_shape)
            )

    def capsules(self, images: Tensor) -> nn.Capsules:
        weight, bias = self.primary.weight[:, 0], self.primary.bias
        features = self.trunk(self.prepare(images))[..., : weight.shape[1], : weight.shape[2]]
        # With one output position the convolution is a weighted sum, which is far quicker.
        summed = (features * weight).sum((2, 3)) + bias
        poses = self.head(_squash(summed.unflatten(1, (-1, _CHILD_SIZE))))
        return nn.Capsules(poses, (poses.square().sum(-1) + 1e-7).sqrt())

    def logits(self, images: Tensor) -> Tensor:
        return self.capsules(images).activations

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        poses, lengths = self.capsules(images)
        loss = nn.margin_loss(lengths, labels)
        return loss + _RECONSTRUCTION_WEIGHT * F.mse_loss(self.decoder(poses, labels), images) if self.decoder else loss
