"""What is asked of each image: one label, or several. A task turns logits into probabilities and a decision.

Labels are class numbers [N] for the first, and rows of 0 and 1 [N, classes] for the second. Every loss takes both.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.models.base import Model, SoftmaxModel

_EVEN = 0.5


@dataclass(frozen=True)
class Multiclass:
    multilabel: ClassVar[bool] = False

    def scores(self, model: Model, logits: Tensor) -> Tensor:
        return model.scores(logits)

    def probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        return (logits / temperature).softmax(1)

    def decide(self, probabilities: Tensor) -> Tensor:
        return probabilities.argmax(1)

    @classmethod
    def fitted(cls, logits: Tensor, labels: Tensor) -> tuple[Self, float]:
        """With its temperature."""
        return cls(), fit_temperature(logits, labels)


@dataclass(frozen=True)
class Multilabel:
    offset: float  # the logit of a probability of one half
    thresholds: tuple[float, ...]  # on each class's probability

    multilabel: ClassVar[bool] = True

    def scores(self, model: Model, logits: Tensor) -> Tensor:
        return logits.sigmoid() if isinstance(model, SoftmaxModel) else model.scores(logits)

    def probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        return ((logits - self.offset) / temperature).sigmoid()

    def decide(self, probabilities: Tensor) -> Tensor:
        return (probabilities >= probabilities.new_tensor(self.thresholds)).long()

    @classmethod
    def fitted(cls, logits: Tensor, labels: Tensor) -> tuple[Self, float]:
        """One logistic curve for all classes (Platt 1999), and for each the threshold with the best F1."""
        logits = logits.double()
        mean, spread = logits.mean(), logits.std().clamp_min(1e-6)
        inputs = torch.stack([(logits.flatten() - mean) / spread, logits.new_ones(logits.numel())], 1)
        targets, line = (labels.flatten().double() * len(labels) + 1) / (len(labels) + 2), logits.new_zeros(2)
        for _ in range(25):  # Newton's method
            fit = (inputs @ line).sigmoid()
            curvature = inputs.T @ (inputs * (fit * (1 - fit))[:, None]) + 1e-6 * torch.eye(2)
            line -= torch.linalg.solve(curvature, inputs.T @ (fit - targets))
        temperature = float(spread / line[0].clamp_min(1e-3))
        offset = float(mean - line[1] * temperature)
        probabilities = ((logits - offset) / temperature).sigmoid()
        return cls(offset, tuple(map(_best_threshold, probabilities.T, labels.T))), temperature


Task = Multiclass | Multilabel


def task_type(labels: Tensor) -> type[Task]:
    return Multilabel if labels.ndim == 2 else Multiclass


def stored_task(values: dict[str, Any] | None) -> Task:
    """From its fields, of which one label has none."""
    return Multilabel(float(values["offset"]), tuple(map(float, values["thresholds"]))) if values else Multiclass()


def is_right(decided: Tensor, labels: Tensor) -> Tensor:
    """[N]."""
    return (decided == labels).view(len(labels), -1).all(1)


def _best_threshold(probabilities: Tensor, truth: Tensor) -> float:
    """Halfway between two images. Where the class has none, one half."""
    if not truth.any():
        return _EVEN
    ordered, order = probabilities.sort(descending=True)
    below = F.pad(ordered[1:], (0, 1))
    f1 = 2 * truth[order].cumsum(0) / (torch.arange(1, len(truth) + 1) + truth.sum())
    best = torch.where(ordered > below, f1, 0).argmax()
    return float(ordered[best] + below[best]) / 2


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
