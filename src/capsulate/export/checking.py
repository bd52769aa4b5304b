"""What every export is held to."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.inference import Classifier
from capsulate.tasks import Calibration
from capsulate.tasks.familiarity import THRESHOLD
from capsulate.validation import require

TOLERANCE = 1e-3


class Exported(NamedTuple):
    difference: float  # the largest from the model's outputs, or NaN if nothing could be run
    lines: list[str]  # for the user


def calibration_to_export(classifier: Classifier, reject: bool) -> Calibration:
    """Return the classifier's calibration, which keeps its familiarity only if the export is to reject."""
    return classifier.calibration if reject else replace(classifier.calibration, familiarity=None)


class Network(nn.Module):
    """A copy of the model that gives, by name, every output of an export."""

    def __init__(self, classifier: Classifier, reject: bool) -> None:
        super().__init__()
        self.model = copy.deepcopy(classifier.model)
        self.calibration = calibration_to_export(classifier, reject)
        self.to("cpu", torch.float32).eval()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        output = self.model.forward_head(self.model.forward_features(images))
        task, familiarity = self.calibration.task, self.calibration.familiarity
        probabilities = self.calibration.probabilities(output.logits)
        decisions = self.calibration.decide(probabilities)
        outputs = {"scores": task.scores(self.model.scores, output.logits), "probabilities": probabilities}
        outputs |= task.exported_decisions(decisions)
        if familiarity is not None:
            outputs["familiarity"] = familiarity(probabilities, output.embeddings.float())
            outputs["label"] = torch.where(outputs["familiarity"] < THRESHOLD, -1, decisions)
        return outputs

    @torch.no_grad()
    def require_agreement(self, pixels: Tensor, exported: dict[str, Tensor], remedy: str) -> float:
        """Return the largest difference of the `exported` outputs from these. Raise if rounding cannot explain it.

        Decisions are not compared, since rounding alone may change one.
        """
        single = self(pixels / 255)
        double = self.double()(pixels.double() / 255)
        names = [name for name, values in exported.items() if values.is_floating_point()]

        def largest_difference(outputs: dict[str, Tensor]) -> float:
            return torch.stack([(outputs[name] - single[name]).abs().max() for name in names]).max().item()

        difference = largest_difference(exported)
        require(
            difference <= max(TOLERANCE, 10 * largest_difference(double)),
            f"The exported network differs from the model by {difference:.2g}, so nothing was written. {remedy}",
        )
        return difference


def blotches(channels: int, height: int, width: int) -> Tensor:
    """Return uint8 [4, channels, height, width], smooth as pictures are."""
    coarse = torch.rand(4, channels, 6, 6, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, (height, width), mode="bilinear").mul(255).round().byte()
