"""A label of -1 is uncertain. It counts nowhere, as scikit-learn shows on the known cells alone."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from capsulate import CapsulateError, Evaluation
from capsulate.cli.evaluation_output import Findings
from capsulate.data import Split
from capsulate.evaluation import Predictions
from capsulate.evaluation.plots import plots

CLASSES = "blight", "rust", "scab", "wilt"


def evaluation_of(labels, probabilities, groups=None):
    count = len(labels)
    names = tuple(f"{index}.png" for index in range(count))
    split = Split(np.zeros((count, 1, 1, 1), np.uint8), np.arange(count), torch.tensor(labels), names, groups)
    probabilities = torch.tensor(probabilities)
    return Evaluation(Predictions.of(split, CLASSES, (probabilities > 0.5).long(), probabilities))


def drawn(seed=0):
    """A quarter of the labels are uncertain, and so are all those of the last three images."""
    random = np.random.default_rng(seed)
    labels = (random.random((150, 4)) < 0.4).astype(int)
    probabilities = (0.3 * labels + 0.7 * random.random(labels.shape)).round(2)
    labels[random.random(labels.shape) < 0.25] = -1
    labels[-3:] = -1
    return labels, probabilities


def test_the_mask_is_there_only_where_a_label_is_uncertain():
    labels, probabilities = drawn()
    predictions = evaluation_of(labels, probabilities).predictions
    assert np.array_equal(predictions.known, labels != -1)
    assert np.array_equal(predictions.y_true, labels == 1)
    certain = evaluation_of(labels.clip(0), probabilities).predictions
    assert certain.known is None
    assert Predictions.joined([predictions.taken(np.arange(70)), predictions.taken(np.arange(70, 150))]) == predictions
    assert Predictions.joined([certain, predictions]).known.sum() == labels.size + (labels != -1).sum()


def test_each_class_agrees_with_scikit_learn_on_its_known_cells():
    labels, probabilities = drawn()
    evaluation = evaluation_of(labels, probabilities)
    for label, name in enumerate(CLASSES):
        known = labels[:, label] != -1
        y_true, scores = labels[known, label] == 1, probabilities[known, label]
        y_pred = scores > 0.5
        observed, stated = calibration_curve(y_true, scores, n_bins=15)
        bin_sizes = np.unique(np.searchsorted(np.linspace(0, 1, 16)[1:-1], scores), return_counts=True)[1]
        expected = {
            "precision": metrics.precision_score(y_true, y_pred),
            "sensitivity": metrics.recall_score(y_true, y_pred),
            "specificity": metrics.recall_score(~y_true, ~y_pred),
            "f1": metrics.f1_score(y_true, y_pred),
            "mcc": metrics.matthews_corrcoef(y_true, y_pred),
            "kappa": metrics.cohen_kappa_score(y_true, y_pred),
            "roc_auc": metrics.roc_auc_score(y_true, scores),
            "average_precision": metrics.average_precision_score(y_true, scores),
            "calibration_error": np.average(abs(observed - stated), weights=bin_sizes),
        }
        found = evaluation.class_metrics[name]
        assert {key: metric.value for key, metric in found.items()} == pytest.approx(expected)
        assert evaluation.recall[name] == pytest.approx(expected["sensitivity"])
        wilson = stats.binomtest(int((~y_true & ~y_pred).sum()), int((~y_true).sum())).proportion_ci(method="wilson")
        assert found["specificity"][1:] == pytest.approx(tuple(wilson))


def test_the_overall_metrics_judge_the_known_cells():
    labels, probabilities = drawn()
    evaluation = evaluation_of(labels, probabilities)
    known = labels != -1
    rows = [(labels[i, cells], probabilities[i, cells]) for i, cells in enumerate(known) if cells.any()]
    exact = [np.array_equal(y_true, scores > 0.5) for y_true, scores in rows]
    assert evaluation.images == len(rows) < 148
    assert evaluation.accuracy == evaluation.metrics["accuracy"].value == pytest.approx(np.mean(exact))
    wilson = stats.binomtest(sum(exact), len(exact)).proportion_ci(method="wilson")
    assert evaluation.metrics["accuracy"][1:] == pytest.approx(tuple(wilson))
    micro_f1 = metrics.f1_score(labels[known], probabilities[known] > 0.5)
    assert evaluation.metrics["micro_f1"].value == pytest.approx(micro_f1)


def test_an_uncertain_label_takes_no_place_among_the_likeliest():
    evaluation = evaluation_of([[-1, 1, 0, 0], [-1, 1, 0, 0]], [[0.9, 0.4, 0.1, 0.1], [0.9, 0.1, 0.4, 0.1]])
    assert evaluation.metrics["top_match"].value == evaluation.metrics["top_recall"].value == 0.5


@pytest.mark.parametrize("groups", [None, np.arange(150) // 3])
def test_what_is_predicted_for_an_uncertain_label_changes_no_interval_and_no_comparison(groups):
    labels, probabilities = drawn()
    evaluation = evaluation_of(labels, probabilities, groups)
    flipped = evaluation_of(labels, np.where(labels == -1, 1 - probabilities, probabilities), groups)
    assert evaluation.to_dict() == flipped.to_dict()
    rival = evaluation_of(labels, drawn(seed=1)[1], groups)
    assert evaluation.against(rival) == flipped.against(rival)
    assert evaluation.against(rival).difference == pytest.approx(evaluation.accuracy - rival.accuracy)
    shorter = Evaluation(evaluation.predictions.taken(np.arange(147)))
    assert evaluation.to_dict() == shorter.to_dict()


def test_what_is_predicted_for_an_uncertain_label_changes_no_plot():
    def pictures(evaluation):
        return plots(evaluation.predictions, evaluation.measurements, "svg")

    labels, probabilities = drawn()
    flipped = np.where(labels == -1, 1 - probabilities, probabilities)
    assert pictures(evaluation_of(labels, probabilities)) == pictures(evaluation_of(labels, flipped))


def test_the_files_and_the_terminal_show_what_is_uncertain(capsys):
    labels = [[1, -1, 0, -1], [1, -1, 1, 0], [-1, -1, -1, -1]]
    findings = Findings(evaluation_of(labels, [[0.9, 0.9, 0.1, 0.1]] * 3))
    findings.save(Path("paper"))
    rows = csv.DictReader(Path("paper/predictions.csv").read_text().splitlines())
    assert [(row["class"], row["uncertain"], row["right"]) for row in rows] == [
        ("blight", "rust|wilt", "1"),
        ("blight|scab", "rust", "0"),
        ("", "blight|rust|scab|wilt", ""),
    ]
    findings.say()
    printed = capsys.readouterr().out
    assert "Exact match: 50.00% of 2 images" in printed
    for text in printed, Path("paper/table.tex").read_text():
        assert "Uncertain labels, 7 of 12, count in no metric." in text


def test_without_any_known_label_every_metric_is_undefined():
    predictions = evaluation_of([[1, 0, 0, 0], [-1, -1, -1, -1]], [[0.9, 0.1, 0.1, 0.1]] * 2).predictions
    part = Evaluation(replace(predictions, columns={"site": np.array(["a", "b"], object)})).by("site")["b"]
    assert {metric.value for metric in part.metrics.values()} == {None}
    assert json.loads(json.dumps(part.to_dict(), allow_nan=False))["images"] == 0
    assert len(plots(part.predictions, part.measurements, "svg")) == 3
    with pytest.raises(CapsulateError, match="Every label of these images is uncertain"):
        part.against(part)
