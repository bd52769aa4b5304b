"""The commands that use a trained model: predict, explain and export."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import capsulate
from capsulate import console
from capsulate.cli.output import say, say_json
from capsulate.files import csv_text
from capsulate.validation import require

if TYPE_CHECKING:
    from capsulate.data import Skipped

Others = Annotated[list[Path] | None, Parameter("--with")]

_SOME_UNREADABLE = 1


def predict(
    model: Path,
    /,
    *paths: Path,
    others: Others = None,
    combine: Literal["probabilities", "scores"] = "probabilities",
    reject: bool = False,
    json: bool = False,
    csv: bool = False,
) -> int:
    """Name the class of each image. The exit status is 1 if some could not be read.

    Args:
        model: A run folder or a model file
        paths: Image files, or folders of them
        others: Another model for an ensemble. May be repeated
        combine: Whether an ensemble averages probabilities, the default, or sums scores
        reject: Answer "none of these" for an image that is less familiar than 95% of the validation images
        json: Print a JSON object for each image, with all scores and probabilities, and its familiarity
        csv: Print the same as CSV
    """
    require(paths, "Give the images to predict, as files or folders.")
    require(not (json and csv), "Choose one of --json and --csv.")
    predictor, status = capsulate.load(model, *others or (), combine=combine), 0

    def complain(skipped: "Skipped") -> None:
        nonlocal status
        status = _SOME_UNREADABLE
        print(console.printable(f"error: Cannot read {skipped.name}: {skipped.reason}."), file=sys.stderr)

    def say_row(*cells: object) -> None:
        text = csv_text([cells])[:-1]
        print(console.printable(text) if sys.stdout.isatty() else text)

    predictions = predictor.iter_predictions(paths, on_unreadable=complain, reject=reject)
    if csv:
        columns = (f"{kind}:{name}" for kind in ("probability", "score") for name in predictor.classes)
        say_row("path", "label", *columns, "familiarity")
    # On a terminal the answers show the progress, and a bar would tear them.
    with console.silenced(sys.stdout.isatty()), predictor._quickest_start(paths):
        for each in predictions:
            if json:
                say_json(asdict(each))
            elif csv:
                numbers = *each.probabilities.values(), *each.scores.values(), each.familiarity
                say_row(each.path, "|".join(each.labels), *(round(number, 6) for number in numbers))
            elif each.label is None:
                say(f"{each.path}: none of these (familiarity {each.familiarity:.2f})")
            else:
                labels = ", ".join(f"{label} ({each.probabilities[label]:.1%})" for label in each.labels)
                say(f"{each.path}: {labels or 'no label'}")
    return status


def export(
    model: Path,
    /,
    *,
    out: Path,
    int8: Annotated[bool, Parameter("--int8")] = False,
    data: str | None = None,
    reject: bool = False,
) -> None:
    """Write an ONNX file, or a C file and its header, and check it against the model.

    Args:
        model: A run folder or a model file
        out: The file to write, as model.onnx or model.c
        int8: Give the C 8-bit weights and integer convolutions
        data: Images to calibrate int8 on, with or without labels. Default: the run's training images
        reject: Answer -1 for an unfamiliar image
    """
    from capsulate.inference.export import export as write

    for line in write(capsulate.load(model), out, int8=int8, data=data, reject=reject).lines:
        say(line)
