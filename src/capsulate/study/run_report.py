"""The report of one run. It looks at validation images, and leaves the test split alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Dataset, Split
from capsulate.errors import CapsulateError
from capsulate.inference import Classifier, Evaluation
from capsulate.inference.classifier import infer_logits, read_classifier
from capsulate.models.vector import VectorModel
from capsulate.ops import length
from capsulate.study.charts import Line, assignment_chart, line_chart, picture
from capsulate.study.diagnostics import inspect_routing, robustness, routed_layers
from capsulate.study.pages import write_page
from capsulate.training.plan import dataset_of
from capsulate.training.presets import recipe_text
from capsulate.training.run import Run
from capsulate.validation import require

_SCORED, _WARPED, _INSPECTED, _MISTAKES, _RECONSTRUCTED = 10_000, 500, 100, 24, 12
_MOST_CLASSES_IN_A_MATRIX = 120
_NUDGES = torch.linspace(-0.25, 0.25, 11)  # as in Sabour et al. (2017)


class Mistake(NamedTuple):
    picture: str
    name: str
    truth: str
    predicted: str
    probability: float


def write_run_report(run: Run, dataset: Dataset | None = None) -> Path:
    """Without its model or its data, a run still gets its curves. `dataset` saves loading that again."""
    recipe, history, curves = run.recipe, run.history, {}
    if accuracies := [(epoch.epoch, epoch.val_accuracy) for epoch in history if epoch.val_accuracy is not None]:
        curves["Validation accuracy by epoch"] = line_chart([Line(accuracies)], "Epoch", "Validation accuracy")
    if losses := [(epoch.epoch, epoch.train_loss) for epoch in history]:
        curves["Training loss by epoch"] = line_chart([Line(losses)], "Epoch", "Training loss")
    analysis, missing = None, None
    try:
        classifier = read_classifier(run)
        dataset = dataset or dataset_of(recipe)
        same = (dataset.classes, dataset.preprocessing) == (classifier.classes, classifier.preprocessing)
        require(same, f"The classes of {recipe.data} have changed since this run.")
        with console.silenced():
            analysis = _analyse(classifier, dataset)
    except CapsulateError as error:
        console.warn(f"The report has only the curves. {error}")
        missing = str(error)
    return write_page(
        run.path,
        "run.html",
        title=run.path.resolve().name,
        recipe=recipe,
        data=Path(recipe.data).name,
        settings=recipe_text(recipe),
        metrics=run.metrics if run.finished else None,
        curves=curves,
        analysis=analysis,
        missing=missing,
    )


def _analyse(classifier: Classifier, dataset: Dataset) -> dict[str, Any]:
    split, model = (dataset.val or dataset.train).at_most(_SCORED), classifier.model
    logits = infer_logits(model, split.images, classifier.preprocessing)
    evaluation = Evaluation.of(logits.argmax(1), split.labels, classifier.classes)
    is_vector = isinstance(model, VectorModel)  # whose images cost ten times as much
    changes = robustness(classifier, split, limit=_INSPECTED if is_vector else _WARPED)
    by_axis = {"Rotation, degrees": (0, changes.rotation), "Shift": (0, changes.shift), "Scale": (1, changes.scale)}
    floor = 0.9 * min(accuracy for _, curve in by_axis.values() for accuracy in curve.values())
    routing = inspect_routing(classifier, split, limit=_INSPECTED, keep=1) if routed_layers(model) else None
    return {
        "split": "validation" if dataset.val else "training",
        "evaluation": evaluation,
        "has_matrix": len(classifier.classes) <= _MOST_CLASSES_IN_A_MATRIX,
        "mistakes": list(_mistakes(classifier, split, (logits / classifier.temperature).softmax(1))),
        "routing": routing,
        "assignments": [assignment_chart(layer.assignments) for layer in routing.layers] if routing else [],
        "warped": changes.images,
        "robustness": {
            axis: line_chart([Line(sorted({same: changes.clean, **curve}.items()))], axis, "Accuracy", floor=floor)
            for axis, (same, curve) in by_axis.items()
        },
        "drawings": _drawings(model, classifier.preprocessing.to_input(split.at_most(_RECONSTRUCTED).images)),
    }


def _mistakes(classifier: Classifier, split: Split, probabilities: Tensor) -> Iterator[Mistake]:
    """The surest first."""
    sureness, predicted = probabilities.max(1)
    wrong = (predicted != split.labels).nonzero().flatten()
    for index in wrong[sureness[wrong].argsort(descending=True)][:_MISTAKES].tolist():
        image = picture(classifier.preprocessing.to_input(split.images[index])[None, None])
        truth, guess = (classifier.classes[int(labels[index])] for labels in (split.labels, predicted))
        yield Mistake(image, split.names[index], truth, guess, sureness[index].item())


@torch.no_grad()
def _drawings(model: nn.Module, images: Tensor) -> dict[str, str] | None:
    """What the decoder draws from each image's longest capsule, and from the first with each dimension nudged."""
    if not isinstance(model, VectorModel) or model.decoder is None:
        return None
    poses = model.poses(images)
    chosen, size = length(poses[:, : model.classes]).argmax(1), poses.shape[-1]
    nudged = poses[0] + (_NUDGES[:, None, None] * torch.eye(size)).flatten(0, 1)[:, None]
    swept = model.decoder(nudged, chosen[:1].expand(len(nudged))).unflatten(0, (len(_NUDGES), size))
    return {
        "reconstructions": picture(torch.stack([images, model.decoder(poses, chosen).expand_as(images)])),
        "dimensions": picture(swept.transpose(0, 1)),
    }
