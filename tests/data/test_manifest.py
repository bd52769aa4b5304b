"""Scanning once, and storing and reopening what was found."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import class_folders, image
from PIL import Image

from capsulate.data import (
    DataOptions,
    LeftOut,
    announce,
    changed_tables,
    describe_leaks,
    load_dataset,
    load_splits,
    read_manifest,
    scan,
    survey,
    write_manifest,
)
from capsulate.errors import CapsulateError

LABELS = ["a", "b"] * 10


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def settle(data, run, **options):
    options = DataOptions(**options)
    dataset = load_dataset(scan(data, options), options)
    write_manifest(dataset.manifest, run)
    return dataset


def reopen(run, data=None):
    """Load with another seed, which must not matter."""
    return load_dataset(read_manifest(run, data), DataOptions(seed=99))


def contents(dataset):
    return dataset.fingerprint(), [split.names for split in dataset.splits.values()], dataset.leaks()


def test_scanning_and_loading_print_nothing_and_warnings_of_one_kind_are_counted(root, fill, write, capsys):
    fill({"a": 3, "b": 3})
    write("stray.png")
    for number in range(20):
        (root / "a" / f"broken{number}.png").touch()
    manifest = scan(root)
    dataset = load_dataset(manifest, DataOptions(val_fraction=0))
    assert (len(manifest.skipped), len(dataset.skipped), capsys.readouterr().err) == (1, 21, "")
    announce(manifest.notices + dataset.notices)
    stray, broken = capsys.readouterr().err.splitlines()
    assert "stray.png" in stray
    assert "broken0.png" in broken
    assert "19 more" in broken


@pytest.mark.parametrize("options", [{}, {"limit": 9}, {"folds": 3, "fold": 2}, {"drop_duplicates": True}])
def test_a_settled_manifest_gives_the_same_images_after_the_folder_has_grown_and_moved(root, run, options):
    class_folders(root, 8)
    shutil.copy(root / "fern/0.png", root / "moss/copy.png")
    (root / "reed/broken.png").touch()
    dataset = settle(root, run, **options)
    assert len(dataset.manifest) == 26
    image(root / "fern/00.png", 0)
    assert contents(reopen(run)) == contents(dataset)
    moved = root.rename(root.with_name("moved"))
    with pytest.raises(CapsulateError, match=r"no longer at .*--data"):
        read_manifest(run)
    assert contents(reopen(run, moved)) == contents(dataset)


def test_a_settled_manifest_says_why_an_image_is_left_out(root, run):
    class_folders(root / "train", 3)
    shutil.copy(root / "train/fern/0.png", root / "train/fern/copy.png")
    (root / "train/reed/broken.png").touch()
    image(root / "test/oak/0.png", 3)
    dataset = settle(root, run, val_fraction=0, drop_duplicates=True)
    manifest = read_manifest(run)
    assert {name: why for name, why in zip(manifest.names, manifest.left_out, strict=True) if why} == {
        "train/fern/copy.png": LeftOut.DUPLICATE,
        "train/reed/broken.png": LeftOut.UNREADABLE,
        "test/oak/0.png": LeftOut.UNKNOWN_CLASS,
    }
    assert describe_leaks(manifest) == dataset.leaks() == "1 duplicates are left out of training."


def test_a_lost_file_is_named_and_other_splits_still_load(root, run):
    dataset = settle(class_folders(root, 8), run)
    (root / dataset.train.names[3]).unlink()
    with pytest.raises(CapsulateError, match=f"lost 1 of this run's images, such as .*{dataset.train.names[3]}"):
        reopen(run)
    splits = load_splits(read_manifest(run), ("val", "test"))
    assert list(splits) == ["val"]
    assert torch.equal(splits["val"].images, dataset.val.images)


def test_every_fold_is_drawn_from_the_stored_list(root, run):
    write_manifest(scan(class_folders(root, 6)), run)
    tested = []
    for fold in (1, 2, 3):
        tested += load_dataset(read_manifest(run), DataOptions(folds=3, fold=fold)).test.names
        image(root / "fern" / f"0{fold}.png", 0)
    assert sorted(tested) == sorted(f"{name}/{number}.png" for name in ("fern", "moss", "reed") for number in range(6))


def test_a_changed_table_is_noticed_and_changes_no_label(root, run, write):
    write(*(f"images/{number}.png" for number in range(20)))
    (root / "tables").mkdir()
    table = root / "tables/labels.csv"
    table.write_text("path,label\n" + "".join(f"{number}.png,{label}\n" for number, label in enumerate(LABELS)))
    dataset = settle(table, run)
    table = root.rename(root.with_name("moved")) / "tables/labels.csv"
    assert changed_tables(read_manifest(run, table)) == []
    table.write_text(table.read_text().replace("0.png,a", "0.png,b"))
    assert changed_tables(read_manifest(run, table)) == [table]
    assert contents(reopen(run, table)) == contents(dataset)


def test_arrays_in_a_file_are_picked_by_name(tmp_path, run, noise):
    images = noise(30, 8, 8)
    np.savez(tmp_path / "a.npz", images[:20], LABELS)
    dataset = settle(tmp_path / "a.npz", run)
    np.savez(tmp_path / "a.npz", images, LABELS + LABELS[:10])
    assert contents(reopen(run)) == contents(dataset)
    np.savez(tmp_path / "a.npz", images[:10], LABELS[:10])
    with pytest.raises(CapsulateError, match="lost 10 of"):
        reopen(run)


@pytest.mark.parametrize("kind", ["array", "uneven", "paths"])
def test_data_in_memory_reopens_from_the_copy_or_from_memory(root, run, noise, write, kind):
    images = {
        "array": noise(20, 8, 8),
        "uneven": [Image.fromarray(noise(8 + number, 9, 3)) for number in range(20)],
        "paths": [root / name for name in write(*(f"{number}.png" for number in range(20)))],
    }[kind]
    dataset = load_dataset(scan((images, LABELS)), DataOptions())
    write_manifest(dataset.manifest, run, shared=run.parent)
    assert [path.name for path in run.iterdir()] == ["manifest.json"]
    assert contents(reopen(run)) == contents(reopen(run, (images, LABELS))) == contents(dataset)
    assert contents(load_dataset(scan(run.parent / "given-data"), DataOptions())) == contents(dataset)


def test_a_torch_dataset_is_read_once(run, noise):
    reads = []

    class Counting(torch.utils.data.Dataset):
        def __len__(self):
            return len(LABELS)

        def __getitem__(self, index):
            reads.append(index)
            return noise(8 + index, 8), LABELS[index]

    settle(Counting(), run)
    assert reads == list(range(20))


@pytest.mark.parametrize(
    ("labels", "classes", "rows"),
    [
        ([[0, 1], [1, 1], [1, 0]], ("0", "1"), [[0, 1], [1, 1], [1, 0]]),
        ([["red fox"], ["a|b"], ["red fox"]], ("a|b", "red fox"), [[0, 1], [1, 0], [0, 1]]),
        ([["red fox", "owl"], [], ["owl"]], ("owl", "red fox"), [[1, 1], [0, 0], [1, 0]]),
    ],
)
def test_several_labels_of_paths_stay_as_they_were_given(root, write, labels, classes, rows):
    paths = [root / name for name in write("0.png", "1.png", "2.png")]
    options = DataOptions(multi_label=True, val_fraction=0)
    dataset = load_dataset(scan((paths, labels), options), options)
    assert (dataset.classes, dataset.train.labels.tolist()) == (classes, rows)


@pytest.mark.parametrize("wrong", [None, 7, "x", [[]], {}, {"values": [[3]], "codes": [5]}])
def test_json_of_the_wrong_shape_gets_one_message(root, run, wrong):
    settle(class_folders(root, 3), run)
    file = run / "manifest.json"
    content = json.loads(file.read_text())
    for key in ("names", "files", "places", "labels", "splits", "left_out", "groups", "classes", "skipped", "is_named"):
        file.write_text(json.dumps(content | {key: wrong}))
        with pytest.raises(CapsulateError, match=r"manifest\.json is no manifest: .* Restore it"):
            read_manifest(run)


@pytest.mark.parametrize("options", [{}, {"limit": 12}, {"per_class": 2}, {"folds": 5}, {"folds": 5, "limit": 9}])
def test_the_survey_counts_the_images_that_will_train(root, options):
    manifest = scan(class_folders(root, 10))
    facts = survey(manifest, DataOptions(**options))
    dataset = load_dataset(manifest, DataOptions(**options, fold=2 if "folds" in options else None))
    assert facts.training_images == len(dataset.train)
    assert (facts.side, facts.channels) == (Image.open(root / "fern/0.png").width, 3)


def test_a_name_means_the_dataset_even_beside_a_folder_of_that_name(mnist):
    Path("multimnist").mkdir()
    manifest = scan("multimnist")
    assert (manifest.source, manifest.is_named, manifest.is_multilabel) == ("multimnist", True, True)
    assert "./multimnist" in manifest.notices[0].text
