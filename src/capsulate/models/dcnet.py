"""DCNet (Phaye, Sikka, Dhall and Bathula 2018): CapsNet on a dense block."""

from dataclasses import dataclass

from torch import nn

from capsulate.models.base import Shape
from capsulate.models.blocks import DenseBlock
from capsulate.models.vector import SingleHeadModel, VectorOptions
from capsulate.validation import require_between


@dataclass(frozen=True)
class DCNetOptions(VectorOptions):
    trunk_depth: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, 1, 128, "trunk_depth")


class DCNet(SingleHeadModel):
    name, options_type = "dcnet", DCNetOptions
    options: DCNetOptions

    def build_trunk(self) -> tuple[nn.Module, Shape]:
        channels, height, width = self.input_shape
        block = DenseBlock(channels, self.options.trunk_widths[0], self.options.trunk_depth)
        return block, (block.outputs, height, width)
