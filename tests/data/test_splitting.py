import numpy as np
import pytest
from sources import load_source

from capsulate.data import DataOptions, summarize
from capsulate.errors import CapsulateError


@pytest.fixture
def load(tmp_path):
    labels = np.repeat([0, 1, 2], [3000, 1000, 2])
    images = np.zeros((len(labels), 5, 5), np.uint8)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=images[:500], y_test=labels[:500])
    return lambda **options: load_source(tmp_path / "a.npz", DataOptions(**options))


def test_validation_is_stratified_seeded_and_apart(load):
    dataset = load(val_fraction=0.2)
    assert summarize(dataset).counts == {"train": (2400, 800, 1), "val": (600, 200, 1), "test": (500, 0, 0)}
    assert not set(dataset.train.names) & set(dataset.val.names)
    assert dataset.val.names == load(val_fraction=0.2).val.names != load(val_fraction=0.2, seed=1).val.names


def test_a_limit_keeps_proportions_every_class_and_the_test_split(load):
    whole, limited = load(), load(limit=101)
    assert summarize(limited).counts["train"] == (75, 25, 1)
    assert (len(limited.val), len(limited.test)) == (200, 500)
    assert set(limited.train.names) < set(whole.train.names)
    assert set(limited.val.names) < set(whole.val.names)
    assert load(limit=10**6).fingerprint() == whole.fingerprint()


def test_per_class(load):
    assert summarize(load(per_class=7)).counts["train"] == (7, 7, 1)
    assert summarize(load(per_class=7, limit=9)).counts["train"] == (4, 4, 1)


def test_a_limit_below_the_classes_is_refused(load):
    with pytest.raises(CapsulateError, match="at least 3"):
        load(limit=2)


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_on_one_side_and_every_class_trains(root, write, seed):
    write(*(f"{c}/patient{p}_{v}.png" for c in "ab" for p in range(10) for v in range(2)), "rare/patient3_0.png")
    dataset = load_source(root, DataOptions(group=r"patient(\d+)", val_fraction=0.3, seed=seed))
    train, val = ({name[-7] for name in split.names} for split in (dataset.train, dataset.val))
    assert (len(val), train & val, dataset.classes) == (3, set(), ("a", "b", "rare"))


def test_one_group_leaves_no_validation(root, fill, capsys):
    fill({"a": 3, "b": 3})
    assert load_source(root, DataOptions(group="(png)")).val is None
    assert "no validation split" in capsys.readouterr().err


def test_groups_that_cross_given_splits_are_reported(root, fill, capsys):
    fill({"train/a": 3, "train/b": 3, "val/a": 2})
    assert len(load_source(root, DataOptions(group=r"(\d)\.png")).val) == 2
    assert "train and val splits share 2 of the groups" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        (".", {"val_fraction": 0.3}, "own validation split"),
        ("train", {"group": "(.)", "val_fraction": 0}, "no effect"),
        ("train", {"group": "("}, "no regular expression"),
        ("train", {"group": "(a)/"}, "finds nothing in b/0.png"),
    ],
)
def test_options_that_cannot_act_are_refused(root, fill, folder, options, cause):
    fill({"train/a": 2, "train/b": 2, "val/a": 1})
    with pytest.raises(CapsulateError, match=cause):
        load_source(root / folder, DataOptions(**options))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", (0, 4)),
        ("size", 40),
        ("color", "red"),
        ("fit", "squeeze"),
        ("margin", -1),
        ("val_fraction", 1),
        ("val_fraction", float("nan")),
        ("limit", 0),
        ("per_class", 2.5),
        ("seed", -1),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(CapsulateError, match=name):
        DataOptions(**{name: value})
