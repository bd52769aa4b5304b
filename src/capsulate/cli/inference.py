"""The commands that use a trained model: predict, explain and export."""

import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import capsulate
from capsulate import console
from capsulate.cli.output import say, say_json
from capsulate.files import csv_text, make_folder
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
    predictor, unreadable = capsulate.load(model, *others or (), combine=combine), list["Skipped"]()

    def say_row(*cells: object) -> None:
        text = csv_text([cells])[:-1]
        print(console.printable(text) if sys.stdout.isatty() else text)

    predictions = predictor.iter_predictions(paths, on_unreadable=partial(_complain, unreadable), reject=reject)
    if csv:
        columns = (f"{kind}:{name}" for kind in ("probability", "score") for name in predictor.classes)
        say_row("path", "label", *columns, "familiarity")
    # On a terminal the answers show the progress, and a bar would tear them.
    with console.silenced(sys.stdout.isatty()), predictor._quickest_start(paths):
        for each in predictions:
            if json:
                say_json({key: value for key, value in asdict(each).items() if key != "labels" or predictor.thresholds})
            elif csv:
                numbers = *each.probabilities.values(), *each.scores.values(), each.familiarity
                say_row(each.path, "|".join(each.labels), *(round(number, 6) for number in numbers))
            elif each.label is None:
                say(f"{each.path}: none of these (familiarity {each.familiarity:.2f})")
            else:
                labels = ", ".join(f"{label} ({each.probabilities[label]:.1%})" for label in each.labels)
                say(f"{each.path}: {labels or 'no label'}")
    return _SOME_UNREADABLE * bool(unreadable)


def explain(model: Path, /, *paths: Path, out: Path, poses: bool = False) -> int:
    """Draw where in each image the model found its answer. The exit status is 1 if some could not be read.

    Args:
        model: A run folder or a model file
        paths: Image files, or folders of them
        out: The folder for the pictures, one PNG for each image
        poses: Also draw what each dimension of the class capsule stands for. This needs a decoder
    """
    from capsulate.explanations.maps import explain_held
    from capsulate.explanations.overlays import figure, require_decoder, save_figure

    require(paths, "Give the images to explain, as files or folders.")
    classifier, unreadable, written = capsulate.load(model), list["Skipped"](), set[Path]()
    if poses:
        require_decoder(classifier.model)
    files = list(classifier._sources(paths))
    make_folder(out)
    for file in files:
        held, _ = classifier._decoded([file], 0, partial(_complain, unreadable))
        for each in explain_held(classifier, held[classifier.preprocessing]):
            picture = save_figure(figure(classifier, file, each, poses), out, file, written)
            say(f"{file}: {each.label} ({each.probability:.1%}), in {picture}")
    return _SOME_UNREADABLE * bool(unreadable)


def _complain(unreadable: list["Skipped"], skipped: "Skipped") -> None:
    unreadable.append(skipped)
    print(console.printable(f"error: Cannot read {skipped.name}: {skipped.reason}."), file=sys.stderr)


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
    from capsulate.export import export as write

    for line in write(capsulate.load(model), out, int8=int8, data=data, reject=reject).lines:
        say(line)
