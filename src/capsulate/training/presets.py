"""Putting a recipe together: the model's defaults, then a recipe file, then a model to fine-tune, then flags."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from capsulate.errors import CapsulateError
from capsulate.inference import Classifier
from capsulate.models import ON_A_BACKBONE, model_type, option_names
from capsulate.models.layers import LayerOptions, RoutingOptions
from capsulate.models.registry import RECIPES
from capsulate.nn.routing import routing_for
from capsulate.options.data import GIVEN, of_a_run
from capsulate.options.declaration import names_in
from capsulate.training.parsing import read_settings
from capsulate.training.recipe import Recipe
from capsulate.validation import require, unknown

Settings = dict[str, Any]

_SHIPPED = Path(__file__).with_name("recipes")
_LARGEST_FILE = 1_000_000
OF_A_TRUNK = "trunk_widths", "trunk_strides", "trunk_window", "trunk_depth", "windows", "strides"


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_recipe(name_or_file: str | Path) -> Settings:
    path, name = Path(name_or_file), str(name_or_file).lower()
    if name in shipped_recipes():
        path = _SHIPPED / f"{name}.toml"
    elif not path.is_file():
        require(not path.suffix and len(path.parts) == 1, f"There is no recipe file {path}.")
        raise unknown("recipe", str(name_or_file), shipped_recipes())
    require(path.stat().st_size <= _LARGEST_FILE, f"{path} is over 1 MB, which no recipe is. Give a TOML file.")
    try:
        return of_a_run(read_settings(tomllib.loads(path.read_text(encoding="utf-8-sig"))), path.parent)
    except UnicodeDecodeError as error:
        raise CapsulateError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CapsulateError(f'{path} is not valid TOML: {error}. Write lines such as model = "cnn".') from error
    except CapsulateError as error:
        raise CapsulateError(f"In {path}: {error}") from error


def recipe_text(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.given() | ({"data": GIVEN} if Path(recipe.data).name == GIVEN else {}))


def require_storable(recipe: Recipe) -> None:
    for key, value in recipe.given().items():
        if isinstance(value, str) and value.encode(errors="replace").decode() != value:
            raise CapsulateError(f"{key} is {value}, which is not UTF-8, so the run could not store it. Rename it.")


def settings_of(classifier: Classifier) -> Settings:
    """What a fine-tuning run takes over from its model."""
    model = classifier.model
    # A control's width follows from its classes, and has to stay when those change.
    is_control = isinstance(model.options, LayerOptions) and not isinstance(model.options, RoutingOptions)
    own = {"sized_for": model.classes} if is_control else {}
    own |= {"multi_label": True} if classifier.thresholds else {}
    return {"model": model.name, **own, **model.options.given(), **classifier.preprocessing.as_options()}


def compose(*layers: Mapping[str, Any]) -> Recipe:
    """Later layers win, all over the default recipe of the model that they end up with."""
    layers = tuple(_on_their_backbone(layers))
    model = next((layer["model"] for layer in reversed(layers) if "model" in layer), Recipe.model)
    name = model_type(model).name
    is_shipped = name not in RECIPES and f"default-{name}" in shipped_recipes()
    settings = read_recipe(f"default-{name}") if is_shipped else read_settings({**RECIPES.get(name, {}), "model": name})
    for layer in layers:
        settings = {key: value for key, value in settings.items() if key not in _outdated(settings, layer)}
        settings |= _for_model(model, layer)
    if settings.get("backbone") == "none":
        require(not takes_backbone(model), f"The {model} model needs a backbone. Choose --model matrix or cnn.")
        del settings["backbone"]
    return Recipe.of(by_layer(settings, model))


def takes_backbone(model: str) -> bool:
    return "backbone" in option_names(model)


def _on_their_backbone(layers: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """From the layer that names a pretrained backbone on, `matrix` and `cnn` mean their heads."""
    model, backbone = Recipe.model, "none"
    for layer in layers:
        model, backbone = layer.get("model", model), layer.get("backbone", backbone)
        yield layer if backbone == "none" else {**layer, "model": ON_A_BACKBONE.get(model, model)}


def by_layer(settings: Settings, model: str) -> Settings:
    """Iterations of "212" arrive as one number, and mean a digit for each layer of a matrix model."""
    iterations = settings.get("iterations", ())
    if (
        model in ("matrix", "capsule-head")
        and len(iterations) == 1
        and len(settings.get("types", ())) != 1
        and iterations[0] > 0
    ):
        return settings | {"iterations": tuple(map(int, str(iterations[0])))}
    return settings


def _for_model(model: str, layer: Mapping[str, Any]) -> Settings:
    """Of a layer that was written for another model, only what carries over."""
    other = layer.get("model", model)
    if other == model:
        return dict(layer)
    heads = takes_backbone(model), takes_backbone(other)
    kin = all(heads) or {model, other} == {"matrix", "cnn"}
    shared = option_names(model) if kin else [] if any(heads) else ["standardize"]
    dropped = {"model", *names_in("Architecture")}.difference(shared) | {"sized_for"}
    return {key: value for key, value in layer.items() if key not in dropped}


def _outdated(settings: Settings, layer: Mapping[str, Any]) -> set[str]:
    """The settings that belonged to a trunk, a variant or a loss which `layer` replaces."""
    outdated: set[str] = set()
    if layer.get("backbone", settings.get("backbone")) != settings.get("backbone"):
        outdated.add("backbone_description")
    if layer.get("trunk", settings.get("trunk")) != settings.get("trunk"):
        outdated.update(OF_A_TRUNK)
    means_another_thing = settings["model"] in RECIPES and "routing" not in option_names(settings["model"])
    if ("variant" in layer or "routing" in layer) and not means_another_thing:
        variant = layer.get("variant", settings.get("variant", "normalized"))
        same = variant == settings.get("variant")
        rule = routing_for(variant, layer.get("routing", settings.get("routing") if same else None))
        outdated.add("label_smoothing" if rule.loss == "spread" else "spread_margins")
        if not rule.takes_iterations:
            outdated.add("iterations")
        if not same:
            outdated.add("routing")
    return outdated
