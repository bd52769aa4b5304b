"""An evaluation's figures as rows, for people and for programs. The first row is the header."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import TYPE_CHECKING, Any

from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Metric, Metrics

if TYPE_CHECKING:
    from capsulate.evaluation.result import Evaluation

TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f1": "F1",
    "macro_precision": "Macro precision",
    "macro_specificity": "Macro specificity",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "roc_auc": "ROC AUC",
    "average_precision": "Average precision",
    "mcc": "Matthews correlation",
    "kappa": "Cohen's kappa",
    "calibration_error": "Calibration error",
    "top_match": "Exact match, given the number of labels",
    "top_recall": "Labels found, given their number",
}
_OF_SEVERAL = {
    "accuracy": "Exact match",
    "balanced_accuracy": "Macro recall",
    "average_precision": "Mean average precision",
}
# The main table's columns, and the overall figure under each.
_MAIN = {
    "precision": "macro_precision",
    "sensitivity": "balanced_accuracy",
    "specificity": "macro_specificity",
    "f1": "macro_f1",
    "roc_auc": "roc_auc",
}


def title(name: str, answers: Predictions) -> str:
    return (TITLES | _OF_SEVERAL if answers.multilabel else TITLES)[name]


def text(measure: Metric, form: str = ".3f", between: str = " to ") -> str:
    value, low, high = measure
    if value is None:
        return "undefined"
    return f"{value:{form}}" + ("" if low is None else f" ({low:{form}}{between}{high:{form}})")


def caption(evaluation: "Evaluation") -> str:
    answers = evaluation.predictions
    groups = "" if answers.groups is None else f" that resample {answers.units().max() + 1:,} whole groups"
    return f"On {len(answers):,} images, with 95% intervals{groups}."


def overall_rows(evaluation: "Evaluation") -> list[list[str]]:
    figures = ([title(name, evaluation.predictions), text(each)] for name, each in evaluation.metrics.items())
    return [["Overall", "Value"], *figures]


def class_rows(evaluation: "Evaluation", form: str = ".3f", between: str = " to ") -> list[list[str]]:
    counts = evaluation.predictions.y_true.sum(0).tolist()
    rows = [["Class", "Images", *map(TITLES.__getitem__, _MAIN)]]
    for (name, figures), count in zip(evaluation.class_metrics.items(), counts, strict=True):
        rows.append([name, f"{count:,}", *(text(figures[key], form, between) for key in _MAIN)])
    means = (text(evaluation.metrics[key], form, between) for key in _MAIN.values())
    return [*rows, ["Mean", f"{evaluation.images:,}", *means]]


def as_json(figures: Metrics) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, (value, low, high) in figures.items():
        values |= {name: value, f"{name}_interval": None if low is None else [low, high]}
    return values


def as_csv(heading: str, figures: Mapping[str, Metrics], counts: list[int]) -> list[list[object]]:
    """A row for each key. An undefined value is an empty cell."""
    names = next(iter(figures.values()))
    rows: list[list[object]] = [
        [heading, "images", *(f"{name}{end}" for name in names for end in ("", "_low", "_high"))]
    ]
    for (key, each), count in zip(figures.items(), counts, strict=True):
        rows.append([key, count, *(rounded(number) for measure in each.values() for number in measure)])
    return rows


def rounded(number: float | None) -> float | None:
    return None if number is None else round(number, 6)


def prediction_rows(answers: Predictions) -> Iterator[list[object]]:
    """Several labels are joined by |. The table's own columns come last."""
    more = ({} if answers.groups is None else {"group": answers.groups}) | dict(answers.columns)
    own = ["image", "class", "predicted", "right", *(f"probability:{name}" for name in answers.classes)]
    yield [*own, *(f"data:{name}" if name in own else name for name in more)]
    for index, is_right in enumerate(answers.correct.tolist()):
        labels = ("|".join(compress(answers.classes, each[index])) for each in (answers.y_true, answers.y_pred))
        numbers = answers.probabilities[index].astype(float).round(6).tolist()
        yield [answers.names[index], *labels, int(is_right), *numbers, *(cells[index] for cells in more.values())]
