"""A flag for each key of a recipe. Values stay text here, so that flags and files are read by the same rules."""

from collections.abc import Iterable
from dataclasses import asdict, fields, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from capsulate.training.recipe import Recipe, names_in

_SECTIONS = "Data", "Augmentation", "Model", "Architecture", "Training", "Machine"
_GROUPS = {name: Group(name, sort_key=order) for order, name in enumerate(_SECTIONS, 1)}
_SPELLINGS = {"start_from": "--from"}

Words = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Whole = Annotated[int, Parameter(converter=lambda _, tokens: int(tokens[0].value))]  # cyclopts would round 2.7


def _flags(names: Iterable[str]) -> Any:
    flags = []
    for field in (field for field in fields(Recipe) if field.name in names and field.name != "data"):
        is_switch = isinstance(field.default, bool)
        flag = _SPELLINGS.get(field.name, f"--{field.name.replace('_', '-')}")
        parameter = Parameter(
            flag,
            negative=f"--no-{flag[2:]}" if is_switch else (),
            metavar="",
            help=field.metadata["help"],
            group=_GROUPS[field.metadata["group"]],
        )
        flags.append((field.name, Annotated[(bool if is_switch else str) | None, parameter], None))
    kind = make_dataclass("Flags", flags, kw_only=True, frozen=True)
    kind.__module__ = __name__  # cyclopts does not look into what seems to be the standard library's
    return Annotated[kind | None, Parameter(name="*")]


if TYPE_CHECKING:
    TrainFlags = Any
    SweepFlags = Any
    DataFlags = Any
    ArchitectureFlags = Any
else:
    TrainFlags = _flags(names_in(None))
    SweepFlags = _flags(set(names_in(None)) - {"iterations"})
    DataFlags = _flags([*names_in("Data"), "model"])
    ArchitectureFlags = _flags(names_in("Architecture"))


def given(flags: Any) -> dict[str, Any]:
    return {} if flags is None else {name: value for name, value in asdict(flags).items() if value is not None}
