"""CapsNet (Sabour, Frosst and Hinton 2017)."""

from torch import nn

from capsulate.models.base import Shape
from capsulate.models.blocks import ConvTrunk
from capsulate.models.vector import SingleHeadModel


class CapsNet(SingleHeadModel):
    name = "capsnet"

    def build_trunk(self) -> tuple[nn.Module, Shape]:
        channels, height, width = self.input_shape
        maps = self.options.trunk_widths[0]
        return ConvTrunk(nn.Conv2d(channels, maps, 9), nn.ReLU(inplace=True)), (maps, height - 8, width - 8)
