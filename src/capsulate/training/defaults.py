"""The defaults that depend on a user's own images: a pretrained backbone or none, and a network to suit their size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from capsulate import console
from capsulate.data.catalog import Catalog
from capsulate.data.loading import training_catalog
from capsulate.data.readers.named import NAMED
from capsulate.data.readers.sources import locate
from capsulate.data.sizing import USUAL_SIDE, choose_preprocessing, typical_side
from capsulate.data.splitting import choose_parts
from capsulate.errors import CapsulateError
from capsulate.models import ON_A_BACKBONE, hub
from capsulate.models.backbone import DEFAULT_BACKBONE, describe, suitable_side
from capsulate.options.declaration import names_in
from capsulate.training.presets import OF_A_TRUNK, Settings, compose, read_recipe, takes_backbone
from capsulate.training.recipe import Recipe

_PHOTOGRAPH_SIDE = 96  # well above a thumbnail
_LARGEST_BACKBONE_SIDE = 896
_SIDE_PER_STRIDE = 36  # which leaves the capsules a grid of about 9
_LARGEST_UNADAPTED_SIDE = 64
_INSET = 0.25
_MANY_IMAGES = 25_000


@dataclass(frozen=True)
class _Survey:
    """What the headers of the files say."""

    catalog: Catalog
    side: float
    training: int

    @classmethod
    def of(cls, recipe: Recipe) -> "_Survey":
        with console.silenced():  # loading says it all again
            location = locate(recipe.data)
        with console.silenced(location not in NAMED):
            catalog = training_catalog(location, recipe)
        with console.silenced():
            parts = choose_parts(catalog, recipe)
        return cls(catalog, typical_side(catalog.parts["train"]), len(parts["train"]))


def fit_to_data(
    from_file: Settings, given: Settings, *, open_choice: bool, also_asked: Settings, fetch: bool
) -> Recipe:
    """The recipe of these two layers, over what suits the data.

    Args:
        open_choice: Whether `backbone` is `auto` where no layer says.
        also_asked: Options that a sweep will set later.
        fetch: Whether to download a backbone's weights now.
    """
    asked = from_file | given
    backbone, model = asked.get("backbone"), asked.get("model", Recipe.model)
    open_choice = open_choice or backbone == "auto"
    if backbone in (None, "auto"):
        wanted = takes_backbone(model) or (open_choice and asked.get("finetune"))
        backbone = DEFAULT_BACKBONE if wanted else "auto" if open_choice and model in ON_A_BACKBONE else "none"
    layers = {key: value for key, value in from_file.items() if key != "backbone" or value != "auto"}, given

    def composed(backbone: str, defaults: Settings) -> Recipe:
        return compose(defaults, layers[0], layers[1] | {"backbone": backbone})

    if backbone not in ("auto", "none"):
        recipe = composed(hub.located(backbone), {})
        recipe.options()  # which refuses a mistake before any download
        return _on_backbone(recipe, _Survey.of(recipe), fetch)
    recipe = composed("none", {})
    is_named = recipe.data in NAMED and not (backbone == "none" and recipe.size)
    if not open_choice or model not in ON_A_BACKBONE:
        return recipe
    if is_named:
        is_large = NAMED[recipe.data].is_large and not (recipe.limit or recipe.per_class)
        return composed("none", _lean(asked | also_asked)) if is_large else recipe
    survey = _Survey.of(recipe)
    lean = _lean(asked | also_asked) if survey.training >= _MANY_IMAGES and survey.side < _PHOTOGRAPH_SIDE else {}
    if backbone == "auto" and _suits_a_backbone(survey, recipe, asked | also_asked):
        try:
            return _on_backbone(composed(DEFAULT_BACKBONE, {}), survey, fetch)
        except CapsulateError as error:
            console.warn(f"{error} Training from scratch instead, which is far less accurate.")
    if survey.catalog.usual and backbone == "auto":
        return composed("none", lean)
    return _from_scratch(survey, asked, lambda defaults: composed("none", lean | defaults))


def _lean(asked: Settings) -> Settings:
    """Not for a network that is asked for: only the default one is known to keep its accuracy."""
    shaping = {"trunk", "types", "routing", "pose_size", "optimizer", *OF_A_TRUNK}.intersection(asked)
    return {} if shaping or asked.get("variant", "normalized") != "normalized" else read_recipe("default-many-images")


def epochs_to_see(images: int, training: int, most: int = 100) -> int:
    return min(max(math.ceil(images / training), 4), most)


def _suits_a_backbone(survey: _Survey, recipe: Recipe, asked: Settings) -> bool:
    shaping = set(asked).intersection(names_in("Architecture")) - {"backbone", "label_smoothing", "iterations"}
    one_layer = len(iterations := asked.get("iterations", (1,))) == 1 and iterations[0] < 10
    sides = recipe.size or [_PHOTOGRAPH_SIDE]
    return (
        not survey.catalog.usual
        and survey.side >= _PHOTOGRAPH_SIDE
        and not shaping
        and one_layer
        and _PHOTOGRAPH_SIDE <= min(sides) <= max(sides) <= _LARGEST_BACKBONE_SIDE
        and choose_preprocessing(survey.catalog, replace(recipe, size=(1, 1)), 1).color != "auto"
    )


def _on_backbone(recipe: Recipe, survey: _Survey, fetch: bool) -> Recipe:
    name, description = recipe.backbone, describe(recipe.backbone)
    if not recipe.size:
        recipe = replace(recipe, size=(suitable_side(description, survey.side),) * 2)
    if not (recipe.epochs or recipe.minutes):
        recipe = replace(recipe, epochs=epochs_to_see(25_000, survey.training, most=25))
    size, is_here = hub.download_size(name)
    if size:
        download = f"{size / 1e6:,.0f} MB, already here" if is_here else f"a download of {size / 1e6:,.0f} MB"
        console.notify(f"Using the pretrained backbone {name} ({download}). --backbone none gives a small model.")
    if fetch:
        hub.fetch_weights(name)
    return recipe


def _from_scratch(survey: _Survey, asked: Settings, composed: Callable[[Settings], Recipe]) -> Recipe:
    """Named data, or an option that shapes the trunk, keeps the model's own defaults. `none` still fits its strides."""
    defaults: Settings = {}
    side = USUAL_SIDE
    if not survey.catalog.usual and {"trunk", *OF_A_TRUNK}.isdisjoint(asked):
        defaults = {"inset": _INSET}
        if survey.side >= _PHOTOGRAPH_SIDE:
            defaults = read_recipe("default-photos")
            side, _ = defaults.pop("size")
            del defaults["trunk_strides"]
            if "minutes" not in asked:
                defaults["epochs"] = epochs_to_see(170_000, survey.training)
        if not {"scale", "shift", "margin"}.isdisjoint(asked):
            del defaults["inset"]
    recipe = composed(defaults)
    options: Any = recipe.options()
    least = options.smallest_side()
    size = choose_preprocessing(survey.catalog, recipe, least, side).input_shape[1:]
    first, *others = options.trunk_strides or [0]
    factor = min(round(math.sqrt(math.prod(size)) / _SIDE_PER_STRIDE), min(size) // least)
    adapts = defaults or (asked.get("backbone") == "none" and max(size) > _LARGEST_UNADAPTED_SIDE)
    if adapts and first and factor > 1 and "trunk_strides" not in asked:
        stride = first * factor  # with a window that reaches the last pixel, whatever the side
        defaults |= {"trunk_strides": (stride, *others), "trunk_window": 2 * stride - 1}
    fitted = {key: value for key, value in defaults.items() if key in OF_A_TRUNK and key not in asked}
    return replace(recipe, size=size, architecture=recipe.architecture | fitted)
