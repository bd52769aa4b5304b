"""Residual Capsule Network (Bhamidi and El-Sharkawy 2019), reconstructed from its text and parameter counts."""

from dataclasses import dataclass

from torch import nn

from capsulate.models.base import Shape
from capsulate.models.blocks import preactivated, residual_layers
from capsulate.models.vector import SingleHeadModel, VectorOptions
from capsulate.nn.norm import BatchNorm
from capsulate.options.declaration import option
from capsulate.validation import require


@dataclass(frozen=True)
class ResidualCapsNetOptions(VectorOptions):
    trunk_widths: tuple[int, ...] = (32, 64)  # of the residual convolutions, and of the last
    trunk_depth: int = 8
    skip: int = option("Architecture", "Convolutions under one skip of residual-capsnet", 2, within=(1, 128))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.trunk_depth % self.skip == 0, f"trunk_depth must be a multiple of skip, which is {self.skip}.")


class ResidualCapsNet(SingleHeadModel):
    name, options_type = "residual-capsnet", ResidualCapsNetOptions
    options: ResidualCapsNetOptions

    def build_trunk(self) -> tuple[nn.Module, Shape]:
        (channels, height, width), (maps, final) = self.input_shape, self.options.trunk_widths
        trunk = nn.Sequential(
            nn.Conv2d(channels, maps, 3, padding=1, bias=False),
            *residual_layers(maps, self.options.trunk_depth, self.options.skip),
            preactivated(maps, final),
            BatchNorm(final),
        )
        return trunk, (final, height, width)
