"""Convolutional parts that the models share."""

import torch
from torch import Tensor, nn

from capsulate.nn.norm import BatchNorm
from capsulate.ops.backend import is_transformed


def in_fastest_layout(features: Tensor) -> Tensor:
    """Return them channels-last, except on an Apple GPU, where that breaks BatchNorm (pytorch/pytorch#175189)."""
    if features.is_mps or is_transformed():  # vmap has no layouts
        return features.contiguous()
    return features.to(memory_format=torch.channels_last)


def in_full_precision(logits: Tensor, layer: nn.Module) -> Tensor:
    """Return logits that autocast may have narrowed, in the type of the parameters of the layer that gave them."""
    return logits.to(next(layer.parameters()).dtype)


class ConvTrunk(nn.Sequential):
    """A trunk that Capsulate built of plain convolutions, and which it therefore knows how to lower."""


def activated(inputs: int, outputs: int, window: int, stride: int, padding: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, window, stride, padding, bias=False)
    return nn.Sequential(convolution, BatchNorm(outputs), nn.ReLU(inplace=True))


def preactivated(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(BatchNorm(inputs), nn.ReLU(inplace=True), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))


class Skip(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return input + change


def residual_layers(width: int, depth: int, skip: int) -> list[nn.Module]:
    """Return `depth` convolutions, with an additive skip round every `skip` of them."""
    return [Skip(*(preactivated(width, width) for _ in range(skip))) for _ in range(depth // skip)]


class DenseBlock(nn.Module):
    """`depth` convolutions of `width` maps, each joined to its input; then BatchNorm."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.outputs = inputs + depth * width
        self.layers = nn.ModuleList(preactivated(maps, width) for maps in range(inputs, self.outputs, width))
        self.norm = BatchNorm(self.outputs)

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.layers:
            added = layer(features)
            # Under autocast a float32 input would widen all that is joined to it.
            features = in_fastest_layout(torch.cat([features.to(added.dtype), added], 1))
        return self.norm.forward(features)
