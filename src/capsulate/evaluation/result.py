"""`Evaluation`: one model's answers on one split, and all that can be asked of them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from capsulate.data import rows_of
from capsulate.data.paths import natural_key
from capsulate.data.readers.columns import key_of
from capsulate.evaluation import tables
from capsulate.evaluation.answers import Answers
from capsulate.evaluation.comparison import Comparison, on_images
from capsulate.evaluation.statistics import Measures, measure
from capsulate.files import Place
from capsulate.markup import html_table
from capsulate.validation import require

_MOST_VALUES = 200


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    confusion: tuple[tuple[int, ...], ...]
    """Counts, with a row for each true class and a column for each predicted one. Empty with several labels."""

    @classmethod
    def of(cls, predicted: Tensor, labels: Tensor, classes: Sequence[str]) -> Self:
        count = len(classes)
        confusion = torch.bincount(labels.cpu() * count + predicted.cpu(), minlength=count**2).view(count, count)
        return cls(tuple(classes), tuple(map(tuple, confusion.tolist())))

    @classmethod
    def _from(cls, answers: Answers) -> Self:
        pair = (torch.from_numpy(each.argmax(1)) for each in (answers.decided, answers.truth))
        evaluation = cls(answers.classes, ()) if answers.several else cls.of(next(pair), next(pair), answers.classes)
        vars(evaluation)["_answers"] = answers
        return evaluation

    @cached_property
    def _answers(self) -> Answers:
        """As far as the counts tell, for one that was made from those alone."""
        count = len(self.classes)
        cells = np.arange(count**2).repeat(np.ravel(self.confusion))
        truth, decided = (rows_of(each, count) for each in np.divmod(cells, count))
        return Answers(self.classes, np.arange(len(cells)), truth, decided, np.full(truth.shape, np.nan))

    @cached_property
    def _measures(self) -> tuple[Measures, dict[str, Measures]]:
        return measure(self._answers)

    @property
    def images(self) -> int:
        return len(self._answers)

    @property
    def accuracy(self) -> float:
        """With several labels, the share of images that get exactly theirs."""
        return int(self._answers.right.sum()) / self.images

    @property
    def recall(self) -> dict[str, float | None]:
        """By class name; None for a class without images."""
        truth = self._answers.truth
        counts = zip(self.classes, (truth & self._answers.decided).sum(0).tolist(), truth.sum(0).tolist(), strict=True)
        return {name: found / count if count else None for name, found, count in counts}

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return statistics.fmean([recall for recall in self.recall.values() if recall is not None] or [0])

    @property
    def metrics(self) -> Measures:
        """Each overall figure as `(value, low, high)`, with None for what is undefined. See docs/papers.md."""
        return self._measures[0]

    @property
    def class_metrics(self) -> dict[str, Measures]:
        """The like for each class, against all others."""
        return self._measures[1]

    def by(self, column: str) -> dict[str, Self]:
        """One for each value in a column of the data's table."""
        columns = self._answers.columns
        cells = next((cells for heading, cells in columns.items() if key_of(heading) == key_of(column)), None)
        known = f"Choose from {', '.join(columns)}." if columns else "Give a table of images with that column."
        require(cells is not None, f"The data has no column {column}. {known}")
        assert cells is not None
        spellings: dict[str, str] = {}
        values = np.array([spellings.setdefault(cell.casefold(), cell) for cell in cells], object)
        count = len(spellings)
        require(count <= _MOST_VALUES, f"{column} has {count:,} values, and the most is {_MOST_VALUES}. Group them.")
        ordered = sorted(spellings.values(), key=natural_key)
        return {value: self._from(self._answers.taken(values == value)) for value in ordered}

    def against(self, other: "Evaluation", names: tuple[str, str] = ("This model", "the other")) -> Comparison:
        """The paired difference in accuracy from another model's evaluation on the same images."""
        is_paired = all(each._answers.names.dtype == object for each in (self, other))
        require(is_paired, "A comparison needs each image's answer. Take both evaluations from `evaluate`.")
        return on_images(self._answers, other._answers, names)

    def save(self, folder: Place) -> list[Path]:
        """Write each image's prediction and the tables as CSV, the main table as LaTeX, and plots as PDF and PNG."""
        from capsulate.evaluation.writing import write_evaluation

        return write_evaluation(self, Path(folder))

    def to_dict(self) -> dict[str, Any]:
        names = "accuracy", "balanced_accuracy", "images", "recall", "classes", "confusion"
        plain, figures = {name: getattr(self, name) for name in names}, tables.as_json(self.metrics)
        if self._answers.several:
            figures |= {"exact_match": self.accuracy, "mean_average_precision": figures["average_precision"]}
        per_class = {name: tables.as_json(each) for name, each in self.class_metrics.items()}
        return plain | figures | plain | {"per_class": per_class}

    def _repr_html_(self) -> str:
        return html_table(tables.overall_rows(self)) + html_table(tables.class_rows(self), [tables.caption(self)])
