"""Residual Capsule Network (Bhamidi and El-Sharkawy 2019), reconstructed from its text and parameter counts."""

from torch import nn

from capsulate.models.base import Shape
from capsulate.models.blocks import ConvTrunk, preactivated, residual_layers
from capsulate.models.vector import SingleHeadModel
from capsulate.nn.norm import BatchNorm
from capsulate.options.vector import ResidualCapsNetOptions


class ResidualCapsNet(SingleHeadModel):
    name = "residual-capsnet"
    options: ResidualCapsNetOptions

    def build_trunk(self) -> tuple[nn.Module, Shape]:
        channels, height, width = self.input_shape
        maps, final = self.options.trunk_widths
        trunk = ConvTrunk(
            nn.Conv2d(channels, maps, 3, padding=1, bias=False),
            *residual_layers(maps, self.options.trunk_depth, self.options.skip),
            preactivated(maps, final),
            BatchNorm(final),
        )
        return trunk, (final, height, width)
