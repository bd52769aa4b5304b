"""The report of one run. It looks at validation images, and leaves the test split alone."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Dataset, Split
from capsulate.data.loading import load_listed
from capsulate.data.readers.sources import require_in_place
from capsulate.errors import CapsulateError
from capsulate.inference import Classifier, Evaluation
from capsulate.inference.classifier import read_classifier
from capsulate.models.vector import VectorModel
from capsulate.ops import length
from capsulate.study.charts import Line, assignment_chart, line_chart, picture
from capsulate.study.diagnostics import inspect_routing, robustness, routed_layers
from capsulate.study.pages import REPORT_FILE, write_page
from capsulate.training.plan import dataset_of
from capsulate.training.presets import recipe_text
from capsulate.training.run import VALIDATION_FILE, Run, validation_text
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


def write_run_report(run: Run, dataset: Dataset | None = None, data: str | None = None) -> Path:
    """Without its model or its data, a run keeps its report or gets its curves. `dataset` saves loading that again."""
    recipe, history, curves = run.recipe, run.history, {}
    if accuracies := [(epoch.epoch, epoch.val_accuracy) for epoch in history if epoch.val_accuracy is not None]:
        curves["Validation accuracy by epoch"] = line_chart([Line(accuracies)], "Epoch", "Validation accuracy")
    if losses := [(epoch.epoch, epoch.train_loss) for epoch in history]:
        curves["Training loss by epoch"] = line_chart([Line(losses)], "Epoch", "Training loss")
    analysis, missing, leaks = None, None, ""
    try:
        classifier = read_classifier(run)
        if data is None:
            require_in_place(recipe.data)
        loaded = dataset or dataset_of(replace(recipe, data=data or recipe.data))
        split, leaks = _shown_images(run, classifier, loaded), loaded.leaks()
        with console.silenced():
            analysis = _analyse(classifier, split.at_most(_SCORED), (run.path / VALIDATION_FILE).exists())
    except CapsulateError as error:
        if dataset is None and (run.path / REPORT_FILE).exists():
            console.warn(f"The earlier report is kept. {error}")
            return run.path / REPORT_FILE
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
        leaks=leaks,
    )


def _shown_images(run: Run, classifier: Classifier, dataset: Dataset) -> Split:
    """The run's own validation images. Where the data has changed, a new draw would take some that it trained on."""
    listed = file.read_bytes() if (file := run.path / VALIDATION_FILE).exists() else b""
    same = (dataset.classes, dataset.preprocessing) == (classifier.classes, classifier.preprocessing)
    if same and validation_text(dataset) == listed:
        return dataset.val or dataset.train
    names = [row[0] for row in csv.reader(io.StringIO(listed.decode("utf-8-sig", "replace"), newline="")) if row][1:]
    require(names, f"The classes or splits of {dataset.source} have changed since this run.")
    return load_listed(replace(run.recipe, data=dataset.source), classifier.preprocessing, classifier.classes, names)


def _analyse(classifier: Classifier, split: Split, validates: bool) -> dict[str, Any]:
    model, logits = classifier._model, classifier._infer(split).logits
    evaluation = Evaluation.of(logits.argmax(1), split.labels, classifier.classes)
    routing = inspect_routing(classifier, split, limit=_INSPECTED, keep=1) if routed_layers(model) else None
    layers = routing.layers if routing else ()
    return {
        "split": "validation" if validates else "training",
        "evaluation": evaluation,
        "has_matrix": len(classifier.classes) <= _MOST_CLASSES_IN_A_MATRIX,
        "mistakes": list(_mistakes(classifier, split, (logits / classifier.temperature).softmax(1))),
        "routing": routing,
        "assignments": {each.name: assignment_chart(each.assignments) for each in layers if each.assignments},
        # Each of its 15 changes would be a pass through a backbone.
        "viewpoint": None if "backbone" in model.options.given() else _viewpoint(classifier, split),
        "drawings": _drawings(model, classifier.preprocessing.to_input(split.at_most(_RECONSTRUCTED).images)),
    }


def _viewpoint(classifier: Classifier, split: Split) -> dict[str, Any]:
    is_vector = isinstance(classifier._model, VectorModel)  # whose images cost ten times as much
    changes = robustness(classifier, split, limit=_INSPECTED if is_vector else _WARPED)
    by_axis = {"Rotation, degrees": (0, changes.rotation), "Shift": (0, changes.shift), "Scale": (1, changes.scale)}
    floor = 0.9 * min(accuracy for _, curve in by_axis.values() for accuracy in curve.values())
    charts = {
        axis: line_chart([Line(sorted({same: changes.clean, **curve}.items()))], axis, "Accuracy", floor=floor)
        for axis, (same, curve) in by_axis.items()
    }
    return {"images": changes.images, "charts": charts}


def _mistakes(classifier: Classifier, split: Split, probabilities: Tensor) -> Iterator[Mistake]:
    """The surest first."""
    sureness, predicted = probabilities.max(1)
    wrong = (predicted != split.labels).nonzero().flatten()
    for index in wrong[sureness[wrong].argsort(descending=True)][:_MISTAKES].tolist():
        image = picture(classifier.preprocessing.to_input(split[index])[None, None])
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
