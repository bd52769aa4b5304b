"""Metrics as text for people to read. The first row of a table is its header, and `markup` lays it out."""

import numpy as np

from capsulate.evaluation.intervals import Metric
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import MACRO_AVERAGES, Measurements

_TITLES = {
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
_MULTILABEL_TITLES = _TITLES | {
    "accuracy": "Exact match",
    "balanced_accuracy": "Macro recall",
    "average_precision": "Mean average precision",
}
_CLASS_COLUMNS = "precision", "sensitivity", "specificity", "f1", "roc_auc"


def title(metric: str, predictions: Predictions) -> str:
    """Return what an overall metric is called, which for some depends on whether there are several labels."""
    return _MULTILABEL_TITLES[metric] if predictions.multilabel else _TITLES[metric]


def format_value(value: float | None, spec: str = ".3f") -> str:
    return "undefined" if value is None else format(value, spec)


def format_metric(metric: Metric, spec: str = ".3f", separator: str = " to ") -> str:
    """Return such text as `0.912 (0.880 to 0.935)`."""
    value = format_value(metric.value, spec)
    if metric.low is None:
        return value
    return f"{value} ({metric.low:{spec}}{separator}{metric.high:{spec}})"


def group_count(predictions: Predictions) -> int:
    """Return the number of independent observations among the images that are scored."""
    return len(np.unique(predictions.units()[predictions.scored]))


def uncertain_note(predictions: Predictions) -> str:
    """Return a sentence that counts the uncertain labels, or nothing if there are none."""
    if predictions.known is None:
        return ""
    return f"Uncertain labels, {(~predictions.known).sum():,} of {predictions.known.size:,}, count in no metric."


def caption(predictions: Predictions) -> str:
    """Return what the metrics and their intervals rest on."""
    text = f"On {predictions.scored.sum():,} images"
    if predictions.folds:
        text += f", cross-fitted in {predictions.folds} folds"
    text += ", with 95% intervals"
    if predictions.groups is not None:
        text += f" that resample {group_count(predictions):,} whole groups"
    return f"{text}. {uncertain_note(predictions)}".rstrip()


def overall_rows(predictions: Predictions, measurements: Measurements) -> list[list[str]]:
    """Return a row for each overall metric."""
    rows = [["Overall", "Value"]]
    for name, metric in measurements.overall.items():
        rows.append([title(name, predictions), format_metric(metric)])
    return rows


def class_rows(predictions: Predictions, measurements: Measurements, separator: str = " to ") -> list[list[str]]:
    """Return a row for each class, and then one of their means."""
    rows = [["Class", "Images", *(_TITLES[column] for column in _CLASS_COLUMNS)]]
    counts = predictions.y_true.sum(axis=0)
    for (name, metrics), count in zip(measurements.by_class.items(), counts, strict=True):
        cells = [format_metric(metrics[column], separator=separator) for column in _CLASS_COLUMNS]
        rows.append([name, f"{count:,}", *cells])
    means = {class_metric: measurements.overall[name] for name, class_metric in MACRO_AVERAGES.items()}
    cells = [format_metric(means[column], separator=separator) for column in _CLASS_COLUMNS]
    rows.append(["Mean", f"{predictions.scored.sum():,}", *cells])
    return rows
