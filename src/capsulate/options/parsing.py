"""Settings as people type them, in a flag or a file, brought to the types that they are declared with."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from capsulate.options.recipe import all_options
from capsulate.plugins import load_plugins
from capsulate.validation import coerce, require, unknown

Settings = dict[str, Any]  # some options of a recipe, by name

_SYNONYMS = {"from": "start_from", "lr": "learning_rate", "batch": "batch_size", "colour": "color"}
_NAMES_IN_ANY_CASE = "model", "variant", "device"


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Return checked values under the options' own names. A value of None counts as not given."""
    options = all_options()
    settings: Settings = {}
    for key, value in values.items():
        name = re.sub(r"[- ]", "_", key.strip().lower())
        name = _SYNONYMS.get(name, name)
        if name not in options:
            load_plugins()
            options = all_options()
        if name not in options:
            raise unknown("recipe key", key, options)
        require(name not in settings, f"{name} is given twice. Keep one.")
        if value is not None:
            settings[name] = _parse(name, value, options[name].annotation)
    return settings


def _parse(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        value = _parse_text(name, value, annotation)
    if name == "size":
        sides = value if isinstance(value, list | tuple) else [value]
        value = sides * 2 if len(sides) == 1 else sides
    return coerce(name, value, annotation)


def _parse_text(name: str, text: str, annotation: Any) -> Any:
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    is_number_for_a_word = get_origin(kinds[0]) is Literal and kinds[-1] is not NoneType and re.search(r"\d", text)
    kind = kinds[-1] if is_number_for_a_word else kinds[0]
    kind = get_origin(kind) or kind
    word = text.strip().lower()
    if kind is tuple:
        return [scalar(item) for item in re.split(r"\s*[,;x×\s]\s*", word.strip("[]() "))]
    if kind is dict:
        pairs = [pair.partition("=") for pair in text.split(",")]
        require(all(equals for _, equals, _ in pairs), f"{name} takes field=value, not {text!r}.")
        return {key.strip(): scalar(item) for key, _, item in pairs}
    if kind in (int, float, bool):
        return scalar(text)
    if name == "color":
        return word.replace("gray", "grey")
    if kind is Literal or name in _NAMES_IN_ANY_CASE or (name == "backbone" and word in ("auto", "none")):
        return word
    return text


def scalar(text: str) -> Any:
    """Return text as the number, or the true or false, that it spells. Other text stays text."""
    for number in int, float:
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())
