"""Lists with an entry for each image, to and from JSON. A reader raises `ValueError` for one of the wrong shape."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from capsulate.data.manifest import Label

T = TypeVar("T")


def pack(values: Sequence[Hashable]) -> dict[str, list[Any]]:
    """Return the distinct values and, unless there is only one, a position among them for each entry."""
    positions = {value: position for position, value in enumerate(dict.fromkeys(values))}
    return {"values": list(positions), "codes": [positions[value] for value in values] if len(positions) > 1 else []}


def unpack(packed: Any, count: int, read: Callable[[Any], T]) -> list[T]:
    """Undo `pack` for `count` entries. `read` checks and converts each distinct value."""
    values = dict(enumerate(list_of(packed["values"], read)))
    entries = [values[code] for code in packed["codes"] or [0] * count]
    if len(entries) != count:
        raise ValueError(f"a list has {len(entries)} entries for {count} images")
    return entries


def list_of(value: Any, read: Callable[[Any], T]) -> list[T]:
    return [read(item) for item in of_type(list, value)]


def of_type(kind: type[T], value: Any) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"{value!r:.40} is no {kind.__name__}")
    return value


def text(value: Any) -> str:
    return of_type(str, value)


def optional_text(value: Any) -> str | None:
    return None if value is None else text(value)


def texts(value: Any) -> tuple[str, ...]:
    return tuple(list_of(value, text))


def optional_label(value: Any) -> Label | None:
    return texts(value) if isinstance(value, list) else optional_text(value)
