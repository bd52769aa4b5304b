"""Recipe files: those that are shipped, a user's own, and the one that a run stores."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from capsulate.errors import CapsulateError
from capsulate.files import newer_format
from capsulate.options.data import GIVEN
from capsulate.options.parsing import Settings, parse_settings, scalar
from capsulate.options.recipe import Recipe
from capsulate.options.rules import PRESENT_FORMAT
from capsulate.upgrade import upgrade_recipe
from capsulate.validation import coerce, require, unknown

RECIPE_FILE = "recipe.toml"  # in a run folder

_SHIPPED = Path(__file__).with_name("recipes")
_LARGEST_FILE = 1_000_000
_SIGNS_OF_A_RUN = "state.safetensors", "model.safetensors", "metrics.json"


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_recipe(name_or_file: str | Path) -> Settings:
    """Return the settings of a shipped recipe or of a TOML file."""
    path, name = Path(name_or_file), str(name_or_file).lower()
    if name in shipped_recipes():
        path = _SHIPPED / f"{name}.toml"
    elif not path.is_file():
        require(not path.suffix and len(path.parts) == 1, f"There is no recipe file {path}.")
        raise unknown("recipe", str(name_or_file), shipped_recipes())
    require(path.stat().st_size <= _LARGEST_FILE, f"{path} is over 1 MB, which no recipe is. Give a TOML file.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise CapsulateError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CapsulateError(f'{path} is not valid TOML: {error}. Write lines such as model = "cnn".') from error
    try:
        stored_format = _take_format(values, path)
        settings = parse_settings(values)
    except CapsulateError as error:
        raise CapsulateError(f"In {path}: {error}") from error
    if stored_format is not None:
        settings = upgrade_recipe(settings, stored_format)
    return with_given_data_found(settings, path.parent)


def _take_format(values: dict[str, Any], path: Path) -> int | None:
    """Remove and return the format of a recipe that a run stored. A recipe that a user wrote has none."""
    keys = [key for key in values if key.strip().lower() == "format"]
    if not keys:
        # Formats 1 and 2 did not state theirs.
        is_of_a_run = path.name == RECIPE_FILE and any(path.with_name(name).exists() for name in _SIGNS_OF_A_RUN)
        return 2 if is_of_a_run else None
    stated: int = coerce("format", scalar(str(values.pop(keys[0]))), int)
    if stated > PRESENT_FORMAT:
        raise newer_format(path, stated, PRESENT_FORMAT)
    return stated


def with_given_data_found(settings: Settings, folder: Path) -> Settings:
    """Return the settings with the place of data that came from memory. A sweep's runs share theirs."""
    if settings.get("data") == GIVEN:
        for owner in folder.absolute(), folder.absolute().parent:
            if (owner / GIVEN).is_dir():
                return settings | {"data": str(owner / GIVEN)}
    return settings


def stored_settings(recipe: Recipe) -> Settings:
    """Return what a run or a sweep stores of a recipe. Data that it keeps has no path, so the folder can move."""
    settings = recipe.to_dict()
    return settings | {"data": GIVEN} if Path(recipe.data).name == GIVEN else settings


def recipe_text(recipe: Recipe) -> str:
    return tomli_w.dumps({"format": PRESENT_FORMAT} | stored_settings(recipe))


def require_storable(recipe: Recipe) -> None:
    for key, value in recipe.to_dict().items():
        if isinstance(value, str) and value.encode(errors="replace").decode() != value:
            raise CapsulateError(f"{key} is {value}, which is not UTF-8, so the run could not store it. Rename it.")
