"""Class names can be read in every plot: whole, inside the page, and over nothing else."""

import re
from itertools import combinations

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix

from capsulate import Evaluation
from capsulate.data import Split
from capsulate.evaluation import Predictions, plots

NAMES = {
    "short": ["cat", "dog", "owl"],
    "alike but for their middles": [f"echinoderm_larva_{kind}_brachiolaria" for kind in ("seastar", "urchin", "sand")],
    "longer than a line": ["W" * 90, "_Tomato, late blight on the underside of an older leaf in full sun $2$" * 2],
    "twelve": [f"copepod_cyclopoid_oithona_eggs_{number}" for number in range(12)],
    "twenty short": [f"sign {number}" for number in range(20)],
    "forty": [f"appendicularian_slight_curve_{number}" for number in range(40)],
}


def evaluation_of(classes):
    count = 6 * len(classes)
    labels = torch.arange(count) % len(classes)
    noise = torch.randn(count, len(classes), generator=torch.Generator().manual_seed(0))
    probabilities = (noise + torch.eye(len(classes))[labels]).softmax(1)
    split = Split(np.zeros((count, 1, 1, 1), np.uint8), np.arange(count), labels, tuple(map(str, range(count))), None)
    return Evaluation(Predictions.of(split, tuple(classes), probabilities.argmax(1), probabilities))


def legible_text(figure, _):
    """Check the layout, and return the text of the key and of the rows, without its white space."""
    figure.draw_without_rendering()
    axes = figure.axes[0]
    texts = [*axes.get_yticklabels(), *(text for key in figure.legends for text in key.get_texts())]
    boxes = [text.get_window_extent() for text in texts if text not in axes.get_yticklabels() or axes.images]
    assert min(axes.bbox.size) / figure.dpi > 1.8 and min(text.get_size() for text in texts) >= 6
    for box in boxes:
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) and not box.overlaps(axes.bbox)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    return re.sub(r"\s", "", "|".join(text.get_text() for text in texts))


@pytest.mark.parametrize("classes", NAMES.values(), ids=NAMES)
def test_class_names_are_whole_and_cover_nothing(classes, monkeypatch):
    evaluation = evaluation_of(classes)
    monkeypatch.setattr(plots, "figure_bytes", legible_text)
    texts = {plot.name: plot.content for plot in plots.plots(evaluation.predictions, evaluation.measurements, "png")}
    for plot in ["confusion", "roc", "precision-recall"] if len(classes) <= 12 else ["confusion"]:
        assert all(name.replace(" ", "") in texts[plot] for name in classes)


def test_the_curves_count_as_scikit_learn_does():
    random = np.random.default_rng(0)
    y_true, probabilities = random.random(60) < 0.3, random.random(60).round(1)
    counts = [confusion_matrix(y_true, probabilities >= limit)[::-1, 1] for limit in np.unique(probabilities)[::-1]]
    np.testing.assert_array_equal(np.transpose(plots._counts_by_threshold(y_true, probabilities)), counts)
