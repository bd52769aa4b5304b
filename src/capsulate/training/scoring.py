"""The end of a run: fitting the chosen epoch's familiarity, and scoring it once on each held-out split."""

import numpy as np

from capsulate import console
from capsulate.data import Dataset, Split
from capsulate.evaluation import Evaluation, Predictions
from capsulate.evaluation.statistics import measure
from capsulate.inference.familiarity import Familiarity
from capsulate.inference.scoring import ModelOutput
from capsulate.inference.tasks import Task
from capsulate.training.trainer import Trainer

IMAGES_TO_FIT_ON = 1_000
_LEAST_OF_A_CLASS = 20


def answers_on(
    split: Split, classes: tuple[str, ...], evidence: ModelOutput, task: Task, temperature: float
) -> Predictions:
    probabilities = task.probabilities(evidence.logits.double(), temperature)
    return Predictions.of(split, classes, task.decide(probabilities), probabilities)


def fit_familiarity(trainer: Trainer, held_out: ModelOutput, temperature: float) -> Familiarity:
    dataset = trainer.plan.dataset
    known = dataset.train.of_each_class(max(IMAGES_TO_FIT_ON // len(dataset.classes), _LEAST_OF_A_CLASS))
    validation = (held_out.logits / temperature).softmax(1), held_out.features
    return Familiarity.fitted(trainer.evidence(known).features, known.labels, validation)


def figures_of(name: str, answers: Predictions, dataset: Dataset) -> dict[str, float | None]:
    """Those of metrics.json, for one split."""
    evaluation = Evaluation(answers)
    figures: dict[str, float | None] = {
        "accuracy": evaluation.accuracy,
        "balanced_accuracy": evaluation.balanced_accuracy,
    }
    if answers.multilabel:
        overall, _ = measure(answers, with_intervals=False)
        figures |= {"macro_f1": overall["macro_f1"].value, "mean_average_precision": overall["average_precision"].value}
    unseen = ~np.isin(dataset.splits[name].rows, dataset.copies.leaked(name))
    if unseen.any() and not unseen.all():
        figures["accuracy_without_duplicates"] = float(answers.correct[unseen].mean())
    return {f"{name}_{key}": value for key, value in figures.items()}


def warn_of_collapse(answers: Predictions) -> None:
    if (answers.y_pred == answers.y_pred[0]).all() and (answers.y_true != answers.y_true[0]).any():
        said = " and ".join(repr(answers.classes[label]) for label in np.flatnonzero(answers.y_pred[0])) or "no label"
        console.warn(
            f"The model predicts {said} for every image. "
            "Try more --epochs, a lower --learning-rate, or --balance if some classes are rare."
        )
