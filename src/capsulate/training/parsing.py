"""Settings as people type them, in a flag or a file, brought to the types that they are declared with."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from capsulate.options.declaration import DECLARED
from capsulate.plugins import load_plugins
from capsulate.validation import coerce, require, unknown

_SYNONYMS = {"from": "start_from", "lr": "learning_rate", "batch": "batch_size", "colour": "color"}
_NAMES_IN_ANY_CASE = "model", "variant", "device"


def read_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values under the fields' own names. None counts as not given."""
    settings: dict[str, Any] = {}
    for key, value in values.items():
        name = re.sub(r"[- ]", "_", key.strip().lower())
        name = _SYNONYMS.get(name, name)
        if name not in DECLARED:
            load_plugins()
        if name not in DECLARED:
            raise unknown("recipe key", key, DECLARED)
        require(name not in settings, f"{name} is given twice. Keep one.")
        if value is not None:
            settings[name] = _read(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    return settings


def _read(name: str, value: Any) -> Any:
    annotation = DECLARED[name].annotation
    kind = get_args(annotation)[0] if get_origin(annotation) in (Union, UnionType) else annotation
    kind = get_origin(kind) or kind
    if isinstance(value, str):
        if kind is tuple:
            value = [_scalar(item) for item in re.split(r"\s*[,;x×\s]\s*", value.strip("[]() ").lower())]
        elif kind is dict:
            pairs = [pair.partition("=") for pair in value.split(",")]
            require(all(equals for _, equals, _ in pairs), f"{name} takes field=value, not {value!r}.")
            value = {key.strip(): _scalar(item) for key, _, item in pairs}
        elif kind in (int, float, bool):
            value = _scalar(value)
        elif name == "color":
            value = value.strip().lower().replace("gray", "grey")
        elif (
            (name == "backbone" and value.strip().lower() in ("auto", "none"))
            or kind is Literal
            or name in _NAMES_IN_ANY_CASE
        ):
            value = value.strip().lower()
    if name == "size":
        value = value if isinstance(value, list | tuple) else [value]
        value = value * 2 if len(value) == 1 else value
    return coerce(name, value, annotation)


def _scalar(text: str) -> Any:
    for number in int, float:
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())
