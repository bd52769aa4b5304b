"""The architectures, and one call from a name to a model."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from torch import nn

from capsulate.models.base import Model, Options, Shape
from capsulate.models.capsnet import CapsNet
from capsulate.models.cnn import ConvolutionalNetwork
from capsulate.models.dcnet import DCNet
from capsulate.models.dcnet_plus_plus import DCNetPlusPlus
from capsulate.models.matrix import MatrixCapsuleNetwork
from capsulate.models.residual_capsnet import ResidualCapsNet
from capsulate.validation import conform, from_mapping, require, unknown

__all__ = ["MODELS", "Model", "Options", "create_model", "model_options", "model_type", "option_names"]

MODELS: dict[str, type[Model]] = {
    model.name: model
    for model in (MatrixCapsuleNetwork, ResidualCapsNet, CapsNet, DCNet, DCNetPlusPlus, ConvolutionalNetwork)
}


def model_type(name: str) -> type[Model]:
    if str(name).lower() not in MODELS:
        raise unknown("model", name, MODELS)
    return MODELS[name.lower()]


def option_names(name: str) -> list[str]:
    return [field.name for field in fields(model_type(name).options_type)]


def model_options(name: str, values: Mapping[str, Any]) -> Options:
    """A model's options, checked, with its defaults filled in."""
    known = option_names(name)
    for option in values:
        require(option in known, f"The {name} model has no option {option}. It takes {', '.join(known)}.")
    return from_mapping(model_type(name).options_type, values, "option")


def create_model(
    name: str, input_shape: Shape, classes: int, *, backbone: nn.Module | None = None, **options: Any
) -> Model:
    """A new model with the published architecture, unless `options` change it.

    Args:
        name: `matrix`, `residual-capsnet`, `capsnet`, `dcnet`, `dcnet++` or `cnn`.
        input_shape: (channels, height, width).
        classes: How many there are.
        backbone: For `matrix` and `cnn`, a module from images to features [N, channels, H, W], to be the trunk.
        options: Those of docs/models.md. One that this model does not have is an error.
    """
    input_shape, classes = conform("input_shape", input_shape, Shape), conform("classes", classes, int)
    require(min(*input_shape, classes) >= 1, f"input_shape {input_shape} and classes {classes} must be positive.")
    kind: Callable[..., Model] = model_type(name)
    if backbone is None:
        return kind(input_shape, classes, model_options(name, options))
    require("trunk" in option_names(name), f"The {name} model takes no backbone. Use matrix or cnn.")
    require(options.setdefault("trunk", "backbone") == "backbone", "Give a trunk or a backbone, not both.")
    return kind(input_shape, classes, model_options(name, options), backbone)
