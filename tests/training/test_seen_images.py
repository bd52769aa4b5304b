"""A model knows the images that it was trained on, so neither `--from` nor `evaluate` scores it on them."""

import json
import shutil
from pathlib import Path

import pytest
from toys import QUICK, interrupt_after, planned, write_photos

import capsulate
from capsulate import CapsulateError

SETTINGS = QUICK | {"epochs": 1, "report": False, "val_fraction": 0.25}
AGAIN = {"epochs": 1, "report": False, "val_fraction": 0.25}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run on two classes of a folder without splits, to which a third class was added afterwards."""
    root = tmp_path_factory.mktemp("seen")
    folder = write_photos(root, counts=[("all", 16)]) / "all"
    (folder / "cat").rename(root / "cat")
    run = capsulate.train(folder, out=root / "run", **SETTINGS)
    (root / "cat").rename(folder / "cat")
    return run, folder


def names(run, split):
    manifest = run.manifest()
    return {manifest.names[index] for index in manifest.indices(split)}


@pytest.mark.parametrize("changes", [{}, {"seed": 5}, {"size": 26}])
def test_the_earlier_split_carries_over_to_a_run_with_a_new_class(first, changes):
    run, folder = first
    dataset = planned(folder, start_from=run, val_fraction=0.25, **changes).dataset
    validated = set(dataset.val.names)
    assert {name for name in validated if not name.startswith("cat/")} == names(run, "val")
    assert sum(name.startswith("cat/") for name in validated) == 4
    assert len(dataset.train) + len(dataset.val) == 48


def test_under_a_limit_known_images_leave_validation_and_the_limit_stands(first):
    run, folder = first
    dataset = planned(folder, start_from=run, val_fraction=0.25, seed=5, per_class=3).dataset
    assert (len(dataset.train), set(dataset.val.names) & names(run, "train")) == (9, set())


def test_a_resumed_run_and_its_own_successor_still_know_the_first_models_images(first, monkeypatch):
    run, folder = first
    only_cats_and_owls = shutil.copytree(folder, "some", ignore=shutil.ignore_patterns("dog"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 0)
        capsulate.train(only_cats_and_owls, start_from=run, out="second", **AGAIN)
    second = capsulate.resume("second", report=False)
    validated = planned(folder, start_from=second, val_fraction=0.25, seed=7).dataset.val.names
    assert set(validated) & (names(run, "train") | names(second, "train")) == set()


def test_a_given_split_that_the_start_was_trained_on_gets_a_warning_and_a_second_figure(first, capsys):
    run, folder = first
    shutil.copytree(folder, "given/train", ignore=shutil.ignore_patterns("?.png"))
    shutil.copytree(folder, "given/test", ignore=shutil.ignore_patterns("??.png"))
    known = {f"test/{name}" for name in names(run, "train")}
    second = capsulate.train("given", start_from=run, **AGAIN)
    predictions = second.evaluation("test").predictions
    is_new = [name not in known for name in predictions.names]
    assert f"trained on {is_new.count(False)} of the 10 test images" in capsys.readouterr().err
    assert second.metrics["test_accuracy_without_duplicates"] == predictions.correct[is_new].mean()


def test_the_grouping_carries_over_where_it_fits(photos):
    folder = write_photos(Path("photos"), counts=[("all", 16)]) / "all"
    run = capsulate.train(folder, group=r"(\d)\.png", **SETTINGS)
    assert planned(folder, start_from=run).recipe.group == r"(\d)\.png"
    assert planned(folder, start_from=run, group="none").recipe.group == "none"
    assert planned(write_photos(Path("other"), suffix="bmp"), start_from=run).recipe.group is None


def test_evaluate_leaves_out_the_training_images_whatever_they_are_called(first, command):
    run, folder = first
    renamed = shutil.copytree(folder, Path("renamed"), ignore=shutil.ignore_patterns("cat"))
    for file in list(renamed.rglob("*.png")):
        file.rename(file.with_name(f"new-{file.name}"))
    status, out, err = command("evaluate", run.path, renamed, "--json")
    result = json.loads(out)
    assert (status, result["images"], result["accuracy"]) == (0, 8, run.metrics["val_accuracy"])
    assert "Left out 24 of 32 images" in err
    for flags in ["--include-training"], ["--split", "train"]:
        assert json.loads(command("evaluate", run.path, renamed, "--json", *flags).out)["images"] == 32


def test_two_models_are_compared_on_images_that_neither_was_trained_on(first, command):
    run, folder = first
    two_classes = shutil.copytree(folder, Path("two"), ignore=shutil.ignore_patterns("cat"))
    other = capsulate.train(two_classes, **SETTINGS | {"seed": 1, "val_fraction": 0.5, "size": 24})
    unseen = names(run, "val") & names(other, "val")
    result = json.loads(command("evaluate", run.path, two_classes, "--against", other.path, "--json").out)
    assert result["images"] == capsulate.load(run, other).evaluate(two_classes).images == len(unseen) < 8


def test_only_training_images_are_refused_and_a_saved_copy_knows_them_too(first):
    run, folder = first
    files = sorted(names(run, "train"))
    capsulate.load(run).save("copy.safetensors")
    with pytest.raises(CapsulateError, match=r"All 24 .* --include-training"):
        capsulate.load("copy.safetensors").evaluate(([folder / file for file in files], [file[:3] for file in files]))
