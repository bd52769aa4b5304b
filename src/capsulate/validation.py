"""Checking settings that come from a file, a flag or a call against the annotations of a dataclass."""

import difflib
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from capsulate.errors import CapsulateError

T = TypeVar("T")

_NOUNS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", dict: "a table"}


def unknown(what: str, name: object, known: Iterable[str]) -> CapsulateError:
    choices = list(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return CapsulateError(f"Unknown {what} {name!r}. {hint}Choose from {', '.join(choices)}.")


def require(condition: object, message: str) -> None:
    if not condition:
        raise CapsulateError(message)


def require_between(settings: object, low: float, high: float, *names: str) -> None:
    """Each named attribute, or every item of it, lies within the bounds unless it is None."""
    for name in names:
        value = getattr(settings, name)
        for item in value if isinstance(value, tuple) else [value]:
            if item is not None and not low <= item <= high:
                bound = f"at least {low:,}" if item < low else f"at most {high:,}"
                raise CapsulateError(f"{name} must be {bound}, not {item}.")


def coerce(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. Nothing is rounded, and a lone item counts as a list of one."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType) and len(kinds := set(arguments) - {NoneType}) == 1:
        return None if value is None else coerce(name, value, kinds.pop())
    if origin in (Union, UnionType) and get_origin(arguments[0]) is Literal and len(arguments) == 2:
        words, other = arguments  # such as "auto" or a number
        if isinstance(value, str) and value.lower() not in get_args(words):
            raise unknown(name, value, [*get_args(words), "LOW,HIGH" if get_origin(other) is tuple else "a number"])
        return coerce(name, value, words if isinstance(value, str) else other)
    if origin is Literal:
        if isinstance(value, str) and value.lower() in arguments:
            return value.lower()
        raise unknown(name, value, arguments)
    if origin is tuple and arguments:
        items = value if isinstance(value, list | tuple) else [value]
        require(... in arguments or len(items) == len(arguments), f"{name} takes {len(arguments)} values, not {value}.")
        return tuple(coerce(name, item, arguments[0]) for item in items)
    require(
        origin in _NOUNS,
        f"{name} is stored with the model, so declare it as bool, int, float, str or tuple[float, ...], "
        f"not as {getattr(annotation, '__name__', annotation)}.",
    )
    if origin in (int, float):
        number = isinstance(value, numbers.Real) and not isinstance(value, bool) and _is_finite(value)
        fits = number and (origin is float or value == int(value))
    else:
        fits = isinstance(value, origin)
    require(fits, f"{name} must be {_NOUNS[origin]}, not {value!r}.")
    return origin(value)


def _is_finite(number: Any) -> bool:
    return bool(abs(number) < 1e300)  # math.isfinite raises on an integer that no float can hold


@cache
def _annotations(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def coerce_fields(instance: object) -> None:
    """Bring every field of a dataclass, also a frozen one, to its annotated type."""
    kind: Any = type(instance)
    for name, annotation in _annotations(kind).items():
        object.__setattr__(instance, name, coerce(name, getattr(instance, name), annotation))


def from_mapping(kind: Callable[..., T], values: Mapping[str, Any], what: str) -> T:
    """The dataclass `kind` with these values. `what` names a key in the message for an unknown one."""
    annotations = _annotations(kind)
    for name in values:
        if name not in annotations:
            raise unknown(what, name, annotations)
    return kind(**{name: coerce(name, value, annotations[name]) for name, value in values.items()})
