"""CapsNet (Sabour, Frosst and Hinton 2017)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import nn

from capsulate.models.base import Reduction, Shape
from capsulate.models.vector import SingleHeadModel, VectorOptions


@dataclass(frozen=True)
class CapsNetOptions(VectorOptions):
    trunk_widths: tuple[int, ...] = (256,)
    decoder: Literal["plain", "dense", "none"] = "plain"

    def reductions(self) -> Iterable[Reduction]:
        return [(9, 1), *super().reductions()]


class CapsNet(SingleHeadModel):
    name, options_type = "capsnet", CapsNetOptions

    def build_trunk(self) -> tuple[nn.Module, Shape]:
        (channels, height, width), [maps] = self.input_shape, self.options.trunk_widths
        return nn.Sequential(nn.Conv2d(channels, maps, 9), nn.ReLU(inplace=True)), (maps, height - 8, width - 8)
