"""How good predictions are, and the temperature that makes their probabilities honest."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    confusion: tuple[tuple[int, ...], ...]
    """Counts, with a row for each true class and a column for each predicted one."""

    @classmethod
    def of(cls, predicted: Tensor, labels: Tensor, classes: Sequence[str]) -> Self:
        count = len(classes)
        confusion = torch.bincount(labels.cpu() * count + predicted.cpu(), minlength=count**2).view(count, count)
        return cls(tuple(classes), tuple(map(tuple, confusion.tolist())))

    @property
    def images(self) -> int:
        return sum(map(sum, self.confusion))

    @property
    def accuracy(self) -> float:
        return sum(row[label] for label, row in enumerate(self.confusion)) / self.images

    @property
    def recall(self) -> dict[str, float | None]:
        """By class name; None for a class without images."""
        rows = enumerate(zip(self.classes, self.confusion, strict=True))
        return {name: row[label] / sum(row) if any(row) else None for label, (name, row) in rows}

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return statistics.fmean(recall for recall in self.recall.values() if recall is not None)

    def to_dict(self) -> dict[str, Any]:
        names = "accuracy", "balanced_accuracy", "images", "recall", "classes", "confusion"
        return {name: getattr(self, name) for name in names}


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The T at which softmax(logits [N, classes] / T) has the least cross-entropy.

    The labels are smoothed as if one more image had gone wrong, or a faultless split would drive T to zero.
    """
    logits = logits.cpu().double()
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * F.one_hot(labels.cpu(), logits.shape[1]).double() + doubt / logits.shape[1]
    low, high = -7.0, 4.0  # powers of ten. The loss is convex in 1 / T, so bisect on the sign of its slope.
    for _ in range(24):
        middle = (low + high) / 2
        overconfident = (((logits / 10**middle).softmax(1) - targets) * logits).sum() > 0
        low, high = (middle, high) if overconfident else (low, middle)
    return float(10**high)
