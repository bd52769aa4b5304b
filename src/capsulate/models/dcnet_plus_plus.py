"""DCNet++ (Phaye, Sikka, Dhall and Bathula 2018): three levels of DCNet, a head on each, and a fourth on all."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capsulate.models.base import Shape
from capsulate.models.blocks import DenseBlock, in_fastest_layout
from capsulate.models.vector import VectorModel, rule_of
from capsulate.nn import VectorClassCapsules, VectorPrimaryCapsules
from capsulate.options.vector import DCNetPlusPlusOptions

_HEAD_SIZES = 16, 12, 10, 16


class _Level(nn.Module):
    def __init__(self, channels: int, window: int, stride: int, options: DCNetPlusPlusOptions) -> None:
        super().__init__()
        self.block = DenseBlock(channels, options.trunk_widths[0], options.trunk_depth)
        self.primary = VectorPrimaryCapsules(self.block.outputs, options.types[0], window=window, stride=stride)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return this level's capsules, and the features for the next."""
        convolved = self.primary.convolve(self.block(features))
        return self.primary.group(convolved), in_fastest_layout(convolved.relu())


class DCNetPlusPlus(VectorModel):
    """Its levels mix convolutions and capsules, so all of them count as its head."""

    name = "dcnet++"

    def __init__(self, input_shape: Shape, classes: int, options: DCNetPlusPlusOptions) -> None:
        super().__init__(input_shape, classes, options)
        channels, height, width = input_shape
        children = []
        self.levels = nn.ModuleList()
        for window, stride in options.reductions():
            level = _Level(channels, window, stride, options)
            self.levels.append(level)
            children.append(level.primary.count(height, width))
            channels = level.primary.out_channels
            height, width = level.primary.grid(height, width)
        rule = rule_of(options)
        self.head = nn.ModuleList(
            VectorClassCapsules(count, self.parents, size, iterations=options.iterations[0], variant=rule)
            for count, size in zip([*children, sum(children)], _HEAD_SIZES, strict=True)
        )
        # For colour images the published decoder is wider, and draws them in grey.
        self.add_decoder(sum(_HEAD_SIZES), channels=1, width=512 if input_shape[0] == 1 else 600)

    def trunk_parameters(self) -> Iterator[nn.Parameter]:
        for level in self.levels:
            yield from level.get_submodule("block").parameters()

    def cacheable_trunk(self) -> None:
        return None

    def forward_features(self, images: Tensor) -> Tensor:
        return self.prepare(images)

    def heads(self, features: Tensor) -> list[Tensor]:
        children = []
        for level in self.levels:
            capsules, features = level(features)
            children.append(capsules)
        children.append(torch.cat(children, 1))
        return [head(capsules) for head, capsules in zip(self.head, children, strict=True)]
