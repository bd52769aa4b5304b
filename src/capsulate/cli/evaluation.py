"""The command that scores a model: evaluate."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import capsulate
from capsulate import console
from capsulate.cli.flags import ReadingFlags, typed
from capsulate.cli.inference import Others
from capsulate.cli.output import say, say_json, say_table
from capsulate.files import write_atomically
from capsulate.validation import require

if TYPE_CHECKING:
    from capsulate import Evaluation
    from capsulate.explanations.diagnostics import Robustness

_MOST_CLASSES_IN_A_MATRIX = 20
_SHOWN = {"balanced_accuracy": ".2%", "macro_f1": ".3f", "roc_auc": ".3f", "calibration_error": ".3f"}
_SHOWN_OF_SEVERAL = {
    "macro_f1": ".3f",
    "micro_f1": ".3f",
    "average_precision": ".3f",
    "top_match": ".2%",
    "top_recall": ".2%",
}


def evaluate(
    model: Path,
    data: str,
    /,
    *,
    others: Others = None,
    combine: Literal["probabilities", "scores"] = "probabilities",
    split: Literal["train", "val", "test"] | None = None,
    by: str | None = None,
    against: Path | None = None,
    out: Path | None = None,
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
        by: A column of the table, by whose values to split the results
        against: Another model, to test whether the two differ
        out: A folder for every prediction, the tables and the plots
        robustness: Also score the images after rotations, shifts and scalings
        json: Print one JSON object, with every figure
    """
    from capsulate.evaluation.writing import comparisons_csv, parts_csv

    require(not (robustness and others), "--robustness looks at one model. Leave out --with.")
    require(not (out and out.is_file()), f"{out} is a file. Give a folder as --out.")
    predictor, rival = capsulate.load(model, *others or (), combine=combine), against and capsulate.load(against)
    evaluation, comparison, changes = predictor.evaluate(data, split, **typed(flags)), None, None
    parts = evaluation.by(by) if by else {}
    with console.silenced():  # the same warnings again
        if rival:
            rival._remembered = predictor._remembered  # so that both read the same images
            theirs = rival.evaluate(data, split, **typed(flags))
            comparison = evaluation.against(theirs, (str(model), str(against)))
        images = predictor._load(data, predictor._preprocessings[0], split, typed(flags)) if robustness else None
    if images:
        changes = capsulate.robustness(capsulate.load(model), images)
    if out:
        evaluation.save(out)
        if by:
            write_atomically(out / "by.csv", parts_csv(by, parts))
        if comparison:
            write_atomically(out / "comparison.csv", comparisons_csv([comparison]))
        console.notify(f"Predictions, tables and plots: {out}")
    if json:
        more: dict[str, Any] = {
            "by": {value: each.to_dict() for value, each in parts.items()},
            "against": comparison and asdict(comparison) | {"conclusion": comparison.conclusion},
            "robustness": changes and asdict(changes),
        }
        say_json(evaluation.to_dict() | {key: value for key, value in more.items() if value})
        return
    _say_evaluation(evaluation)
    if by:
        _say_parts(by, parts)
    if comparison:
        say()
        counts = f"{comparison.only_first:,} images right, and only {against} {comparison.only_second:,}"
        say(f"Only {model} gets {counts}. McNemar's p is {comparison.mcnemar_p:.3g}.")
        say(comparison.conclusion)
    if changes:
        _say_robustness(changes)


def _say_evaluation(evaluation: "Evaluation") -> None:
    from capsulate.evaluation.tables import text, title

    answers, (value, low, high) = evaluation.predictions, evaluation.metrics["accuracy"]
    groups = "" if answers.groups is None else f", over {answers.units().max() + 1:,} groups"
    interval = "" if low is None else f" (95% interval {low:.2%} to {high:.2%}{groups})"
    say(f"{title('accuracy', answers)}: {value:.2%} of {evaluation.images:,} images{interval}")
    for name, form in (_SHOWN_OF_SEVERAL if answers.multilabel else _SHOWN).items():
        say(f"{title(name, answers)}: {text(evaluation.metrics[name], form)}")
    classes, has_matrix = evaluation.classes, 0 < len(evaluation.confusion) <= _MOST_CLASSES_IN_A_MATRIX
    rows: list[list[object]] = [["#", "Class", "Images", "Recall", *["Precision"] * answers.multilabel]]
    for label, (name, figures) in enumerate(evaluation.class_metrics.items()):
        shares = (figures[key].value for key in ("sensitivity", *["precision"] * answers.multilabel))
        rows.append(
            [
                label,
                name,
                answers.y_true[:, label].sum(),
                *("undefined" if each is None else f"{each:.1%}" for each in shares),
            ]
        )
    if evaluation.confusion:
        rows[0] += [f"as #{number}" for number in range(len(classes))] if has_matrix else ["Most often mistaken for"]
    for label, counts in enumerate(evaluation.confusion):
        mistakes, other = max(((count, i) for i, count in enumerate(counts) if i != label), default=(0, 0))
        rows[1 + label] += counts if has_matrix else [f"{classes[other]} ({mistakes})" if mistakes else ""]
    say()
    say_table(rows, text_columns=2)
    if evaluation.confusion and not has_matrix:
        say("--json gives the whole confusion matrix.")


def _say_parts(column: str, parts: dict[str, "Evaluation"]) -> None:
    from capsulate.evaluation.tables import text, title

    shown, answers = {"accuracy": ".1%", "macro_f1": ".3f", "roc_auc": ".3f"}, next(iter(parts.values())).predictions
    rows = [[column, "Images", *(title(name, answers) for name in shown)]]
    for value, each in parts.items():
        rows.append(
            [value or "(empty)", f"{each.images:,}", *(text(each.metrics[name], form) for name, form in shown.items())]
        )
    say()
    say_table(rows)


def _say_robustness(changes: "Robustness") -> None:
    for title, curve in ("Rotation", changes.rotation), ("Shift", changes.shift), ("Scale", changes.scale):
        say()
        say_table([[title, *curve], ["Accuracy", *(f"{accuracy:.1%}" for accuracy in curve.values())]])
