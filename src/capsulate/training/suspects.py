"""The labels to check: every labelled image that is not a test image, in the order of the model's doubt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsulate.data import rows_of
from capsulate.data.folds import NO_FOLD, training_folds
from capsulate.evaluation import Predictions
from capsulate.files import csv_text
from capsulate.models import ModelOutput
from capsulate.tasks import Calibration
from capsulate.training.scoring import IMAGES_TO_FIT_ON, fit_calibration, predictions_on
from capsulate.training.trainer import Trainer

SUSPECTS_FILE = "suspects.csv"

_HEADER = "image", "label", "predicted", "label_probability", "held_out"
_FOLDS = 5
_IMAGES_AT_ONCE = 10_000
_RIDGE = 100.0  # in units of the embeddings' mean variance


class Suspects(NamedTuple):
    """The most doubtful image comes first."""

    predictions: Predictions
    held_out: NDArray[np.bool_]  # [N]: whether the prediction was made without the image's own label

    def csv(self) -> bytes:
        """Return what suspects.csv holds. Several labels are joined by |."""
        predictions = self.predictions
        columns = (
            predictions.names,
            predictions.names_of(predictions.y_true, "|"),
            predictions.names_of(predictions.y_pred, "|"),
            [f"{probability:.4f}" for probability in predictions.label_probabilities.tolist()],
            ["yes" if is_held_out else "no" for is_held_out in self.held_out.tolist()],
        )
        return csv_text([_HEADER, *zip(*columns, strict=True)]).encode(errors="backslashreplace")


def find_suspects(
    trainer: Trainer, calibration: Calibration, cross_fitted: Predictions | None, validated: Predictions | None
) -> Suspects:
    """Rank the training and the validation images by the probability of their own label.

    Training images that were not cross-fitted are judged here. Those of a benchmark are spared that time.
    """
    dataset = trainer.plan.dataset
    parts = [(predictions, True) for predictions in (cross_fitted, validated) if predictions is not None]
    if cross_fitted is None and dataset.manifest.usual is None:
        parts.append(_judge_training_images(trainer, calibration))
    elif not parts:
        sample = dataset.train.at_most(IMAGES_TO_FIT_ON)
        parts.append((predictions_on(sample, dataset.classes, trainer.infer(sample).logits, calibration), False))
    joined = replace(Predictions.joined([predictions for predictions, _ in parts]), folds=0)
    held_out = np.concatenate([np.full(len(predictions), is_held_out) for predictions, is_held_out in parts])
    order = np.argsort(joined.label_probabilities, kind="stable")
    return Suspects(joined.taken(order), held_out[order])


def _judge_training_images(trainer: Trainer, calibration: Calibration) -> tuple[Predictions, bool]:
    """Return predictions for the training images, and whether they were made without each image's own label.

    A frozen backbone's embeddings know no label, so a linear model on them can be cross-fitted in a moment.
    """
    dataset, recipe = trainer.plan.dataset, trainer.plan.recipe
    train = dataset.train
    blocks = torch.arange(len(train)).split(_IMAGES_AT_ONCE)

    @lru_cache(maxsize=1)  # So the embeddings of a large dataset never all lie in memory.
    def output_of(block: int) -> ModelOutput:
        return trainer.infer(train.taken(blocks[block]))

    if recipe.backbone and not recipe.finetune:
        folds = torch.from_numpy(training_folds(dataset.manifest, _FOLDS, recipe.seed))
        judged = torch.nonzero(folds != NO_FOLD)[:, 0]
        if len(judged):
            targets = torch.from_numpy(rows_of(train.labels.numpy(), len(dataset.classes))).float()
            logits = _cross_fitted_ridge(lambda block: output_of(block).embeddings, blocks, targets, folds)[judged]
            of_the_ridge = fit_calibration(trainer.plan, logits, train.labels[judged])
            return predictions_on(train.taken(judged), dataset.classes, logits, of_the_ridge), True
    logits = torch.cat([output_of(block).logits for block in range(len(blocks))])
    return predictions_on(train, dataset.classes, logits, calibration), False


def _cross_fitted_ridge(
    embeddings_of: Callable[[int], Tensor], blocks: Sequence[Tensor], targets: Tensor, folds: Tensor
) -> Tensor:
    """Return [N, classes]: each fold's `targets` [N, classes], as ridge regression on the others predicts them.

    Args:
        embeddings_of: Gives the centred embeddings [M, width] of a block, by its number.
        blocks: The positions [M] of each block's images.
    """
    count = int(folds.max()) + 1
    width = embeddings_of(0).shape[1]
    mean = targets.mean(0)
    # Each fold has a row of sums. The last row, which NO_FOLD indexes, holds the images that always train.
    grams, moments = torch.zeros(count + 1, width, width), torch.zeros(count + 1, width, len(mean))
    for block, images in enumerate(blocks):
        for fold in range(NO_FOLD, count):
            own = folds[images] == fold
            inputs = embeddings_of(block)[own]
            grams[fold] += inputs.T @ inputs
            moments[fold] += inputs.T @ (targets[images[own]] - mean)
    variance = grams.sum(0).diagonal().mean().clamp_min(1e-12) / len(targets)
    penalty = _RIDGE * variance * torch.eye(width)
    grams_of_others = grams.sum(0) - grams
    moments_of_others = moments.sum(0) - moments
    weights = torch.linalg.solve(grams_of_others + penalty, moments_of_others)
    predicted = torch.zeros_like(targets)
    for block, images in enumerate(blocks):
        for fold in range(count):
            own = folds[images] == fold
            predicted[images[own]] = embeddings_of(block)[own] @ weights[fold] + mean
    return predicted
