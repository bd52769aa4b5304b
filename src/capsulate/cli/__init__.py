"""The `capsulate` command. Each command imports the library when it runs, so that `--help` needs no torch."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from capsulate.cli import inference, overview, training
from capsulate.console import printable
from capsulate.errors import CapsulateError

_MISTAKE, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def _app() -> App:
    app = App(
        name="capsulate",
        help="Capsule networks that train fast, on a laptop too.",
        # A path that begins with a bracket is no JSON.
        default_parameter=Parameter(negative=(), show_default=False, json_list=False, json_dict=False),
        result_action="return_value",
    )
    commands: tuple[Callable[..., int | None], ...] = (
        *(training.train, training.resume, inference.evaluate, inference.predict, inference.export),
        *(training.sweep, training.report, overview.data, overview.models, overview.benchmark),
    )
    for order, command in enumerate(commands):
        app.command(command, sort_key=order)
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _app()(sys.argv[1:] if arguments is None else arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (CapsulateError, CycloptsError) as error:
        hint = " See --help." if isinstance(error, CycloptsError) else ""
        print(*map(printable, f"error: {error}{hint}".split("\n")), sep="\n", file=sys.stderr)
        status = _MISTAKE
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        status = _BROKEN_PIPE
    sys.exit(status or 0)
