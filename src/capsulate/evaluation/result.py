"""`Evaluation`: one model's answers on one split, and all that can be asked of them."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from capsulate.data.paths import natural_key
from capsulate.data.readers.columns import key_of
from capsulate.evaluation import tables
from capsulate.evaluation.comparison import Comparison, on_images
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Metrics, measure
from capsulate.files import PathLike
from capsulate.markup import html_table
from capsulate.validation import require

_MOST_VALUES = 200


@dataclass(frozen=True)
class Evaluation:
    predictions: Predictions

    @property
    def classes(self) -> tuple[str, ...]:
        return self.predictions.classes

    @cached_property
    def confusion(self) -> tuple[tuple[int, ...], ...]:
        """Counts, with a row for each true class and a column for each predicted one. Empty with several labels."""
        if self.predictions.multilabel:
            return ()
        count = len(self.classes)
        cells = self.predictions.y_true.argmax(1) * count + self.predictions.y_pred.argmax(1)
        return tuple(map(tuple, np.bincount(cells, minlength=count**2).reshape(count, count).tolist()))

    @cached_property
    def _measures(self) -> tuple[Metrics, dict[str, Metrics]]:
        return measure(self.predictions)

    @property
    def images(self) -> int:
        return len(self.predictions)

    @property
    def accuracy(self) -> float:
        """With several labels, the share of images that get exactly theirs."""
        return int(self.predictions.correct.sum()) / self.images

    @property
    def recall(self) -> dict[str, float | None]:
        """By class name; None for a class without images."""
        truth = self.predictions.y_true
        counts = zip(
            self.classes, (truth & self.predictions.y_pred).sum(0).tolist(), truth.sum(0).tolist(), strict=True
        )
        return {name: found / count if count else None for name, found, count in counts}

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return statistics.fmean([recall for recall in self.recall.values() if recall is not None] or [0])

    @property
    def metrics(self) -> Metrics:
        """Each overall figure as `(value, low, high)`, with None for what is undefined. See docs/papers.md."""
        return self._measures[0]

    @property
    def class_metrics(self) -> dict[str, Metrics]:
        """The like for each class, against all others."""
        return self._measures[1]

    def by(self, column: str) -> dict[str, Self]:
        """One for each value in a column of the data's table."""
        columns = self.predictions.columns
        cells = next((cells for heading, cells in columns.items() if key_of(heading) == key_of(column)), None)
        known = f"Choose from {', '.join(columns)}." if columns else "Give a table of images with that column."
        require(cells is not None, f"The data has no column {column}. {known}")
        assert cells is not None
        spellings: dict[str, str] = {}
        values = np.array([spellings.setdefault(cell.casefold(), cell) for cell in cells], object)
        count = len(spellings)
        require(count <= _MOST_VALUES, f"{column} has {count:,} values, and the most is {_MOST_VALUES}. Group them.")
        ordered = sorted(spellings.values(), key=natural_key)
        return {value: type(self)(self.predictions.taken(values == value)) for value in ordered}

    def against(self, other: "Evaluation", names: tuple[str, str] = ("This model", "the other")) -> Comparison:
        """The paired difference in accuracy from another model's evaluation on the same images."""
        is_paired = all(each.predictions.names.dtype == object for each in (self, other))
        require(is_paired, "A comparison needs each image's answer. Take both evaluations from `evaluate`.")
        return on_images(self.predictions, other.predictions, names)

    def save(self, folder: PathLike) -> list[Path]:
        """Write each image's prediction and the tables as CSV, the main table as LaTeX, and plots as PDF and PNG."""
        from capsulate.evaluation.writing import write_evaluation

        return write_evaluation(self, Path(folder))

    def to_dict(self) -> dict[str, Any]:
        names = "accuracy", "balanced_accuracy", "images", "recall", "classes", "confusion"
        plain, figures = {name: getattr(self, name) for name in names}, tables.as_json(self.metrics)
        if self.predictions.multilabel:
            figures |= {"exact_match": self.accuracy, "mean_average_precision": figures["average_precision"]}
        per_class = {name: tables.as_json(each) for name, each in self.class_metrics.items()}
        return plain | figures | plain | {"per_class": per_class}

    def _repr_html_(self) -> str:
        return html_table(tables.overall_rows(self)) + html_table(tables.class_rows(self), [tables.caption(self)])
