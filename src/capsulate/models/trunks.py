"""The convolutional trunks under `matrix` and its `cnn` control, and a user's own backbone."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from capsulate.errors import CapsulateError
from capsulate.files import PathLike
from capsulate.models.base import Reduction, Shape, too_small
from capsulate.models.blocks import activated, residual_layers
from capsulate.models.layers import LayerOptions
from capsulate.nn.norm import BatchNorm
from capsulate.options.declaration import option
from capsulate.validation import require

Trunk = Literal["stem", "plain", "residual", "backbone"]

_WIDTHS = {"stem": (64,), "plain": (32, 64, 64), "residual": (24, 64, 96), "backbone": ()}
_STRIDES = {"stem": (2,), "plain": (1, 2, 2), "residual": (1, 2, 2), "backbone": ()}
_LARGEST_PROBE = 1024
_own_backbone: ContextVar[nn.Module | None] = ContextVar("own_backbone", default=None)


@dataclass(frozen=True)
class TrunkOptions(LayerOptions):
    """A trunk, then convolutional layers. Empty values take the trunk's defaults."""

    trunk: Trunk = option("Architecture", "stem, plain or residual", "stem")
    trunk_widths: tuple[int, ...] = option("Architecture", "Maps in each stage of the trunk", (), within=(1, 4096))
    trunk_strides: tuple[int, ...] = option("Architecture", "The stride of each stage", (), within=(1, 256))
    trunk_window: int | None = option("Architecture", "The window of the trunk's first convolution", within=(1, 511))
    trunk_depth: int | None = option("Architecture", "Convolutions in a residual stage or dense block", within=(1, 128))

    def __post_init__(self) -> None:
        super().__post_init__()
        residual = self.trunk == "residual"
        require(
            self.trunk != "backbone" or not (self.trunk_widths or self.trunk_window),
            "A backbone takes no trunk_widths or trunk_window.",
        )
        require(residual or self.trunk_depth is None, "trunk_depth is an option of the residual trunk only.")
        stages = len(self.trunk_widths or _WIDTHS[self.trunk])
        self.set_defaults(
            trunk_widths=_WIDTHS[self.trunk],
            trunk_strides=(*_STRIDES[self.trunk], *[1] * stages)[:stages],
            trunk_depth=2 if residual else None,
        )
        self.set_default_windows(
            1 if self.trunk in ("plain", "residual") else 3
        )  # those have already halved the grid twice
        require(len(self.trunk_strides) == stages <= 32, f"trunk_strides takes {stages} values, one per trunk width.")
        require(not residual or stages > 1, "The residual trunk takes at least 2 trunk_widths: a stem and a stage.")
        require((self.trunk_window or 1) % 2, "trunk_window must be odd, so that it has a centre.")
        require((self.trunk_depth or 0) % 2 == 0, "trunk_depth must be even: a skip goes round each pair.")

    def reductions(self) -> Iterable[Reduction]:
        return [*((1, stride) for stride in self.trunk_strides), *((k - 2 * p, s) for k, s, p in self.geometry())]


@contextmanager
def own_backbone(
    module: nn.Module | PathLike | None, settings: Mapping[str, Any] | None = None
) -> Iterator[dict[str, Any]]:
    """Let a user's module be the trunk of the models that the block builds. Yields `settings`, made to ask for it."""
    settings = dict(settings or {})
    if isinstance(module, str | os.PathLike):  # a name is an option like any other
        settings["backbone"], module = os.fspath(module), None
    if module is not None:
        require(isinstance(module, nn.Module), f"backbone must be a name, a folder or a module, not {module!r}.")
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
        window = (not stage and options.trunk_window) or (5 if options.trunk == "stem" else 3)
        if options.trunk == "stem":
            convolution = nn.Conv2d(inputs, width, window, stride, window // 2)
            layers += [convolution, BatchNorm(width, eps=1e-3), nn.ReLU(inplace=True)]
        else:
            layers += activated(inputs, width, window, stride, window // 2)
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
