import numpy as np
import pytest
from scenes import part, save, scene
from sources import load_source

from capsulate.data import DataOptions, summarize
from capsulate.data.draws import draw_units_of_all_strata, spread_over_folds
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


def test_groups_that_cross_given_splits_are_reported(root, fill):
    fill({"train/a": 3, "train/b": 3, "val/a": 2})
    dataset = load_source(root, DataOptions(group=r"(\d)\.png"))
    assert len(dataset.val) == 2
    assert "All 2 validation images share their group with training images" in dataset.leaks()


@pytest.mark.parametrize("seed", range(4))
def test_the_split_is_drawn_as_if_unreadable_files_were_not_there(root, fill, seed):
    fill({"a": 12, "b": 1, "c": 2})
    expected = load_source(root, DataOptions(seed=seed))
    for name in "a/3x.png", "b/1.png", "c/2.png", "c/3.png":
        (root / name).write_bytes(b"no image")
    dataset = load_source(root, DataOptions(seed=seed))
    assert (dataset.train.names, dataset.val.names) == (expected.train.names, expected.val.names)
    assert summarize(dataset).counts == {"train": (11, 1, 1), "val": (1, 0, 1)}
    assert len(dataset.skipped) == 4


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{"per_class": 1}, {"limit": 2}])
def test_a_limit_finds_the_one_readable_file_of_a_class(root, fill, seed, options):
    fill({"a": 6, "b": 1})
    for number in range(1, 5):
        (root / f"b/{number}.png").write_bytes(b"no image")
    dataset = load_source(root, DataOptions(seed=seed, **options))
    assert summarize(dataset).counts["train"] == (1, 1)


@pytest.mark.parametrize("noise", [0, 0.5, 3])
@pytest.mark.parametrize("options", [{}, {"per_class": 5}, *({"folds": 3, "fold": fold} for fold in (1, 2, 3))])
def test_good_parts_that_all_look_alike_are_in_every_split(root, noise, options):
    for number in range(12):
        save(part(number, noise=noise), root / f"good/{number}.png")
        save(scene(number, 32), root / f"bad/{number}.png")
    dataset = load_source(root, DataOptions(size=(32, 32), **options))
    assert dataset.val is not None
    assert all(min(counts) > 0 for counts in summarize(dataset).counts.values())


def test_a_class_of_one_patient_trains_and_the_others_still_validate(root, write, capsys):
    write(*(f"{label}/patient{label}{number}_{shot}.png" for label in "ab" for number in range(4) for shot in range(2)))
    write(*(f"c/patientc0_{shot}.png" for shot in range(5)))
    assert summarize(load_source(root)).counts == {"train": (6, 6, 5), "val": (2, 2, 0)}
    assert "Validation has no image of 'c'" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_units_of_several_classes_leave_no_class_out_of_validation(seed):
    strata, units = list("abbcac"), [1, 1, 2, 2, 3, 4]
    taken = draw_units_of_all_strata(strata, units, 0.4, np.random.default_rng(seed))
    assert set(np.array(strata)[taken]) == set(np.array(strata)[~taken]) == set("abc")


def test_a_class_of_several_units_is_never_all_in_one_fold():
    strata, units = np.array([0, 0, 0, 0, 1, 1, 2]), np.array([0, 1, 2, 3, 0, 1, 1])
    folds = spread_over_folds(strata, units, np.array([0, 0, 1, 2, 0, 0, 0]))
    assert folds[4] != folds[5]
    assert len(set(zip(units, folds, strict=True))) == 4
    assert set(folds) == {0, 1, 2}


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        (".", {"val_fraction": 0.3}, "own validation split"),
        ("train", {"group": "(.)", "val_fraction": 0, "cross_fit": 0}, "no effect"),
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
