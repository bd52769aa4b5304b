"""The convolutional trunks under `matrix` and its `cnn` control, and a user's own backbone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from capsulate.errors import CapsulateError
from capsulate.models.base import Options, Reduction, Shape, too_small
from capsulate.models.blocks import activated, residual_layers
from capsulate.nn.norm import BatchNorm
from capsulate.options import option
from capsulate.validation import require

Trunk = Literal["stem", "plain", "residual", "backbone"]

_WIDTHS = {"stem": (64,), "plain": (32, 64, 64), "residual": (24, 64, 96), "backbone": ()}
_STRIDES = {"stem": (2,), "plain": (1, 2, 2), "residual": (1, 2, 2), "backbone": ()}
_LARGEST_PROBE = 1024
_own_backbone: ContextVar[nn.Module | None] = ContextVar("own_backbone", default=None)


@dataclass(frozen=True)
class TrunkOptions(Options):
    """A trunk, then convolutional layers without padding. Empty values take the trunk's defaults."""

    trunk: Trunk = option("Architecture", "stem, plain or residual", "stem")
    trunk_widths: tuple[int, ...] = option("Architecture", "Maps in each stage of the trunk", (), within=(1, 4096))
    trunk_strides: tuple[int, ...] = option("Architecture", "The stride of each stage", (), within=(1, 16))
    trunk_depth: int | None = option("Architecture", "Convolutions in a residual stage or dense block", within=(1, 128))
    types: tuple[int, ...] = option(
        "Architecture", "Capsule types in each layer below the classes", (8, 16, 16), within=(1, 4096)
    )
    windows: tuple[int, ...] = option(
        "Architecture", "The window of each convolutional capsule layer", (), within=(1, 16)
    )
    strides: tuple[int, ...] = option("Architecture", "The stride of each", (), within=(1, 16))
    label_smoothing: float = option("Architecture", "For cross-entropy", 0.0, within=(0, 0.9))

    def __post_init__(self) -> None:
        super().__post_init__()
        residual, layers = self.trunk == "residual", len(self.types) - 1
        require(self.trunk != "backbone" or not self.trunk_widths, "A backbone takes no trunk_widths.")
        require(residual or self.trunk_depth is None, "trunk_depth is an option of the residual trunk only.")
        stages = len(self.trunk_widths or _WIDTHS[self.trunk])
        self.settle(
            trunk_widths=_WIDTHS[self.trunk],
            trunk_strides=(*_STRIDES[self.trunk], *[1] * stages)[:stages],
            trunk_depth=2 if residual else None,
            # These trunks have already halved the grid twice.
            windows=(3, *[1 if self.trunk in ("plain", "residual") else 3] * layers)[:layers],
            strides=(2, *[1] * layers)[:layers],
        )
        require(1 <= len(self.types) <= 32, "types takes 1 to 32 values: the primary layer's, then each next layer's.")
        require(len(self.trunk_strides) == stages <= 32, f"trunk_strides takes {stages} values, one per trunk width.")
        require(not residual or stages > 1, "The residual trunk takes at least 2 trunk_widths: a stem and a stage.")
        require(len(self.windows) == len(self.strides) == layers, f"windows and strides take {layers} values each.")
        require((self.trunk_depth or 0) % 2 == 0, "trunk_depth must be even: a skip goes round each pair.")

    def reductions(self) -> Iterable[Reduction]:
        return [*((1, stride) for stride in self.trunk_strides), *zip(self.windows, self.strides, strict=True)]


@contextmanager
def own_backbone(module: nn.Module | None, settings: Mapping[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """Let a user's module be the trunk of the models that the block builds. Yields `settings`, made to ask for it."""
    settings = dict(settings or {})
    if module is not None:
        require(settings.get("trunk") in (None, "backbone"), "Give a trunk or a backbone, not both.")
        settings["trunk"] = "backbone"
    token = _own_backbone.set(_own_backbone.get() if module is None else module)
    try:
        yield settings
    finally:
        _own_backbone.reset(token)


def build_trunk(input_shape: Shape, options: TrunkOptions) -> tuple[nn.Module, int, int]:
    """The trunk, its output channels, and the smallest image side that the layers above it can read."""
    if (backbone := _own_backbone.get()) is not None:
        require(options.trunk == "backbone", "This model has no backbone of your own. Leave out backbone=.")
        return backbone, *_probe(backbone, input_shape, options.smallest_side())
    require(options.trunk != "backbone", "This model has a backbone of its own. Pass it from Python as backbone=.")
    layers: list[nn.Module] = []
    inputs = input_shape[0]
    for stage, (width, stride) in enumerate(zip(options.trunk_widths, options.trunk_strides, strict=True)):
        if options.trunk == "stem":
            layers += [nn.Conv2d(inputs, width, 5, stride, 2), BatchNorm(width, eps=1e-3), nn.ReLU(inplace=True)]
        else:
            layers += activated(inputs, width, 3, stride, 1)
        if options.trunk_depth and stage:
            layers += residual_layers(width, options.trunk_depth, skip=2)
        inputs = width
    if options.trunk_depth:
        layers += [BatchNorm(inputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers), inputs, options.smallest_side()


@torch.no_grad()
def _probe(backbone: nn.Module, input_shape: Shape, grid: int) -> tuple[int, int]:
    """Run a blank image through, and leave the backbone as it was."""
    like = next(backbone.parameters(), torch.zeros(()))
    modes = [(module, module.training) for module in backbone.modules()]
    backbone.eval()
    try:
        features = backbone(like.new_zeros(1, *input_shape))
        if not isinstance(features, torch.Tensor) or features.ndim != 4:
            raise CapsulateError("A backbone must return one feature map [N, channels, H, W]. Remove its pooling.")
        if min(features.shape[2:]) >= grid:
            return features.shape[1], 1
        for side in range(min(input_shape[1:]) + 1, _LARGEST_PROBE):
            if min(backbone(like.new_zeros(1, input_shape[0], side, side)).shape[2:]) >= grid:
                raise too_small(input_shape, side)
        raise CapsulateError(f"The backbone's feature map must be at least {grid}×{grid}. Remove its pooling.")
    finally:
        for module, training in modes:
            module.training = training
