"""The second step: merging the model's defaults, the preset, the recipe file and the flags.

A later layer wins. Where it replaces a model, a trunk, a variant or a backbone, what belonged to that goes with it.
"""

from collections.abc import Iterable, Iterator

from capsulate.models.own_networks import RECIPES
from capsulate.nn.routing import routing_for
from capsulate.options.models import HEADS, architecture_options, known_model, needs_backbone, option_names
from capsulate.options.parsing import Settings, parse_settings
from capsulate.options.recipe import Recipe
from capsulate.settings.files import read_recipe
from capsulate.validation import require

_OF_A_TRUNK = "trunk_widths", "trunk_strides", "trunk_window", "trunk_depth", "windows", "strides"


def model_defaults(model: str) -> Settings:
    """Return a model's default recipe: the shipped one, or that with which it was registered."""
    name = known_model(model)
    if name in RECIPES:
        return parse_settings({**RECIPES[name], "model": name})
    return read_recipe(f"default-{name}")


def merge(*layers: Settings) -> Recipe:
    """Return the recipe of these layers, over the defaults of the model that they end up with."""
    if _last(layers, "backbone", "none") != "none":
        layers = tuple(_with_heads(layers))
    model = known_model(_last(layers, "model", Recipe.model))
    settings = model_defaults(model)
    for layer in layers:
        carried = _carried_over(layer, model)
        outdated = _outdated_by_trunk(carried, settings) | _outdated_by_rule(layer, settings)
        settings = {name: value for name, value in settings.items() if name not in outdated} | carried
    if settings.get("backbone") == "none":
        require(not needs_backbone(model), f"The {model} model needs a backbone. Choose --model matrix or cnn.")
        del settings["backbone"]
    return Recipe.of(with_iterations_by_layer(settings, model))


def with_iterations_by_layer(settings: Settings, model: str) -> Settings:
    """Iterations of "212" arrive as one number, and mean a digit for each layer of a matrix model."""
    iterations = settings.get("iterations", ())
    may_have_layers = model in ("matrix", "capsule-head") and len(settings.get("types", ())) != 1
    if may_have_layers and len(iterations) == 1 and iterations[0] > 0:
        return settings | {"iterations": tuple(map(int, str(iterations[0])))}
    return settings


def _last(layers: tuple[Settings, ...], name: str, default: str) -> str:
    return next((layer[name] for layer in reversed(layers) if name in layer), default)


def _with_heads(layers: Iterable[Settings]) -> Iterator[Settings]:
    """From the layer that names a pretrained backbone on, `matrix` and `cnn` mean their heads."""
    model, backbone = Recipe.model, "none"
    for layer in layers:
        model = layer.get("model", model)
        backbone = layer.get("backbone", backbone)
        is_written_for_it = "model" in layer or "backbone" in layer
        yield layer | {"model": HEADS.get(model, model)} if backbone != "none" and is_written_for_it else layer


def _carried_over(layer: Settings, model: str) -> Settings:
    """Return a layer without the options that it sets for another model, unless the two models share them."""
    other = known_model(layer.get("model", model))
    if other == model:
        return layer
    is_head = needs_backbone(model), needs_backbone(other)
    if all(is_head) or {model, other} == {"matrix", "cnn"}:
        shared = set(option_names(model)) - {"sized_for"}
    else:
        shared = set() if any(is_head) else {"standardize"}
    dropped = {"model", "backbone_description", *architecture_options()} - shared
    return {name: value for name, value in layer.items() if name not in dropped}


def _outdated_by_trunk(layer: Settings, settings: Settings) -> set[str]:
    """Return the names of the settings that belonged to a backbone or a trunk which `layer` replaces."""
    outdated: set[str] = set()
    if _replaces(layer, settings, "backbone"):
        outdated.add("backbone_description")
    if _replaces(layer, settings, "trunk"):
        outdated.update(_OF_A_TRUNK)
    return outdated


def _outdated_by_rule(layer: Settings, settings: Settings) -> set[str]:
    """Return the names of the settings that the routing rule of `layer` has no use for.

    A layer for `matrix` counts for its control too, so that both train with the same label smoothing.
    """
    model = layer.get("model") or settings["model"]
    applies = model == settings["model"] or (model, settings["model"]) == ("matrix", "cnn")
    # A user's model may mean something else by `variant`.
    if not (applies and "routing" in option_names(model) and ("variant" in layer or "routing" in layer)):
        return set()
    outdated = {"routing"} if _replaces(layer, settings, "variant") else set()
    variant = layer.get("variant") or settings.get("variant") or "normalized"
    rule = routing_for(variant, layer.get("routing", None if outdated else settings.get("routing")))
    outdated.add("label_smoothing" if rule.loss == "spread" else "spread_margins")
    if not rule.takes_iterations:
        outdated.add("iterations")
    return outdated


def _replaces(layer: Settings, settings: Settings, name: str) -> bool:
    return name in layer and layer[name] != settings.get(name)
