"""What every export is held to."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.inference.classifier import Classifier
from capsulate.validation import require

TOLERANCE = 1e-3


class Exported(NamedTuple):
    difference: float  # the largest from the model's outputs, or NaN if nothing could be run
    lines: list[str]  # for the user


class Network(nn.Module):
    """A copy of the model that gives scores, probabilities and, if it `rejects`, familiarity."""

    def __init__(self, classifier: Classifier, rejects: bool) -> None:
        super().__init__()
        self.model, self.temperature = copy.deepcopy(classifier._model), classifier.temperature
        self.task = classifier._task
        self.familiarity = classifier._familiarity if rejects else None
        self.to("cpu", torch.float32).eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, features = self.model._evidence(images)
        outputs = self.task.scores(self.model, logits), self.task.probabilities(logits, self.temperature)
        return (*outputs, self.familiarity(outputs[1], features.float())) if self.familiarity else outputs

    @torch.no_grad()
    def require_agreement(self, pixels: Tensor, exported: dict[int, Tensor], remedy: str) -> float:
        """The largest difference of `exported` outputs, by their place among these. Rounding alone may explain more."""
        single, exact = self(pixels / 255), self.double()(pixels.double() / 255)
        difference, rounding = (
            torch.stack([(outputs[place] - single[place]).abs().max() for place in exported]).max().item()
            for outputs in (exported, exact)
        )
        require(
            difference <= max(TOLERANCE, 10 * rounding),
            f"The exported network differs from the model by {difference:.2g}, so nothing was written. {remedy}",
        )
        return difference


def blotches(channels: int, height: int, width: int) -> Tensor:
    """uint8 [4, channels, height, width], smooth as pictures are."""
    coarse = torch.rand(4, channels, 6, 6, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, (height, width), mode="bilinear").mul(255).round().byte()
