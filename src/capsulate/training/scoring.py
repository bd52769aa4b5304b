"""The end of a run: fitting the chosen epoch's familiarity, and scoring it once on each held-out split."""

from dataclasses import replace
from typing import Any

import numpy as np

from capsulate import console
from capsulate.data import Dataset, Split, SplitName, leaked_images, rows_of
from capsulate.data.signatures import seen
from capsulate.evaluation import Evaluation, Predictions
from capsulate.evaluation.statistics import measure
from capsulate.models import ModelOutput
from capsulate.settings.resolving import are_very_unequal
from capsulate.tasks import Calibration, Task
from capsulate.tasks.familiarity import Familiarity
from capsulate.training.trainer import Trainer

IMAGES_TO_FIT_ON = 1_000
_LEAST_OF_A_CLASS = 20


def predictions_on(
    split: Split, classes: tuple[str, ...], output: ModelOutput, calibration: Calibration
) -> Predictions:
    probabilities = calibration.probabilities(output.logits.double())
    return Predictions.of(split, classes, calibration.decide(probabilities), probabilities)


def with_familiarity(calibration: Calibration, trainer: Trainer, held_out: ModelOutput) -> Calibration:
    """Return the calibration with a familiarity that keeps 95% of the held-out images, if its task can reject."""
    if calibration.task.cannot_reject:
        return calibration
    dataset = trainer.plan.dataset
    known = dataset.train.of_each_class(max(IMAGES_TO_FIT_ON // len(dataset.classes), _LEAST_OF_A_CLASS))
    probabilities = calibration.probabilities(held_out.logits)
    familiarity = Familiarity.fit(trainer.infer(known).embeddings, known.labels, probabilities, held_out.embeddings)
    return replace(calibration, familiarity=familiarity)


def metrics_of(split: SplitName, predictions: Predictions, dataset: Dataset, task: Task) -> dict[str, Any]:
    """Return what metrics.json holds of one split."""
    evaluation = Evaluation(predictions)
    metrics: dict[str, Any] = {
        "accuracy": evaluation.accuracy,
        "balanced_accuracy": evaluation.balanced_accuracy,
    }
    if are_very_unequal(task.log_priors(dataset.train.labels, len(dataset.classes))):
        metrics["weakest_class"] = _weakest_class(evaluation)
    if task.extra_metrics:
        overall, _ = measure(predictions, with_intervals=False)
        metrics |= {key: overall[name].value for key, name in task.extra_metrics.items()}
    unseen = ~leaked_images(dataset.manifest, split)
    if len(dataset.inherited):
        unseen &= ~seen(dataset.splits[split], dataset.inherited)
    if not unseen.all() and (unseen & predictions.scored).any():
        metrics["accuracy_without_duplicates"] = float(predictions.correct[unseen & predictions.scored].mean())
    return {f"{split}_{key}": value for key, value in metrics.items()}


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
