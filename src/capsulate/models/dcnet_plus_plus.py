"""DCNet++ (Phaye, Sikka, Dhall and Bathula 2018): three levels of DCNet, a head on each, and a fourth on all."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from capsulate.models.base import Reduction, Shape
from capsulate.models.blocks import DenseBlock
from capsulate.models.dcnet import DCNetOptions
from capsulate.models.vector import VectorModel
from capsulate.nn import VectorClassCapsules, VectorPrimaryCapsules

_HEAD_SIZES = 16, 12, 10, 16


@dataclass(frozen=True)
class DCNetPlusPlusOptions(DCNetOptions):
    types: tuple[int, ...] = (12,)

    def reductions(self) -> Iterable[Reduction]:
        return [(5, 2), (5, 2), (3, 2)]


class _Level(nn.Module):
    def __init__(self, channels: int, window: int, stride: int, options: DCNetPlusPlusOptions) -> None:
        super().__init__()
        self.block = DenseBlock(channels, options.trunk_widths[0], options.trunk_depth)
        self.primary = VectorPrimaryCapsules(self.block.outputs, options.types[0], window=window, stride=stride)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """This level's capsules, and the features for the next."""
        convolved = self.primary.convolve(self.block(features))
        return self.primary.group(convolved), convolved.relu()


class DCNetPlusPlus(VectorModel):
    name, options_type = "dcnet++", DCNetPlusPlusOptions

    def __init__(self, input_shape: Shape, classes: int, options: DCNetPlusPlusOptions) -> None:
        super().__init__(input_shape, classes, options)
        (channels, height, width), children = input_shape, []
        self.levels = nn.ModuleList()
        for window, stride in options.reductions():
            self.levels.append(level := _Level(channels, window, stride, options))
            children.append(level.primary.count(height, width))
            channels, (height, width) = level.primary.out_channels, level.primary.grid(height, width)
        self.head = nn.ModuleList(
            VectorClassCapsules(count, self.parents, size, iterations=options.iterations[0], variant=options.rule)
            for count, size in zip([*children, sum(children)], _HEAD_SIZES, strict=True)
        )
        # For colour images the published decoder is wider, and draws them in grey.
        self.add_decoder(sum(_HEAD_SIZES), channels=1, width=512 if input_shape[0] == 1 else 600)

    def trunk_parameters(self) -> Iterator[nn.Parameter]:
        return (each for level in self.levels for each in level.get_submodule("block").parameters())

    def heads(self, images: Tensor) -> list[Tensor]:
        features, children = self.prepare(images), []
        for level in self.levels:
            capsules, features = level(features)
            children.append(capsules)
        return [head(each) for head, each in zip(self.head, [*children, torch.cat(children, 1)], strict=True)]
