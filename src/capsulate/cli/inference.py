"""The commands that use a trained model: evaluate, predict and export."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import capsulate
from capsulate import console
from capsulate.cli.flags import ReadingFlags, given
from capsulate.cli.output import say, say_json, say_table
from capsulate.files import csv_text
from capsulate.validation import require

if TYPE_CHECKING:
    from capsulate import Evaluation
    from capsulate.data import Skipped
    from capsulate.study.diagnostics import Robustness

Others = Annotated[list[Path] | None, Parameter("--with")]

_MOST_CLASSES_IN_A_MATRIX = 20
_SOME_UNREADABLE = 1


def evaluate(
    model: Path,
    data: str,
    /,
    *,
    others: Others = None,
    combine: Literal["probabilities", "scores"] = "probabilities",
    split: Literal["train", "val", "test"] | None = None,
    robustness: bool = False,
    json: bool = False,
    flags: ReadingFlags = None,
) -> None:
    """Score a model on labelled images.

    Args:
        model: A run folder or a model file
        data: A dataset's name, a folder, a CSV file or an .npz file
        others: Another model for an ensemble. May be repeated
        combine: Whether an ensemble averages probabilities, the default, or sums scores
        split: One of the data's own. Default: test, else val, else all images
        robustness: Also score the images after rotations, shifts and scalings
        json: Print one JSON object
    """
    require(not (robustness and others), "--robustness looks at one model. Leave out --with.")
    predictor = capsulate.load(model, *others or (), combine=combine)
    evaluation = predictor.evaluate(data, split, **given(flags))
    changes = capsulate.robustness(capsulate.load(model), data, split) if robustness else None
    if json:
        say_json(evaluation.to_dict() | ({"robustness": asdict(changes)} if changes else {}))
        return
    _say_evaluation(evaluation)
    if changes:
        _say_robustness(changes)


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
                say_row(each.path, each.label, *(round(number, 6) for number in numbers))
            elif each.label is None:
                say(f"{each.path}: none of these (familiarity {each.familiarity:.2f})")
            else:
                say(f"{each.path}: {each.label} ({each.probabilities[each.label]:.1%})")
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


def _say_evaluation(evaluation: "Evaluation") -> None:
    say(f"Accuracy: {evaluation.accuracy:.2%} of {evaluation.images:,} images")
    say(f"Balanced accuracy: {evaluation.balanced_accuracy:.2%}")
    classes, recall = evaluation.classes, evaluation.recall
    has_matrix = len(classes) <= _MOST_CLASSES_IN_A_MATRIX
    rows: list[list[object]] = [["#", "Class", "Images", "Recall"]]
    rows[0] += [f"as #{number}" for number in range(len(classes))] if has_matrix else ["Most often mistaken for"]
    for label, (name, counts) in enumerate(zip(classes, evaluation.confusion, strict=True)):
        mistakes, other = max(((count, i) for i, count in enumerate(counts) if i != label), default=(0, 0))
        confusion = counts if has_matrix else [f"{classes[other]} ({mistakes})" if mistakes else ""]
        rows.append([label, name, sum(counts), "" if recall[name] is None else f"{recall[name]:.1%}", *confusion])
    say()
    say_table(rows, text_columns=2)
    if not has_matrix:
        say("--json gives the whole confusion matrix.")


def _say_robustness(changes: "Robustness") -> None:
    for title, curve in ("Rotation", changes.rotation), ("Shift", changes.shift), ("Scale", changes.scale):
        say()
        say_table([[title, *curve], ["Accuracy", *(f"{accuracy:.1%}" for accuracy in curve.values())]])
