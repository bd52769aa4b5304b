"""A program that follows the docs of release 0.1.0 keeps working. Its examples run here exactly as they were printed.

The tests supply the files and the names that an example takes for granted, and shorten its training from outside.
"""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from PIL import Image
from sklearn.model_selection import GridSearchCV
from toys import patterns, python, write_photos

import capsulate

EXAMPLES = Path(__file__).with_name("fixtures") / "released-examples/0.1.0"
CLASSES = ("cat", "dog", "owl")


def run_example(name, **names):
    """Run it as a script that already has these names, and return all that it defined."""
    return runpy.run_path(str(EXAMPLES / name), init_globals=names, run_name="__main__")


@pytest.fixture
def few_photos():
    """The examples' `photos/`, with 18 training and 6 test images."""
    return write_photos(Path("photos"), CLASSES, counts=(("train", 6), ("test", 2)))


@pytest.fixture
def short_training(monkeypatch):
    """One epoch and no report, unless the example says otherwise."""
    monkeypatch.setattr(capsulate, "train", partial(capsulate.train, epochs=1, report=False))
    monkeypatch.setattr(capsulate, "sweep", partial(capsulate.sweep, epochs=1, report=False))


@pytest.fixture
def classifier(trained):
    """The model of the examples' `runs/photos`."""
    return capsulate.load(shutil.copytree(trained.path, "runs/photos"))


@pytest.fixture
def dog(photos):
    """The examples' `a.jpg`, which has another size than the model's input."""
    Image.open(min(photos.glob("test/dog/*.png"))).resize((60, 50)).save("a.jpg")
    return "a.jpg"


def test_the_readme(few_photos, dog, short_training):
    names = run_example("README/quick_start.py")
    assert capsulate.load(names["run"]).classes == CLASSES
    assert names["model"](torch.rand(2, 1, 24, 24)).shape == (2, 10)


def test_training_with_keywords(few_photos, short_training):
    run = run_example("training/train.py", capsulate=capsulate)["run"]
    assert (len(run.history), run.metrics["epochs"], run.recipe.rotate) == (20, 20, 10)


def test_a_recipe_file(few_photos, short_training):
    run = capsulate.train(recipe=EXAMPLES / "training/recipe.toml")
    assert (run.recipe.variant, run.recipe.iterations) == ("hinton", (2, 1, 2))
    assert capsulate.load(run).classes == CLASSES


def test_a_search_with_optuna(few_photos, short_training, monkeypatch):
    seeded = partial(optuna.create_study, sampler=optuna.samplers.TPESampler(seed=0))
    monkeypatch.setattr(optuna, "create_study", seeded)
    study = run_example("training/search.py")["study"]
    assert [list(trial.intermediate_values) for trial in study.trials] == [[1]] * 20
    assert 0 < study.best_value <= 1


def test_a_grid_search_with_scikit_learn():
    images, labels = patterns(2, 6, side=12)
    search_two_folds = partial(GridSearchCV, cv=2, error_score="raise")
    names = run_example("training/grid_search.py", GridSearchCV=search_two_folds, images=images, labels=labels)
    assert names["search"].predict(images).tolist() == labels.tolist()


def test_data_in_memory(short_training):
    images, labels = patterns(3, 4)
    other_images, other_labels = patterns(3, 6, seed=1)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(other_images), torch.from_numpy(other_labels))
    names = run_example("data/in_memory.py", capsulate=capsulate, images=images, labels=labels, torch_dataset=dataset)
    assert names["run"].metrics["images"]["test"] == len(images)


def test_a_model_in_a_loop_of_ones_own():
    images, labels = torch.rand(2, 1, 24, 24), torch.tensor([3, 1])
    names = run_example("models/create_model.py", capsulate=capsulate, images=images, labels=labels)
    assert names["scores"].shape == names["activations"].shape == (2, 10)
    assert names["poses"].shape == (2, 10, 16)
    assert next(names["model"].parameters()).grad.any()


def test_capsule_layers_in_any_network():
    torch.manual_seed(0)
    names = run_example("extending/layers.py")
    assert names["classes"].activations.shape == (4, 10)
    assert names["network"][0].weight.grad.any()


def test_a_backbone_of_ones_own(few_photos, dog, short_training):
    names = run_example("extending/backbone.py")
    assert len(names["run"].history) == 10
    [prediction] = names["classifier"].predict(dog)
    assert tuple(prediction.probabilities) == CLASSES


REGISTERING = """
import functools, json, runpy, sys

import capsulate

capsulate.train = functools.partial(capsulate.train, report=False)
runs = [runpy.run_path(file, run_name="__main__")["run"] for file in sys.argv[1:]]
print(json.dumps([[run.recipe.model, run.recipe.variant, capsulate.load(run).classes] for run in runs]))
"""


def test_rules_and_a_network_of_ones_own(few_photos):
    """They run in another process, because what they register would stay for every later test."""
    files = [EXAMPLES / "extending" / name for name in ("rule.py", "gated.py", "network.py")]
    assert json.loads(python("-c", REGISTERING, *files).splitlines()[-1]) == [
        ["matrix", "k-means", list(CLASSES)],
        ["matrix", "gated", list(CLASSES)],
        ["mine", None, list(CLASSES)],
    ]


def test_a_sweep(data_home, short_training):
    for number, (image, label) in enumerate(zip(*patterns(2, 6), strict=True)):
        subject = data_home / f"yale-b/CroppedYale/yaleB0{label + 1}"
        subject.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(subject / f"{subject.name}_P00A+{number:03}E+00.pgm")
    table = run_example("studies/sweep.py", capsulate=capsulate)["table"]
    assert {row.configuration for row in table.rows} == {"normalized-222", "normalized-212", "normalized-111", "cnn"}


def test_the_diagnostics(classifier, photos):
    shutil.copytree(photos, "photos")
    names = run_example("studies/diagnostics.py", capsulate=capsulate)
    assert [len(layer.entropy) for layer in names["inspection"].layers] == [2, 1, 2]
    assert names["result"].clean == pytest.approx(classifier.evaluate("photos").accuracy)


def test_predicting(classifier, dog, photos, capsys):
    shutil.copytree(photos / "test/owl", "folder")
    with Image.open(min(photos.glob("test/cat/*.png"))) as cat:
        run_example("deploying/predict.py", capsulate=capsulate, pil_image=cat, array=np.asarray(cat))
    labels = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert labels == ["dog", *["owl"] * 5, "cat", "cat"]


def assert_printed_the_prediction(capsys, classifier, image):
    label, probability = capsys.readouterr().out.splitlines()[-1].split()
    [expected] = classifier.predict(image)
    assert label == expected.label
    assert float(probability) == pytest.approx(expected.probabilities[label], abs=1e-3)


def test_classifying_with_onnxruntime_alone(classifier, dog, monkeypatch, capsys):
    classifier.export("model.onnx")
    monkeypatch.setattr(sys, "argv", ["classify.py", "model.onnx", dog])
    run_example("deploying/classify.py")
    assert_printed_the_prediction(capsys, classifier, dog)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_calling_the_c_export_as_a_library(classifier, dog, monkeypatch, capsys):
    classifier.export("signs.c")
    subprocess.run(["cc", "-shared", "-fPIC", "signs.c", "-o", "libsigns.so", "-lm"], check=True)
    monkeypatch.setattr(sys, "argv", ["call_library.py", dog])
    run_example("microcontrollers/call_library.py")
    assert_printed_the_prediction(capsys, classifier, dog)


def test_writing_the_images_for_the_firmware(classifier, photos, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["images.py", "runs/photos", os.fspath(photos), "3", "images.bin"])
    run_example("cortex-m4/images.py")
    records = np.fromfile("images.bin", [("label", "<u4"), ("pixels", "u1", (22, 22))])
    assert len(records) == 3
    for label, pixels in records:
        files = photos.glob(f"test/{CLASSES[label]}/*.png")
        assert any(np.array_equal(pixels, Image.open(file)) for file in files)


def released_commands():
    """The arguments of each command line, with values for the variables of the shell and of make that need one."""
    text = (EXAMPLES / "commands.txt").read_text(encoding="utf-8")
    text = text.replace("\\\n", "").replace("$seed", "0").replace("$(EXPORT)", "--int8").replace("; done", "")
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    return [words[words.index("capsulate") + 1 :] for words in lines if words]


def test_every_command_line_still_parses(command):
    """The parser names the first flag that it does not know. One added at the end keeps the command from running."""
    error = command("train", "photos/", "--gone", "--end-of-line").err
    assert "--gone" in error and "--end-of-line" not in error
    commands = released_commands()
    assert len(commands) == 69
    for arguments in commands:
        status, _, error = command(*arguments, "--end-of-line")
        assert status == 2 and "--end-of-line" in error, arguments
