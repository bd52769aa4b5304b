"""The answers that a cross-fitted model keeps for its own training images, each from a fold that had not seen it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsulate.data import Split
from capsulate.data.signatures import signature_of_each
from capsulate.evaluation import Predictions


class CrossFitted(NamedTuple):
    signatures: Tensor  # int64 [M], sorted
    probabilities: Tensor  # [M, classes]
    decisions: Tensor  # bool [M, classes]
    folds: Tensor  # int64 []: how many there were

    @classmethod
    def of(cls, split: Split, predictions: Predictions) -> "CrossFitted":
        signatures, places = np.unique(signature_of_each(split), return_index=True)
        arrays = signatures, predictions.probabilities[places].astype(np.float32), predictions.y_pred[places]
        signature_tensor, probabilities, decisions = map(torch.from_numpy, arrays)
        return cls(signature_tensor, probabilities, decisions, torch.tensor(predictions.folds))

    def replacing(self, predictions: Predictions, split: Split) -> Predictions:
        """Return the predictions of a split with these answers in place of the model's own, if it has one for all."""
        wanted, known = signature_of_each(split), self.signatures.numpy()
        if not np.isin(wanted, known).all():
            return predictions
        places = np.searchsorted(known, wanted)
        return replace(
            predictions,
            probabilities=self.probabilities.double().numpy()[places],
            y_pred=self.decisions.numpy()[places],
            folds=int(self.folds),
        )
