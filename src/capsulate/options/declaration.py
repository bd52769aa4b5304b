"""Declaring an option once. The declaration gives its flag, recipe key, keyword, help and check."""

from dataclasses import Field, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from capsulate.validation import coerce_fields, require, require_between

Section = Literal["Data", "Augmentation", "Model", "Architecture", "Training", "Machine"]


class Declaration(NamedTuple):
    annotation: Any
    section: Section
    help: str
    within: tuple[float, float] | None
    fraction: bool


DECLARED: dict[str, Declaration] = {}


def option(
    section: Section,
    help: str,
    default: Any = None,
    *,
    within: tuple[float, float] | None = None,
    fraction: bool = False,
) -> Any:
    """A field of `Settings`. Write `section` and `help` as plain text: the command reads them from the source.

    Args:
        within: The least and the most that it, or each of its items, may be.
        fraction: Whether it runs from 0 to below 1.
    """
    metadata = {"declared": (section, help, within, fraction)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """Options that check themselves. A plain field takes up an option of another class, with a new default."""

    def __init_subclass__(cls) -> None:
        for name, value in vars(cls).items():
            if isinstance(value, Field) and "declared" in value.metadata:
                DECLARED.setdefault(name, Declaration(get_type_hints(cls)[name], *value.metadata["declared"]))

    def __post_init__(self) -> None:
        coerce_fields(self)
        for name in (each.name for each in fields(self) if each.name in DECLARED):
            if within := DECLARED[name].within:
                require_between(self, *within, name)
            if DECLARED[name].fraction:
                value = getattr(self, name)
                require(0 <= value < 1, f"{name} must be a fraction from 0 to below 1, such as 0.1, not {value}.")


def declare(owner: type, name: str) -> None:
    """Make a plain field of a user's model an option, unless there is one of that name whose values it can take."""
    annotation = get_type_hints(owner)[name]
    known = DECLARED.setdefault(name, Declaration(annotation, "Architecture", "Of a registered model", None, False))
    require(
        known.section == "Architecture" and _kinds(known.annotation) == _kinds(annotation),
        f"There is already an option {name}, which means something else. Give yours another name.",
    )


def _kinds(annotation: Any) -> set[Any]:
    if get_origin(annotation) in (Union, UnionType):
        return set().union(*map(_kinds, get_args(annotation))) - {NoneType}
    return {get_origin(annotation) or annotation}


def names_in(section: Section | None) -> list[str]:
    return [name for name, declaration in DECLARED.items() if section in (None, declaration.section)]
