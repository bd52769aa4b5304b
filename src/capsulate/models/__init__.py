"""The architectures, and one call from a name to a model."""

import pkgutil
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any

from torch import nn

from capsulate.models.base import MODELS, Model, Options, Shape
from capsulate.models.registry import register_model
from capsulate.models.trunks import own_backbone
from capsulate.plugins import load_plugins
from capsulate.validation import coerce, require, unknown

ON_A_BACKBONE = {"matrix": "capsule-head", "cnn": "linear-probe"}


def model_type(name: str) -> type[Model]:
    if str(name).lower() not in MODELS:
        load_plugins()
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
    return model_type(name).options_type(**values)


def create_model(
    name: str, input_shape: Shape, classes: int, *, backbone: nn.Module | str | None = None, **options: Any
) -> Model:
    """A new model, with the published sizes unless `options` change them.

    Args:
        name: One of docs/models.md, such as `matrix`, `residual-capsnet` or `cnn`, or a registered one.
        input_shape: (channels, height, width).
        classes: How many there are.
        backbone: For `matrix` and `cnn`, a pretrained network's name or folder, which makes them `capsule-head` and
            `linear-probe`; or a module from images to features [N, channels, H, W], to be their trunk.
        options: Those of docs/models.md. One that this model does not have is an error.
    """
    input_shape, classes = coerce("input_shape", input_shape, Shape), coerce("classes", classes, int)
    require(min(*input_shape, classes) >= 1, f"input_shape {input_shape} and classes {classes} must be positive.")
    with own_backbone(backbone, options) as options:
        if options.get("backbone") == "none":
            del options["backbone"]
        name = ON_A_BACKBONE.get(model_type(name).name, name) if "backbone" in options else name
        require(
            not isinstance(backbone, nn.Module) or "trunk" in option_names(name),
            f"The {name} model takes no backbone. Use matrix or cnn.",
        )
        return model_type(name)(input_shape, classes, model_options(name, options))


# Last, since some of them import this module's names through the public package.
for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
