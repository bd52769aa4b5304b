import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import CLASSES, class_folders
from PIL import Image
from scenes import part, save, scene
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_sample_images
from sources import load_source
from toys import QUICK, as_flags

import capsulate
from capsulate.data import DataOptions
from capsulate.data.near_duplicates import components, find_matches
from capsulate.data.neighbours import close_pairs


def named_sets(dataset):
    return {frozenset(copy.name for copy in copies) for copies in dataset.duplicates.sets}


def copies_among(images, labels=None):
    """Return the sets of copies among [N, C, H, W], numbered in the order in which they first appear."""
    labels = np.zeros(len(images), int) if labels is None else np.asarray(labels)
    copies = find_matches(images, np.arange(len(images)), labels, lambda index, side: images[index]).copies.tolist()
    return [list(dict.fromkeys(copies)).index(number) for number in copies]


@pytest.mark.parametrize("size", [28, 100])
def test_resized_and_recompressed_copies_are_found_and_similar_images_are_not(root, size):
    for seed in range(12):
        original = scene(seed)
        save(original, root / f"train/{'ab'[seed % 2]}/{seed}.png")
        save(original.resize((70 + 15 * seed,) * 2), root / f"test/a/{seed}.jpg", quality=45 + 4 * seed)
        spotted = np.array(original)
        spotted[40:47, 40:47] ^= 128
        similar = original.rotate(4), original.point(lambda level: 0.9 * level), Image.fromarray(spotted)
        for number, picture in enumerate([*similar, Image.fromarray(np.asarray(original)[..., ::-1])]):
            save(picture, root / f"test/b/{seed}-{number}.png")
    dataset = load_source(root, DataOptions(size=(size, size), val_fraction=0))
    assert named_sets(dataset) == {frozenset([f"train/{'ab'[n % 2]}/{n}.png", f"test/a/{n}.jpg"]) for n in range(12)}
    assert "12 of the 60 test images" in dataset.leaks()
    assert "12 images have a duplicate under another label" in dataset.leaks()


def test_images_without_coarse_detail_are_copies_only_if_equal():
    stripes = np.tile(np.uint8([0, 200]), (64, 32))
    images = np.stack([stripes, stripes.T, stripes, stripes * 0, stripes * 0 + 1, stripes * 0])[:, None]
    assert copies_among(images) == [0, 1, 0, 2, 3, 2]


@pytest.mark.parametrize("size", [(44, 44), (32, 48)])
def test_mirrored_and_turned_copies_of_photographs_are_found(root, size):
    temple, flower = map(Image.fromarray, load_sample_images().images)
    expected = set()
    for number, turn in enumerate(Image.Transpose):
        for label, photograph in ("temple", temple), ("flower", flower):
            original = photograph.crop((120 + 30 * number, 130, 280 + 30 * number, 250))
            turned = original.transpose(turn)
            names = f"train/{label}/{number}.png", f"test/{label}/other-{number}.jpg"
            save(original, root / names[0])
            save(turned.resize([side * (5 + number) // 8 for side in turned.size]), root / names[1], quality=60)
            expected.add(frozenset(names))
    dataset = load_source(root, DataOptions(size=size, val_fraction=0))
    assert named_sets(dataset) == expected
    assert "All 14 test images are copies of training images" in dataset.leaks()


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
def test_a_turned_image_is_a_copy_only_under_the_same_label(channels):
    left = np.stack([np.asarray(scene(seed, 32))[..., 0] for seed in range(channels)])
    images = np.stack([left, left[..., ::-1], np.rot90(left, axes=(1, 2)), left])
    assert copies_among(images, [0, 1, 0, 2]) == [0, 1, 0, 0]


def test_deep_frames_are_copies_when_mirrored_but_not_at_another_level(root):
    for seed in range(6):
        frame = 29000 + np.asarray(scene(seed, 64))[..., 0].astype(np.uint16)
        save(Image.fromarray(frame), root / f"cold/{seed}.png")
        save(Image.fromarray(frame + 300), root / f"warm/{seed}.png")
    save(Image.fromarray(frame[::-1]).resize((80, 80)), root / "cold/mirrored.png")
    assert named_sets(load_source(root)) == {frozenset(["cold/5.png", "cold/mirrored.png"])}


def test_small_symmetric_pictures_are_no_copies_of_each_other():
    dataset = load_source("sample")
    assert dataset.duplicates.sets == ()
    assert dataset.fingerprint() == load_source("sample", DataOptions(read_as_format=2)).fingerprint()


@pytest.mark.parametrize("count", [8, 44])
@pytest.mark.parametrize(("suffix", "size"), [("png", 128), ("jpg", 32)])
def test_parts_under_a_fixed_camera_are_no_copies_but_a_true_one_is_found(root, count, suffix, size):
    for number in range(count):
        save(part(number, cracked=number % 2), root / ("sound", "cracked")[number % 2] / f"{number}.{suffix}")
    with Image.open(root / f"sound/0.{suffix}") as original:
        save(original.transpose(Image.Transpose.FLIP_TOP_BOTTOM), root / "sound/again.png")
    dataset = load_source(root, DataOptions(size=(size, size)))
    assert named_sets(dataset) == {frozenset([f"sound/0.{suffix}", "sound/again.png"])}
    assert set(dataset.val.labels.tolist()) == set(dataset.train.labels.tolist()) == {0, 1}


def test_a_crack_that_the_network_cannot_see_still_tells_two_parts_apart(root):
    sound = np.array(scene(0, 600))
    cracked = sound.copy()
    cracked[200:260, 300] //= 2
    save(Image.fromarray(sound), root / "sound/0.png")
    save(Image.fromarray(sound), root / "sound/1.jpg", quality=90)
    save(Image.fromarray(cracked), root / "cracked/0.png")
    dataset = load_source(root, DataOptions(size=(28, 28), val_fraction=0))
    assert named_sets(dataset) == {frozenset(["sound/0.png", "sound/1.jpg"])}


def test_only_images_with_a_lookalike_are_read_again_and_no_crowd_is():
    scenes = [np.asarray(scene(seed, 128).convert("L")) for seed in range(30)]
    images = np.stack([*scenes, scenes[7][::-1], *(np.asarray(part(seed)) for seed in range(150))])[:, None]
    read = []

    def read_original(index, side):
        read.append(index)
        return images[index]

    matches = find_matches(images, np.arange(len(images)), np.zeros(len(images), int), read_original)
    assert sorted(read) == [7, 30]
    assert len(set(matches.copies)) == len(images) - 1
    assert len(set(matches.lookalikes[31:])) == 1


@pytest.mark.parametrize("pairs", [0, 40, 150, 400])
def test_components_are_numbered_as_by_scipy(pairs):
    first, second = np.random.default_rng(pairs).integers(0, 300, (2, pairs))
    links = coo_array((np.ones(pairs), (first, second)), (300, 300))
    assert components(300, first, second).tolist() == connected_components(links, directed=False)[1].tolist()


def test_close_pairs_are_those_of_an_exhaustive_search():
    random = np.random.default_rng(0)
    points = random.normal(0, 30, (1500, 64))
    points = np.concatenate([points, points[:300] + random.normal(0, 0.5, (300, 64))]).astype(np.float32)
    expected = np.argwhere(np.triu(squareform(pdist(points)) <= 20, 1)).tolist()
    pairs = close_pairs(points, 20)
    assert len(expected) == 300
    assert sorted(np.stack([pairs.first, pairs.second], 1).tolist()) == expected


@pytest.fixture
def thrice(root):
    """Every scene three times over, without splits."""
    for seed in range(40):
        for side in 48, 60, 72:
            picture = scene(seed).resize((side, side)).rotate(90 if side == 72 else 0)
            save(picture, root / f"{'ab'[seed % 2]}/{seed}-{side}.png")
    return root


@pytest.mark.parametrize(
    "options", [{}, {"seed": 1}, {"as_is": True}, {"per_class": 9}, {"folds": 3, "fold": 2}, {"group": r"/(\d)"}]
)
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


@pytest.mark.parametrize("options", [{"group": "None"}, {"as_is": True, "read_as_format": 2}])
def test_without_grouping_copies_are_parted_and_reported(thrice, options, capsys):
    dataset = load_source(thrice, DataOptions(size=(24, 24), **options))
    assert "copies of training images" in dataset.leaks()
    assert "grouped" not in capsys.readouterr().err


def test_earlier_formats_find_no_turned_copy(thrice):
    dataset = load_source(thrice, DataOptions(size=(24, 24), read_as_format=2))
    assert named_sets(dataset) == {frozenset(f"{'ab'[n % 2]}/{n}-{side}.png" for side in (48, 60)) for n in range(40)}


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
    right = [answer.label == Path(answer.path).parent.name for answer in capsulate.load(run).predict(fresh)]
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics["test_accuracy_without_duplicates"] == pytest.approx(torch.tensor(right).double().mean())
    assert metrics["test_accuracy"] > metrics["test_accuracy_without_duplicates"]
    page = (run.path / "report.html").read_text()
    assert "9 of the 12 test images are copies" in page
    assert f"without leaked images</dt><dd>{np.mean(right):.2%}" in page
