"""DCNet (Phaye, Sikka, Dhall and Bathula 2018): CapsNet on a dense block."""

from torch import nn

from capsulate.models.base import Shape
from capsulate.models.blocks import DenseBlock
from capsulate.models.vector import SingleHeadModel
from capsulate.options.vector import DCNetOptions


class DCNet(SingleHeadModel):
    name = "dcnet"
    options: DCNetOptions

    def build_trunk(self) -> tuple[nn.Module, Shape]:
        channels, height, width = self.input_shape
        block = DenseBlock(channels, self.options.trunk_widths[0], self.options.trunk_depth)
        return block, (block.outputs, height, width)
