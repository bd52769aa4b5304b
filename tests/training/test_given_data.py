"""Data that a program passes in memory."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import QUICK, interrupt_after, patterns, weights_of

import capsulate
from capsulate import CapsulateError

SETTINGS = QUICK | {"report": False, "epochs": 2}
IMAGES, LABELS = patterns(3, 16)


class Pictures(torch.utils.data.Dataset):
    classes = "cat", "dog", "owl"

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.make(index), int(LABELS[index])


@pytest.fixture(scope="module")
def from_a_file(tmp_path_factory):
    np.savez(file := tmp_path_factory.mktemp("file") / "data.npz", IMAGES, LABELS)
    return capsulate.train(file, out=file.with_name("run"), **SETTINGS)


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, LABELS),
        (list(IMAGES), LABELS.tolist()),
        (torch.from_numpy(IMAGES)[:, None] / 255, torch.eye(3)[LABELS]),
        {"Training": torch.utils.data.TensorDataset(torch.from_numpy(IMAGES), torch.from_numpy(LABELS)), "test": None},
        [(Image.fromarray(image), str(label)) for image, label in zip(IMAGES, LABELS, strict=True)],
    ],
    ids=["arrays", "lists", "tensors", "mapping", "pictures"],
)
def test_every_form_trains_and_scores_as_a_file_does(from_a_file, data):
    assert weights_of(capsulate.train(data, **SETTINGS)) == weights_of(from_a_file)
    classifier = capsulate.load(from_a_file)
    assert classifier.evaluate(data) == classifier.evaluate(from_a_file.recipe.data)
    assert not [path for path in Path(os.environ["CAPSULATE_CACHE"]).iterdir() if path.is_dir()]


def test_any_number_of_channels_and_splits_of_ones_own():
    bands = torch.from_numpy(IMAGES)[:, None].repeat(1, 7, 1, 1)
    names = np.array(["x", "y", "z"])[LABELS]
    splits = {"train": slice(30), "valid": slice(30, 39), "test": slice(39, None)}
    run = capsulate.train({split: (bands[rows], names[rows]) for split, rows in splits.items()}, **SETTINGS)
    classifier = capsulate.load(run)
    assert (classifier.classes, classifier.preprocessing.channels) == (("x", "y", "z"), 7)
    assert run.metrics["images"] == {"train": 30, "val": 9, "test": 9}
    assert classifier.evaluate((bands[39:], names[39:])).accuracy == run.metrics["test_accuracy"]


def test_a_dataset_of_uneven_pictures_keeps_its_class_names():
    data = Pictures(lambda index: Image.fromarray(IMAGES[index]).resize((30 + index, 40)))
    run = capsulate.train(data, size=22, **SETTINGS | {"epochs": 8})
    evaluation = capsulate.load(run).evaluate(data, include_training=True)
    assert (evaluation.classes, evaluation.images, evaluation.accuracy) == (Pictures.classes, 48, 1)


def test_such_a_run_resumes_reports_and_replays_from_its_folder_alone(from_a_file, monkeypatch, command):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 4)
        capsulate.train((IMAGES, LABELS), out="run", **SETTINGS)
    shutil.move("run", "moved")
    assert command("resume", "moved").status == 0
    assert "Worst mistakes" in Path("moved/report.html").read_text()
    replayed = capsulate.train(recipe="moved/recipe.toml", report=False)
    assert weights_of("moved") == weights_of(replayed) == weights_of(from_a_file)


def test_a_sweep_keeps_one_copy_and_knows_other_data():
    settings = SETTINGS | {"out": "study", "controls": False}
    capsulate.sweep((IMAGES, LABELS), seeds=1, **settings)
    runs = capsulate.sweep((IMAGES, LABELS), seeds=2, **settings).runs
    assert [run.recipe.data for run in runs] == [str(Path("study/given-data").absolute())] * 2
    with pytest.raises(CapsulateError, match="other images"):
        capsulate.sweep((255 - IMAGES, LABELS), seeds=3, **settings)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (IMAGES, "ndarray is no data"),
        ((IMAGES, LABELS[1:]), "48 images but 47 labels"),
        ({"images": IMAGES}, "'images' is no split"),
        (torch.utils.data.DataLoader(Pictures(IMAGES.__getitem__)), "DataLoader is no data"),
        (list(IMAGES), "Item 0 is no"),
        ((IMAGES * np.nan, LABELS), "NaN"),
        ((IMAGES, [None] * len(LABELS)), "No training image has a label"),
        ((IMAGES[:0], LABELS[:0]), "no images"),
    ],
)
def test_unusable_data_names_its_cause(data, cause):
    with pytest.raises(CapsulateError, match=cause):
        capsulate.train(data, **SETTINGS)
    assert not Path("runs").exists()
