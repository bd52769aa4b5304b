"""`Evaluation`: one model's predictions on one split, and all that can be asked of them."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from capsulate.data.paths import natural_key
from capsulate.data.readers.columns import key_of
from capsulate.errors import CapsulateError
from capsulate.evaluation import tables
from capsulate.evaluation.comparison import Comparison, on_images
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Measurements, Metrics, measure
from capsulate.evaluation.writing import write_evaluation
from capsulate.files import PathLike
from capsulate.markup import html_table
from capsulate.validation import require

_MOST_VALUES = 200


@dataclass(frozen=True)
class Evaluation:
    """How well a model did on some labelled images. Two evaluations are equal if their predictions are."""

    predictions: Predictions

    @property
    def classes(self) -> tuple[str, ...]:
        return self.predictions.classes

    @property
    def images(self) -> int:
        """The number of images that were scored. An image whose labels are all uncertain is not."""
        return int(self.predictions.scored.sum())

    @property
    def accuracy(self) -> float:
        """The share of images that get exactly their labels, as far as those are known. It is NaN if none is known."""
        correct = self.predictions.correct & self.predictions.scored
        return int(correct.sum()) / self.images if self.images else math.nan

    @property
    def recall(self) -> dict[str, float | None]:
        """The share of each class's images that were found, by class name. It is None for a class without images."""
        y_true, y_pred = self.predictions.y_true, self.predictions.y_pred
        counts = zip(self.classes, (y_true & y_pred).sum(axis=0).tolist(), y_true.sum(axis=0).tolist(), strict=True)
        return {name: found / images if images else None for name, found, images in counts}

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        recalls = [recall for recall in self.recall.values() if recall is not None]
        return fmean(recalls) if recalls else 0.0

    @cached_property
    def confusion(self) -> tuple[tuple[int, ...], ...]:
        """The counts, with a row for each true class and a column for each predicted one. Several labels have none."""
        if self.predictions.multilabel:
            return ()
        return tuple(tuple(row) for row in self.predictions.confusion_matrix().tolist())

    @cached_property
    def measurements(self) -> Measurements:
        """`metrics` and `class_metrics` together. They are worked out on first use, since resampling takes a while."""
        return measure(self.predictions)

    @property
    def metrics(self) -> Metrics:
        """Each overall metric as `(value, low, high)`, with None for what is undefined. See docs/papers.md."""
        return self.measurements.overall

    @property
    def class_metrics(self) -> dict[str, Metrics]:
        """The metrics of each class against all others, by class name."""
        return self.measurements.by_class

    def by(self, column: str) -> dict[str, Self]:
        """Return an evaluation for each value in a column of the data's table. Letter case does not matter."""
        columns = self.predictions.columns
        headings = [heading for heading in columns if key_of(heading) == key_of(column)]
        if not headings:
            remedy = f"Choose from {', '.join(columns)}." if columns else "Give a table of images with that column."
            raise CapsulateError(f"The data has no column {column}. {remedy}")
        first_spellings: dict[str, str] = {}
        cells = np.array([first_spellings.setdefault(cell.casefold(), cell) for cell in columns[headings[0]]], object)
        count = len(first_spellings)
        require(count <= _MOST_VALUES, f"{column} has {count:,} values, and the most is {_MOST_VALUES}. Group them.")
        values = sorted(first_spellings.values(), key=natural_key)
        return {value: type(self)(self.predictions.taken(cells == value)) for value in values}

    def against(self, other: "Evaluation", names: tuple[str, str] = ("This model", "the other")) -> Comparison:
        """Return the paired difference in accuracy from another model's evaluation on the same images."""
        return on_images(self.predictions, other.predictions, names)

    def save(self, folder: PathLike) -> list[Path]:
        """Write each image's prediction and the tables as CSV, the main table as LaTeX, and plots as PDF and PNG."""
        return write_evaluation(Path(folder), self.predictions, self.measurements)

    def to_dict(self) -> dict[str, Any]:
        """Return every metric as values that JSON can hold. Each interval is under `<metric>_interval`."""
        result = _with_intervals(self.metrics)
        if self.predictions.multilabel:
            result["exact_match"] = result["accuracy"]
            result["mean_average_precision"] = result["average_precision"]
        return result | {
            "images": self.images,
            "classes": self.classes,
            "recall": self.recall,
            "confusion": self.confusion,
            "per_class": {name: _with_intervals(metrics) for name, metrics in self.class_metrics.items()},
        }

    def _repr_html_(self) -> str:
        overall = tables.overall_rows(self.predictions, self.measurements)
        by_class = tables.class_rows(self.predictions, self.measurements)
        return html_table(overall) + html_table(by_class, notes=[tables.caption(self.predictions)])


def _with_intervals(metrics: Metrics) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, metric in metrics.items():
        values[name] = metric.value
        values[f"{name}_interval"] = None if metric.low is None else [metric.low, metric.high]
    return values
