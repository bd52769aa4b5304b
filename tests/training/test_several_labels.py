import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from layouts import table
from PIL import Image
from sklearn.metrics import f1_score
from sources import load_source
from toys import QUICK, SMALL

import capsulate
from capsulate import CapsulateError, nn
from capsulate.data import DataOptions
from capsulate.sklearn import CapsuleClassifier
from capsulate.tasks import MULTILABEL, Calibration, is_correct

NAMES = np.array(["across", "down", "spot"])


def drawn(count, seed=0):
    random = np.random.default_rng(seed)
    images, rows = random.integers(0, 60, (count, 22, 22), dtype=np.uint8), random.random((count, 3)) < 0.5
    images[rows[:, 0], 3:6, 8:], images[rows[:, 1], 8:, 3:6], images[rows[:, 2], 11:17, 11:17] = 255, 255, 255
    return images, rows.astype(int)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = {"train": drawn(200), "test": drawn(40, 1)}
    return capsulate.train(
        data, multi_label=True, out=tmp_path_factory.mktemp("several") / "run", **QUICK | {"epochs": 10}
    )


def test_cells_columns_rows_arrays_and_lists_give_the_same_labels():
    images, rows = drawn(24)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{index}.png")
    lists = [NAMES[row == 1].tolist() for row in rows]
    np.savez("arrays.npz", images=images, labels=rows, classes=NAMES)
    sources = [
        table(Path("cells.csv"), [["file", "tags"], *([f"{i}.png", " ".join(each)] for i, each in enumerate(lists))]),
        table(Path("python.csv"), [["file", "labels"], *([f"{i}.png", each] for i, each in enumerate(lists))]),
        table(Path("hot.csv"), [["file", *NAMES], *([f"{i}.png", *row] for i, row in enumerate(rows))]),
        table(
            Path("long.csv"),
            [["file", "label"], *([f"{i}.png", n] for i, each in enumerate(lists) for n in each or [""])],
        ),
        "arrays.npz",
        (images, lists),
    ]
    for data in sources:
        dataset = load_source(data, DataOptions(multi_label=True, val_fraction=0))
        assert (dataset.classes, dataset.train.labels.tolist()) == (tuple(NAMES), rows.tolist())
        with pytest.raises(CapsulateError, match="--multi-label"):
            load_source(data, DataOptions())


def test_the_loss_by_hand():
    loss = nn.class_loss(torch.tensor([[0.0, np.log(3), np.log(3)]]), torch.tensor([[1, 1, 0]]))
    assert loss.item() == pytest.approx(-np.log(1 / 2 * 3 / 4 * 1 / 4))


LOSSES = {
    "class": nn.class_loss,
    "margin": nn.margin_loss,
    "spread": lambda values, labels: nn.spread_loss(values, labels, 0.9),
    "share": lambda values, labels: MULTILABEL.share_loss(values, labels).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_uncertain_cell_gives_the_loss_of_a_model_without_that_class(name):
    values = torch.rand(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([[-1, 1, 0, 1], [0, -1, 1, 0], [1, 0, 0, -1], [0, 0, -1, 0]])
    known = labels != -1
    loss = LOSSES[name](values, labels)
    assert loss.item() == pytest.approx(LOSSES[name](values[known].view(4, 3), labels[known].view(4, 3)).item())
    assert not torch.autograd.grad(loss, values)[0][~known].any()


def test_calibration_and_exact_match_pass_over_uncertain_cells():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(-1, 2, (90, 3), generator=generator)
    logits = labels + torch.randn(90, 3, generator=generator)
    assert MULTILABEL.fit(logits, labels) == MULTILABEL.fit(logits.masked_fill(labels == -1, 50), labels)
    assert is_correct(torch.tensor([[1, 1], [1, 0], [0, 1]]), torch.tensor([[1, -1]] * 3)).tolist() == [
        True,
        True,
        False,
    ]


def test_a_run_learns_a_class_whose_positives_are_mostly_uncertain():
    data = {"train": drawn(240), "test": drawn(40, 1)}
    truth = data["test"][1].copy()
    for _, rows in data.values():
        rows[(rows[:, 0] == 1) & (np.arange(len(rows)) % 3 > 0), 0] = -1
    run = capsulate.train(data, multi_label=True, **QUICK | {"epochs": 10, "balance": True})
    classifier, (images, rows) = capsulate.load(run), data["test"]
    said = np.array([[name in answer.labels for name in classifier.classes] for answer in classifier.predict(images)])
    assert (said[:, 0] == truth[:, 0]).mean() > 0.9
    assert run.metrics["test_accuracy"] == ((said == rows) | (rows == -1)).all(1).mean()
    scores = [f1_score(own[own >= 0], given[own >= 0]) for own, given in zip(rows.T, said.T, strict=True)]
    assert run.metrics["test_macro_f1"] == pytest.approx(np.mean(scores))
    assert "Worst mistakes" in (run.path / "report.html").read_text()
    assert classifier.export("small.c", int8=True) < 0.3


def test_each_threshold_has_the_best_f1():
    truth = torch.rand(80, 3, generator=(generator := torch.Generator().manual_seed(0))) < torch.tensor([0.1, 0.5, 0])
    logits = truth + torch.randn(80, 3, generator=generator)
    task = Calibration(MULTILABEL, MULTILABEL.fit(logits, truth.long()))
    probabilities = task.probabilities(logits.double())
    for label in 0, 1:
        best = max(f1_score(truth[:, label], logits[:, label] >= each) for each in logits[:, label])
        assert f1_score(truth[:, label], task.decide(probabilities)[:, label]) == pytest.approx(best)
    assert (task.curve.thresholds[2], probabilities.mean().item()) == (
        0.5,
        pytest.approx(truth.double().mean().item(), abs=0.02),
    )


def test_predictions_figures_and_the_report(run, command):
    (images, rows), classifier = drawn(40, 1), capsulate.load(run)
    said = np.array([[name in each.labels for name in classifier.classes] for each in classifier.predict(images)])
    assert (said == rows).all(1).mean() == run.metrics["test_accuracy"] > 0.85
    assert run.metrics["test_macro_f1"] == pytest.approx(f1_score(rows, said, average="macro"))
    np.savez("test.npz", images, rows)
    result = json.loads(command("evaluate", run.path, "test.npz", "--json", "--out", "paper").out)
    assert (result["exact_match"], result["mean_average_precision"]) == (
        run.metrics["test_accuracy"],
        pytest.approx(run.metrics["test_mean_average_precision"]),
    )
    assert "Exact match" in command("evaluate", run.path, "test.npz", "--with", run.path).out
    assert "Mean average precision" in (run.path / "report.html").read_text()
    Image.fromarray(images[(said == [1, 0, 1]).all(1)][0]).save("two.png")
    assert "two.png,0|2," in command("predict", run.path, "two.png", "--csv").out
    assert "cannot reject" in command("predict", run.path, "two.png", "--reject").err


def test_exports_give_the_same_labels(run):
    (images, _), classifier = drawn(9, 2), capsulate.load(run)
    classifier.export("model.onnx")
    [labels] = onnxruntime.InferenceSession("model.onnx").run(["labels"], {"images": images[:, None] / np.float32(255)})
    assert [tuple(map(str, np.flatnonzero(row))) for row in labels] == [
        each.labels for each in classifier.predict(images)
    ]
    assert classifier.export("model.c") < 1e-3
    assert classifier.export("small.c", int8=True) < 0.3
    assert f"{classifier.thresholds['2']:.8e}f}};" in Path("model.c").read_text()


@pytest.mark.parametrize(
    ("name", "options"), [("cnn", {}), ("capsnet", {}), ("matrix", {"variant": "hinton", "balance": True})]
)
def test_other_losses_learn_them(name, options):
    estimator = CapsuleClassifier(model=name, epochs=8, batch_size=16, learning_rate=0.01, **SMALL[name], **options)
    images, rows = drawn(40, 1)
    assert (estimator.fit(*drawn(160)).predict(images) == rows).mean() > 0.8
