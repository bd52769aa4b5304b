"""The public interface, a line for each thing that a program can name. Run this file at a release to record it."""

import contextlib
import dataclasses
import inspect
import io
import os
import re

import capsulate
from capsulate.cli import main

COMMANDS = "train", "resume", "evaluate", "predict", "export", "sweep", "report", "data", "models", "benchmark"
COMMANDS += ("explain",)


def calls(name, function):
    """A parameter that may go by position keeps its place, and one that has a default keeps having one."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) and each.name not in ("self", "cls"):
            yield f"{name}({place}: {each.name})"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD) and each.name not in ("self", "cls"):
            yield f"{name}({each.name}={'...' * (each.default is not each.empty)})"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind == each.VAR_POSITIONAL else '**'})"


def members(name, kind):
    if issubclass(kind, tuple):
        yield f"{name} unpacks to {', '.join(kind._fields)}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    own = (key for base in kind.__mro__ if base.__module__.startswith("capsulate") for key in vars(base))
    for key in (key for key in own if not key.startswith("_")):
        yield f"{name}.{key}"
        if inspect.isroutine(member := getattr(kind, key)):
            yield from calls(f"{name}.{key}", member)


def flags(command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    listed = re.findall(r"^[│|][ *]{1,4}((?:[A-Z_-]+ )?--\S+(?: --\S+)*)", text.getvalue(), re.MULTILINE)
    return {f"capsulate {command} {flag}" for names in listed for flag in re.findall(r"--[\w-]+", names)}


def interface():
    for module in capsulate, capsulate.nn:
        for key in module.__all__:
            yield (name := f"{module.__name__}.{key}")
            if callable(value := getattr(module, key)) and value is not capsulate.CapsulateError:
                yield from calls(name, value)
            if inspect.isclass(value):
                yield from members(name, value)
    for command in COMMANDS:
        yield from flags(command)


if __name__ == "__main__":
    os.environ["COLUMNS"] = "200"
    print(*sorted(set(interface())), sep="\n")
