"""Calibrating a model on held-out images, and the metrics of its predictions."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsulate import console
from capsulate.data import Dataset, Split, SplitName, leaked_images, rows_of
from capsulate.data.signatures import seen
from capsulate.evaluation import Evaluation, Predictions
from capsulate.evaluation.intervals import Metric
from capsulate.evaluation.statistics import measure_accuracy
from capsulate.settings.resolving import are_very_unequal
from capsulate.tasks import Calibration, Task
from capsulate.tasks.familiarity import Familiarity
from capsulate.training.plan import Plan
from capsulate.training.trainer import Trainer

IMAGES_TO_FIT_ON = 1_000
_LEAST_OF_A_CLASS = 20
_PARTS = 10


def predictions_on(split: Split, classes: tuple[str, ...], logits: Tensor, calibration: Calibration) -> Predictions:
    probabilities = calibration.probabilities(logits.double())
    return Predictions.of(split, classes, calibration.decide(probabilities), probabilities)


def fit_calibration(plan: Plan, logits: Tensor, labels: Tensor) -> Calibration:
    """Return the calibration that suits these logits [N, classes] of held-out images. It has no familiarity yet."""
    return Calibration(plan.task, plan.task.fit(logits, labels)._replace(log_priors=plan.log_priors))


def predictions_where_fitted(plan: Plan, split: Split, logits: Tensor, calibration: Calibration) -> Predictions:
    """Return the predictions for the very images that `calibration` was fitted on.

    Thresholds would flatter themselves there, so each part of the images is decided by those of the other parts.
    """
    predictions = predictions_on(split, plan.dataset.classes, logits, calibration)
    parts = torch.from_numpy(predictions.units()) % _PARTS
    if not calibration.curve.thresholds or not parts.any():
        return predictions
    decisions = torch.empty_like(split.labels)
    for part in parts.unique():
        own = parts == part
        decisions[own] = fit_calibration(plan, logits[~own], split.labels[~own]).labels(logits[own])
    return replace(predictions, y_pred=decisions.bool().numpy())


def fit_familiarity(trainer: Trainer) -> Familiarity | None:
    """Return the familiarity of the training images, without its line as yet, if the task can reject."""
    if trainer.plan.task.cannot_reject:
        return None
    classes, origin = len(trainer.plan.dataset.classes), trainer.model.embedding_origin()
    known = trainer.plan.dataset.train.of_each_class(max(IMAGES_TO_FIT_ON // classes, _LEAST_OF_A_CLASS))
    embeddings = trainer.infer(known).embeddings
    return Familiarity.of(embeddings, known.labels, classes, None if origin is None else origin.cpu())


def metrics_of(split: SplitName, predictions: Predictions, dataset: Dataset, task: Task) -> dict[str, Any]:
    """Return what metrics.json holds of one split, or of the cross-fitted images that stand in for validation."""
    evaluation = Evaluation(predictions)
    metrics: dict[str, Any] = {
        "accuracy": evaluation.accuracy,
        "accuracy_interval": _interval(measure_accuracy(predictions)),
        "balanced_accuracy": evaluation.balanced_accuracy,
    }
    if are_very_unequal(task.log_priors(dataset.train.labels, len(dataset.classes))):
        metrics["weakest_class"] = _weakest_class(evaluation)
        metrics["balanced_accuracy_interval"] = _interval(evaluation.metrics["balanced_accuracy"])
    for key, name in task.extra_metrics.items():
        metrics[key] = evaluation.metrics[name].value
        metrics[f"{key}_interval"] = _interval(evaluation.metrics[name])
    if split in dataset.splits:
        unseen = ~leaked_images(dataset.manifest, split)
        if len(dataset.inherited):
            unseen &= ~seen(dataset.splits[split], dataset.inherited)
        if not unseen.all() and (unseen & predictions.scored).any():
            metrics["accuracy_without_duplicates"] = float(predictions.correct[unseen & predictions.scored].mean())
    return {f"{split}_{key}": value for key, value in metrics.items()}


def _interval(metric: Metric) -> list[float] | None:
    return None if metric.low is None or metric.high is None else [metric.low, metric.high]


def _weakest_class(evaluation: Evaluation) -> dict[str, Any]:
    """Return the name, the recall and the number of images of the class with the lowest recall."""
    recalls = {name: recall for name, recall in evaluation.recall.items() if recall is not None}
    name = min(recalls, key=recalls.__getitem__)
    images = int(evaluation.predictions.y_true[:, evaluation.classes.index(name)].sum())
    return {"name": name, "recall": recalls[name], "images": images}


def untrained_classes(dataset: Dataset) -> list[str]:
    """Return the classes without a training image. Only a fold can have any."""
    counts = rows_of(dataset.train.labels.numpy(), len(dataset.classes)).sum(0)
    return [name for name, count in zip(dataset.classes, counts, strict=True) if not count]


def warn_of_collapse(predictions: Predictions) -> None:
    y_pred, y_true = predictions.y_pred, predictions.y_true
    if (y_pred == y_pred[0]).all() and (y_true != y_true[0]).any():
        names = [repr(predictions.classes[label]) for label in np.flatnonzero(y_pred[0])]
        console.warn(
            f"The model predicts {' and '.join(names) or 'no label'} for every image. "
            "Try more --epochs, or a lower --learning-rate."
        )
