"""A flag for each declared option. Values stay text here, so that flags and files are read by the same rules."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import asdict, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import Group, Parameter

from capsulate.options.declaration import DECLARED, Section
from capsulate.plugins import load_plugins

_DECLARING = "options/data.py", "options/augmentation.py", "models/*.py", "training/recipe.py"
_GROUPS = {name: Group(name, sort_key=order) for order, name in enumerate(get_args(Section), 1)}
_SPELLINGS = {"start_from": "--from"}

Words = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Whole = Annotated[int, Parameter(converter=lambda _, tokens: int(tokens[0].value))]  # cyclopts would round 2.7


def _declarations() -> Iterator[tuple[str, str, str, bool]]:
    """Each option's name, section and help, and whether it is a switch. To import them would load torch for --help."""
    for path in (path for pattern in _DECLARING for path in sorted(Path(__file__).parents[1].glob(pattern))):
        classes = (node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef))
        for line in (line for node in classes for line in node.body):
            match line:
                case ast.AnnAssign(ast.Name(name), kind, ast.Call(ast.Name("option"), [section, help, *_])):
                    yield name, ast.literal_eval(section), ast.literal_eval(help), ast.unparse(kind) == "bool"


_OPTIONS = {each[0]: each[1:] for each in _declarations() if each[0] != "data"}
load_plugins()
_OPTIONS |= {
    name: (each.section, each.help, each.annotation is bool)
    for name, each in DECLARED.items()
    if name not in {*_OPTIONS, "data"}
}


def _flags(wanted: Callable[[str, str], bool]) -> Any:
    flags = []
    for name, (section, help, is_switch) in _OPTIONS.items():
        if wanted(name, section):
            flag = _SPELLINGS.get(name, f"--{name.replace('_', '-')}")
            negative = f"--no-{flag[2:]}" if is_switch else ()
            parameter = Parameter(flag, negative=negative, metavar="", help=help, group=_GROUPS[section])
            flags.append((name, Annotated[(bool if is_switch else str) | None, parameter], None))
    kind = make_dataclass("Flags", flags, kw_only=True, frozen=True)
    kind.__module__ = __name__  # cyclopts does not look into what seems to be the standard library's
    return Annotated[kind | None, Parameter(name="*")]


if TYPE_CHECKING:
    TrainFlags = Any
    SweepFlags = Any
    DataFlags = Any
    ReadingFlags = Any
    ArchitectureFlags = Any
else:
    TrainFlags = _flags(lambda name, section: True)
    SweepFlags = _flags(lambda name, section: name not in ("iterations", "fold"))
    DataFlags = _flags(lambda name, section: section == "Data" or name in ("model", "backbone"))
    ReadingFlags = _flags(lambda name, section: name.endswith("_column") or name in ("group", "as_is"))
    ArchitectureFlags = _flags(lambda name, section: section == "Architecture" and name != "backbone")


def given(flags: Any) -> dict[str, Any]:
    return {} if flags is None else {name: value for name, value in asdict(flags).items() if value is not None}
