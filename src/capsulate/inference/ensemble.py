"""Several classifiers that answer together."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from capsulate.data import Preprocessing, Split
from capsulate.errors import CapsulateError
from capsulate.inference.classifier import Classifier
from capsulate.inference.predictor import Outputs, Predictor
from capsulate.inference.tasks import Multilabel
from capsulate.validation import coerce, require

Combination = Literal["probabilities", "scores"]


class Ensemble(Predictor):
    """Members may differ in architecture and preprocessing, but not in their classes.

    The label has the largest mean probability or, with `combine="scores"`, the largest sum of scores.
    Then `scores` are that sum, and otherwise the mean. `probabilities` and `familiarity` are always the mean.
    """

    def __init__(self, members: Iterable[Classifier], combine: Combination = "probabilities") -> None:
        self.members, self.combine = tuple(members), coerce("combine", combine, Combination)
        require(self.members, "An ensemble needs at least one model.")
        self.classes, self._remembered = self.members[0].classes, self.members[0]._remembered
        bands = {each.channels if each.color == "auto" else None for each in self._preprocessings}
        require(len(bands) == 1, "These models read different kinds of array. Join models of the same channels.")
        for number, member in enumerate(self.members, 1):
            if odd := sorted(set(self.classes) ^ set(member.classes)):
                raise CapsulateError(
                    f"Models 1 and {number} have different classes: only one knows {', '.join(map(repr, odd[:5]))}. "
                    "Train an ensemble's members on the same classes."
                )
        self._task, thresholds = self.members[0]._task, [each for member in self.members if (each := member.thresholds)]
        if thresholds:
            require(
                len(thresholds) == len(self.members), "Only some of these models give several labels. Join one kind."
            )
            require(self.combine == "probabilities", "Several labels go by probabilities. Leave out --combine.")
            self._task = Multilabel(0, tuple(fmean(each[name] for each in thresholds) for name in self.classes))

    @property
    def _preprocessings(self) -> list[Preprocessing]:
        return list(dict.fromkeys(member.preprocessing for member in self.members))

    def _require_threshold(self) -> None:
        for member in self.members:
            member._require_threshold()

    def _outputs(self, images: Mapping[Preprocessing, Tensor | Split]) -> Outputs:
        scores, probabilities, familiarity = [], [], torch.zeros(())
        for member in self.members:
            outputs, order = member._outputs(images), [member.classes.index(name) for name in self.classes]
            scores.append(outputs.scores[:, order])
            probabilities.append(outputs.probabilities[:, order])
            familiarity = familiarity + outputs.familiarity / len(self.members)
        total, mean = torch.stack(scores).sum(0), torch.stack(probabilities).mean(0)
        if self.combine == "scores":
            return Outputs(total.argmax(1), total, mean, familiarity)
        return Outputs(self._task.decide(mean), total / len(self.members), mean, familiarity)
