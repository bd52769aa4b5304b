import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import CLASSES, class_folders
from PIL import Image
from sources import load_source
from toys import QUICK, as_flags

import capsulate
from capsulate.data import DataOptions
from capsulate.data.near_duplicates import find_copies


def scene(seed, side=120):
    """With detail at every scale, as a photograph has."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.integers(0, 256, (n, n, 3), dtype=np.uint8)) for n in (3, 8, 24))
    mixed = sum(
        w * np.asarray(each.resize((side, side), Image.BICUBIC))
        for w, each in zip((0.5, 0.35, 0.15), layers, strict=True)
    )
    return Image.fromarray(mixed.astype(np.uint8))


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def named_sets(dataset):
    return {frozenset(copy.name for copy in each) for each in dataset.duplicates.sets}


@pytest.mark.parametrize("size", [28, 100])
def test_resized_and_recompressed_copies_are_found_and_similar_images_are_not(root, size):
    for seed in range(12):
        original = scene(seed)
        save(original, root / f"train/{'ab'[seed % 2]}/{seed}.png")
        save(original.resize((70 + 15 * seed,) * 2), root / f"test/a/{seed}.jpg", quality=45 + 4 * seed)
        spotted = np.array(original)
        spotted[40:47, 40:47] ^= 128
        similar = original.rotate(4), original.point(lambda level: 0.9 * level), Image.fromarray(spotted)
        for number, each in enumerate([*similar, Image.fromarray(np.asarray(original)[..., ::-1])]):
            save(each, root / f"test/b/{seed}-{number}.png")
    dataset = load_source(root, DataOptions(size=(size, size), val_fraction=0))
    assert named_sets(dataset) == {frozenset([f"train/{'ab'[n % 2]}/{n}.png", f"test/a/{n}.jpg"]) for n in range(12)}
    assert "12 of the 60 test images" in dataset.leaks()
    assert "12 images have a duplicate under another label" in dataset.leaks()


def test_images_without_coarse_detail_are_copies_only_if_equal():
    stripes = np.tile(np.uint8([0, 200]), (64, 32))
    held = np.stack([stripes, stripes.T, stripes, stripes * 0, stripes * 0 + 1, stripes * 0])[:, None]
    assert np.unique(find_copies(held, np.arange(6)), return_inverse=True)[1].tolist() == [0, 1, 0, 2, 3, 2]


@pytest.fixture
def thrice(root):
    """Every scene three times over, without splits."""
    for seed in range(40):
        for side in 48, 60, 72:
            save(scene(seed).resize((side, side)), root / f"{'ab'[seed % 2]}/{seed}-{side}.png")
    return root


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"per_class": 9}, {"folds": 3, "fold": 2}, {"group": r"/(\d)"}])
def test_copies_stay_on_one_side_of_a_drawn_split(thrice, options):
    dataset = load_source(thrice, DataOptions(size=(24, 24), val_fraction=0.2, **options))
    scenes = [{name.partition("-")[0] for name in split.names} for split in dataset.splits.values()]
    assert len(set.union(*scenes)) == sum(map(len, scenes))
    assert len(dataset.val) >= 9
    assert sum(map(len, dataset.splits.values())) == 120 or len(dataset.train) == 18
    assert "are copies" not in dataset.leaks() and "training images repeat another" in dataset.leaks()


def test_dropping_keeps_one_of_each_repeat_and_no_image_with_two_labels(thrice):
    shutil.copy(thrice / "a/0-48.png", thrice / "b/x.png")
    dataset = load_source(thrice, DataOptions(size=(24, 24), val_fraction=0, drop_duplicates=True))
    assert sorted(int(name[2:].partition("-")[0]) for name in dataset.train.names) == list(range(1, 40))


def test_a_run_of_format_1_keeps_its_split(thrice):
    run = capsulate.train(thrice, as_is=True, size=22, report=False, **QUICK | {"epochs": 1})
    recipe = run.path / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("as_is = true", ""))
    again = capsulate.train(recipe=recipe, report=False)
    assert (again.path / "validation.csv").read_text() == (run.path / "validation.csv").read_text()
    assert again.metrics["duplicates"]["val"] > 0


@pytest.fixture
def leaky(root):
    class_folders(root / "training", 10)
    class_folders(root / "validation", 2)
    for name in CLASSES:
        (root / "testing" / name).mkdir(parents=True)
        for number in range(3):
            shutil.copy(root / "training" / name / f"{number}.png", root / "testing" / name)
    return root


def test_data_and_train_both_say_so_and_list_every_pair(leaky, command):
    told = "All 9 test images are copies of training images"
    assert told in command("data", leaky).out
    assert told in command("train", leaky, "--out", "run", "--no-report", *as_flags(QUICK | {"epochs": 1})).err
    pairs = {(f"training/{name}/{n}.png", f"testing/{name}/{n}.png") for name in CLASSES for n in range(3)}
    for file in "photos-duplicates.csv", "run/duplicates.csv":
        assert {(row["image"], row["copy"]) for row in csv.DictReader(Path(file).read_text().splitlines())} == pairs
    clean = load_source(leaky, DataOptions(drop_duplicates=True))
    assert (len(clean.train), len(clean.test), clean.leaks()) == (21, 9, "9 duplicates are left out of training.")


def test_the_report_gives_the_accuracy_without_them(leaky):
    for name, wrong in zip(CLASSES, ("moss", "moss", "fern"), strict=True):
        shutil.move(class_folders(Path("new"), 1) / name / "0.png", leaky / "testing" / wrong / f"{name}.png")
    run = capsulate.train(leaky, **QUICK | {"epochs": 8})
    fresh = [path for path in (leaky / "testing").rglob("*.png") if not path.stem.isdigit()]
    right = [each.label == Path(each.path).parent.name for each in capsulate.load(run).predict(fresh)]
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics["test_accuracy_without_duplicates"] == pytest.approx(torch.tensor(right).double().mean())
    assert metrics["test_accuracy"] > metrics["test_accuracy_without_duplicates"]
    page = (run.path / "report.html").read_text()
    assert "9 of the 12 test images are copies" in page
    assert f"without duplicates</dt><dd>{np.mean(right):.2%}" in page
