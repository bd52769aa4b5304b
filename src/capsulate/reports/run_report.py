"""The report of one run. Its figures are those of the headline's split, but it never shows a test image."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from capsulate import console
from capsulate.data import Dataset, Split
from capsulate.data.loading import load_listed
from capsulate.data.readers.sources import require_in_place
from capsulate.errors import CapsulateError
from capsulate.evaluation import Evaluation, Predictions, tables
from capsulate.evaluation.plots import plots
from capsulate.explanations.diagnostics import inspect_routing, robustness, routed_layers
from capsulate.explanations.maps import explain_held
from capsulate.explanations.overlays import decoded, has_decoder, heated, tiled
from capsulate.inference import Classifier
from capsulate.inference.classifier import read_classifier
from capsulate.models.vector import VectorModel
from capsulate.reports.charts import Line, address, assignment_chart, line_chart, picture
from capsulate.reports.pages import REPORT_FILE, write_page
from capsulate.training.plan import dataset_of
from capsulate.training.predictions_file import read_predictions
from capsulate.training.presets import recipe_text
from capsulate.training.run import VALIDATION_FILE, Run, validation_text
from capsulate.validation import require

_SCORED, _WARPED, _INSPECTED, _RECONSTRUCTED = 10_000, 500, 100, 12
_MISTAKES, _RIGHT_ANSWERS = 18, 6
_MOST_CLASSES_IN_A_MATRIX = 120
_PLOTS = {"roc": "ROC curves", "precision-recall": "Precision against recall", "reliability": "Reliability"}


class Shown(NamedTuple):
    picture: str
    overlay: str | None
    is_routed: bool  # or else by Grad-CAM
    name: str
    truth: str
    predicted: str
    probability: float


def write_run_report(run: Run, dataset: Dataset | None = None, data: str | None = None) -> Path:
    """Without its model or its data, a run keeps its report or gets one without images. `dataset` saves loading."""
    recipe, history, curves = run.recipe, run.history, {}
    if accuracies := [(epoch.epoch, epoch.val_accuracy) for epoch in history if epoch.val_accuracy is not None]:
        curves["Validation accuracy by epoch"] = line_chart([Line(accuracies)], "Epoch", "Validation accuracy")
    if losses := [(epoch.epoch, epoch.train_loss) for epoch in history]:
        curves["Training loss by epoch"] = line_chart([Line(losses)], "Epoch", "Training loss")
    analysis, missing, leaks, stored = None, None, "", read_predictions(run.path)
    scored = {name: stored[key] for key, name in (("test", "test"), ("val", "validation")) if key in stored}
    try:
        classifier = read_classifier(run)
        if data is None:
            require_in_place(recipe.data)
        loaded = dataset or dataset_of(replace(recipe, data=data or recipe.data))
        split, leaks = _shown_images(run, classifier, loaded), loaded.leaks()
        name = "validation" if (run.path / VALIDATION_FILE).exists() else "training"
        with console.silenced():
            if name not in scored or tuple(scored[name].names) != split.names:
                outputs = classifier._outputs({classifier.preprocessing: (split := split.at_most(_SCORED))})
                scored[name] = Predictions.of(split, classifier.classes, outputs.labels, outputs.probabilities)
            analysis = _analyse(classifier, split, scored[name]) | {"split": name}
    except CapsulateError as error:
        if dataset is None and (run.path / REPORT_FILE).exists():
            console.warn(f"The earlier report is kept. {error}")
            return run.path / REPORT_FILE
        console.warn(f"The report shows no images. {error}")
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
        figures=next((_figures(*each) for each in scored.items()), None),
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


def _figures(split: str, answers: Predictions) -> dict[str, Any]:
    evaluation = Evaluation(answers)
    drawn = plots(answers, evaluation.measurements, "svg", confusion=False)
    return {
        "split": split,
        "evaluation": evaluation,
        "caption": tables.caption(answers),
        "overall": tables.overall_rows(answers, evaluation.measurements)[1:],
        "classes": tables.class_rows(answers, evaluation.measurements),
        "has_matrix": 0 < len(evaluation.confusion) <= _MOST_CLASSES_IN_A_MATRIX,
        "plots": {_PLOTS[name]: address("image/svg+xml", content) for name, _, content in drawn},
    }


def _analyse(classifier: Classifier, split: Split, answers: Predictions) -> dict[str, Any]:
    model = classifier.model
    routing = inspect_routing(classifier, split, limit=_INSPECTED, keep=1) if routed_layers(model) else None
    layers, right = routing.layers if routing else (), np.flatnonzero(answers.correct)
    drawings = None
    if has_decoder(model):
        images = classifier.preprocessing.to_input(split.at_most(_RECONSTRUCTED).images)
        drawn, swept = decoded(model, images)
        both = torch.stack([images, drawn.expand_as(images)])
        drawings = {"reconstructions": picture(tiled(both)), "dimensions": picture(tiled(swept))}
    return {
        "mistakes": list(_mistakes(classifier, split, answers)),
        "right": list(_shown(classifier, split, answers, right[:: len(right) // _RIGHT_ANSWERS or 1][:_RIGHT_ANSWERS])),
        "routing": routing,
        "assignments": {each.name: assignment_chart(each.assignments) for each in layers if each.assignments},
        # Each of its 15 changes would be a pass through a backbone.
        "viewpoint": None if "backbone" in model.options.given() else _viewpoint(classifier, split),
        "drawings": drawings,
    }


def _viewpoint(classifier: Classifier, split: Split) -> dict[str, Any]:
    is_vector = isinstance(classifier.model, VectorModel)  # whose images cost ten times as much
    changes = robustness(classifier, split, limit=_INSPECTED if is_vector else _WARPED)
    by_axis = {"Rotation, degrees": (0, changes.rotation), "Shift": (0, changes.shift), "Scale": (1, changes.scale)}
    floor = 0.9 * min(accuracy for _, curve in by_axis.values() for accuracy in curve.values())
    charts = {
        axis: line_chart([Line(sorted({same: changes.clean, **curve}.items()))], axis, "Accuracy", floor=floor)
        for axis, (same, curve) in by_axis.items()
    }
    return {"images": changes.images, "charts": charts}


def _mistakes(classifier: Classifier, split: Split, answers: Predictions) -> Iterator[Shown]:
    """The surest first."""
    wrong = np.flatnonzero(~answers.correct)
    sureness = np.where(answers.y_true, 0, answers.probabilities)[wrong].max(1, initial=0)
    return _shown(classifier, split, answers, wrong[np.argsort(-sureness, kind="stable")[:_MISTAKES]])


def _shown(classifier: Classifier, split: Split, answers: Predictions, indices: Any) -> Iterator[Shown]:
    held = split[torch.from_numpy(indices)]
    for index, image, explanation in zip(indices, held, explain_held(classifier, held), strict=True):
        plain, strengths = tiled(classifier.preprocessing.to_input(image)[None, None]), explanation.map
        overlay = None if strengths is None else picture(heated(plain, strengths))
        labels = [
            " + ".join(compress(answers.classes, each[index])) or "no label"
            for each in (answers.y_true, answers.y_pred)
        ]
        is_routed = explanation.parts is not None
        yield Shown(
            picture(plain), overlay, is_routed, split.names[index], labels[0], labels[1], explanation.probability
        )
