"""What follows from a trunk that is passed in, a task that owns its scores, and one list of images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import QUICK, SMALL, patterns, small_classifier, write_photos

import capsulate
from capsulate import CapsulateError
from capsulate.sweeps.jobs import Worker

ONE_EPOCH = QUICK | {"epochs": 1, "report": False}
ON_A_MODULE = {"types": (2, 3, 3), "epochs": 3, "cross_fit": 0, "report": False}


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(1, 6, 5, stride=2), torch.nn.BatchNorm2d(6), torch.nn.ReLU())


def test_loading_a_checkpoint_in_a_callback_leaves_the_live_trunk_alone(photos, trained):
    other = capsulate.train(photos, backbone=module(), seed=1, **ON_A_MODULE)
    undisturbed = capsulate.train(photos, backbone=module(), **ON_A_MODULE)
    live = module()

    def load_others(epoch):
        assert capsulate.load(other, backbone=live).model.trunk is not live
        capsulate.load(trained)

    disturbed = capsulate.train(photos, backbone=live, callbacks=[load_others], **ON_A_MODULE)
    assert [epoch.train_loss for epoch in disturbed.history] == [epoch.train_loss for epoch in undisturbed.history]


def test_a_frozen_module_sees_each_image_once_however_many_epochs(photos):
    def images_seen(epochs):
        frozen, sizes = module().requires_grad_(False), []
        frozen.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
        run = capsulate.train(photos, backbone=frozen, shift=0, **ON_A_MODULE | {"epochs": epochs})
        return sum(sizes), run

    (few, _), (many, run) = images_seen(1), images_seen(12)
    assert few == many < 1.2 * sum(run.metrics["images"].values())
    assert capsulate.load(run, backbone=module()).evaluate(photos).accuracy == run.metrics["test_accuracy"] > 0.8


@pytest.mark.parametrize("name", ["inverted-attention", "cnn", "flat"])
def test_each_of_several_labels_has_a_score_of_its_own(name, scratch_registries):
    capsulate.register_model(
        "flat", lambda _, classes: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(484, classes))
    )
    images, labels = patterns(3, 8)
    rows = np.eye(3, dtype=int)[labels] | np.eye(3, dtype=int)[np.arange(24) % 2]
    run = capsulate.train((images, rows), model=name, multi_label=True, epochs=1, report=False, **SMALL.get(name, {}))
    classifier = capsulate.load(run)
    with torch.no_grad():
        expected = classifier.model.logits(torch.from_numpy(images[:1, None]) / 255).sigmoid()[0].tolist()
    assert list(classifier.predict(images[0])[0].scores.values()) == pytest.approx(expected, abs=1e-5)


def double_the_weights(model):
    model.head.weight.data.mul_(2)


def replace_the_weights(model):
    model.head.weight = torch.nn.Parameter(2 * model.head.weight)


@pytest.mark.parametrize(
    "change",
    [
        double_the_weights,
        replace_the_weights,
        lambda model: setattr(model.head, "iterations", 5),
        lambda model: model.trunk.register_forward_hook(lambda _, __, output: -output),
        lambda model: model.trunk.append(torch.nn.Tanh()),
    ],
)
def test_reading_the_model_changes_nothing_and_changing_it_takes_effect(change):
    small_classifier().save("model.safetensors")
    classifier, image = capsulate.load("model.safetensors"), patterns(3, 1)[0][0]
    before = classifier.predict(image)
    model = classifier.model.eval()
    assert classifier.predict(image) == before
    change(model)
    with torch.no_grad():
        expected = model(torch.from_numpy(image)[None, None] / 255)[0].tolist()
    after = classifier.predict(image)
    assert after != before
    assert list(after[0].scores.values()) == pytest.approx(expected, abs=1e-6)


def on_each_run(monkeypatch, action):
    finish = Worker.finish
    monkeypatch.setattr(Worker, "finish", lambda *arguments: (finish(*arguments), action())[0])


FOLDS = {"out": "study", "folds": 3, "controls": False, **ONE_EPOCH}


def test_an_image_that_is_added_during_a_sweep_changes_no_fold(monkeypatch):
    root = write_photos(Path("photos"), counts=[("train", 7)])
    names = sorted(file.relative_to(root).as_posix() for file in root.rglob("*.png"))
    extra = iter(patterns(3, 3, seed=9)[0])
    on_each_run(
        monkeypatch, lambda: Image.fromarray(next(extra)).save(root / f"train/cat/0{len(list(root.rglob('*')))}.png")
    )
    for seeds in 1, 2:
        sweep = capsulate.sweep(root, seeds=seeds, **FOLDS)
    for runs in sweep.runs[:3], sweep.runs[3:]:
        assert sorted(name for run in runs for name in run.evaluation("test").predictions.names) == names


def test_an_image_that_is_removed_during_a_sweep_stops_it(monkeypatch):
    root = write_photos(Path("photos"), counts=[("train", 7)])
    on_each_run(monkeypatch, lambda: (root / "train/cat/0.png").unlink(missing_ok=True))
    with pytest.raises(CapsulateError, match=r"cat/0\.png .* has changed during the sweep"):
        capsulate.sweep(root, **FOLDS)


@pytest.mark.parametrize("rare", ["ant", "zebra"])
def test_a_sweep_says_which_fold_lacked_a_class_of_one_image(rare, capsys, command):
    root = write_photos(Path("photos"), counts=[("train", 7)])
    (root / "train" / rare).mkdir()
    Image.fromarray(patterns(5, 1)[0][4]).save(root / "train" / rare / "only.png")
    sweep = capsulate.sweep(root, **FOLDS)
    [lacking] = (run for run in sweep.runs if f"train/{rare}/only.png" in run.evaluation("test").predictions.names)
    assert f"{rare!r} had no training image in fold {lacking.recipe.fold}," in capsys.readouterr().err
    line = command("predict", lacking.path, root / "train/cat/0.png", "--json", "--reject").out
    assert 0 <= json.loads(line, parse_constant=pytest.fail)["familiarity"] <= 1


def test_a_datasets_name_means_the_dataset_also_where_it_is_the_output_folder():
    for seeds in 1, 2:
        sweep = capsulate.sweep("sample", out="sample", seeds=seeds, limit=20, controls=False, **ONE_EPOCH)
    assert [run.recipe.data for run in sweep.runs] == ["sample"] * 2


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("sweep.json", {"settings": []}),
        ("sweep.json", {"settings": {"folds": "many"}}),
        ("sweep.json", {"threshold": "high"}),
        ("sweep.json", {"format": "2"}),
        ("normalized-212-seed0/metrics.json", {"parameters": "many"}),
        ("normalized-212-seed0/metrics.json", {"test_accuracy": [1]}),
        ("normalized-212-seed0/metrics.json", None),
    ],
)
def test_valid_json_of_the_wrong_shape_gets_one_message(command, file, changes):
    path = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/sweep", Path("study")) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes if changes else {"format": 1}))
    status, _, err = command("report", "study")
    assert (status, err.count("error: "), path.name in err) == (2, 1, True), err
