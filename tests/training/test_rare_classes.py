"""A class with few images is still found, and the headline shows how well."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from toys import QUICK, as_flags, planned

import capsulate
from capsulate import CapsulateError
from capsulate.tasks import MULTICLASS, Calibration

SETTINGS = QUICK | {"shift": 0, "cross_fit": 3, "epochs": 5}


def blurred_classes(counts, seed):
    """Noisy grey images whose mean level tells the class, but not for sure."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    levels = 90 + 30 * labels + random.normal(0, 15, len(labels))
    return (levels[:, None, None] + random.normal(0, 12, (len(labels), 22, 22))).clip(0, 255).astype(np.uint8), labels


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "unequal.npz"
    (x_train, y_train), (x_test, y_test) = blurred_classes([600, 24], 0), blurred_classes([100, 100], 1)
    np.savez(file, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return file


@pytest.fixture(scope="module")
def run(unequal, tmp_path_factory):
    return capsulate.train(unequal, out=tmp_path_factory.mktemp("runs") / "run", **SETTINGS)


def test_the_probabilities_are_those_of_equally_common_classes():
    """By Bayes' rule, for two Gaussians at 50 to 1."""
    values, labels = np.linspace(-3, 5, 9), torch.tensor([0] * 50 + [1])
    likelihoods = np.stack([norm(0).pdf(values), norm(2).pdf(values)], 1)
    logits = torch.from_numpy(np.log(likelihoods * [50, 1])) * 3
    curve = Calibration().curve._replace(temperature=3, log_priors=MULTICLASS.log_priors(labels, 2))
    expected = likelihoods / likelihoods.sum(1, keepdims=True)
    np.testing.assert_allclose(Calibration(MULTICLASS, curve).probabilities(logits), expected)


def test_the_rare_class_is_found_by_default_and_missed_under_the_datas_priors(run, unequal):
    plain = capsulate.train(unequal, priors="data", report=False, **SETTINGS)
    assert (run.recipe.priors, plain.recipe.priors) == ("equal", "data")
    assert run.evaluation().recall["1"] > 0.65 > 0.5 > plain.evaluation().recall["1"]
    assert capsulate.load(run).evaluate(unequal).balanced_accuracy == run.metrics["test_balanced_accuracy"] > 0.75


@pytest.mark.parametrize("name", ["model.c", "model.onnx"])
def test_an_export_answers_alike(run, name):
    assert capsulate.load(run).export(name) < 1e-3


def test_the_headline_gives_balanced_accuracy_and_the_weakest_class(run, unequal, command):
    out = command("train", unequal, "--priors", "data", "--no-report", *as_flags(QUICK | {"epochs": 1})).out
    assert "Test balanced accuracy: " in out
    assert "Weakest class: 1, found in " in out and "of its 100 images" in out
    assert "Test, weakest class" in (run.path / "report.html").read_text()


def test_even_classes_and_several_labels_keep_their_priors_and_balanced_training_learns_none(photos, unequal):
    assert (planned(photos).recipe.priors, planned(photos).log_priors) == ("data", ())
    assert planned(unequal, balance=True).log_priors == ()
    images, labels = blurred_classes([40, 4], 0)
    several = images, np.eye(2, dtype=int)[labels]
    assert planned(several, multi_label=True).recipe.priors == "data"
    with pytest.raises(CapsulateError, match="no effect on several labels"):
        planned(several, multi_label=True, priors="equal")
