import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from sources import load_source

from capsulate.data import DataOptions, Preprocessing, contact_sheet, load_split, summarize
from capsulate.errors import CapsulateError

ALL = DataOptions(val_fraction=0)


def test_pixels_labels_and_names_stay_together_around_a_broken_file(root, fill, labels_of, capsys):
    greys = fill({"cat": 10, "dog/indoors": 10})
    (root / "cat" / "3b.png").write_bytes((root / "cat" / "0.png").read_bytes()[:45])
    dataset = load_source(root, DataOptions())
    assert (dataset.name, dataset.source, dataset.test) == ("photos", str(root), None)
    assert sorted(dataset.train.names + dataset.val.names) == sorted(greys)
    for split in (dataset.train, dataset.val):
        assert split.images[:, 0, 0, 0].tolist() == [greys[name] for name in split.names]
        assert labels_of(dataset.classes, split) == {name: name[:3] for name in split.names}
    assert [skipped.name for skipped in dataset.skipped] == [str(root / "cat" / "3b.png")]
    assert str(root / "cat" / "3b.png") in capsys.readouterr().err


def test_junk_is_no_data(root, write, capsys):
    write("a/1.JPG", "a/2.jpeg", "b/1.png", "b/2.TIF")
    write(".ipynb_checkpoints/1.png", "__MACOSX/a/1.png", "a/._1.jpg", "b/.ipynb_checkpoints/1.png")
    (root / "a" / "Thumbs.db").touch()
    dataset = load_source(root, ALL)
    assert dataset.classes == ("a", "b")
    assert dataset.train.names == ("a/1.JPG", "a/2.jpeg", "b/1.png", "b/2.TIF")
    assert capsys.readouterr().err == ""


def test_classes_are_in_natural_order_and_keep_awkward_names(root, fill):
    classes = ("2", "10", "=SUM(A1)", "[red]x", "a, b", "Bär", "train")
    fill(dict.fromkeys(reversed(classes), 2))
    dataset = load_source(root, ALL)
    assert dataset.classes == classes
    assert contact_sheet(dataset).height > 7 * 90


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("Training", "VALIDATION", "Testing"),
        ("export/training_set", "export/valid", "export/test-set"),
        ("seg_train/seg_train", "dev", "seg_test/seg_test"),
    ],
)
def test_split_folders_in_the_usual_spellings(root, fill, folders):
    fill({f"{folder}/{name}": count for folder, count in zip(folders, (3, 2, 1), strict=True) for name in "ab"})
    assert summarize(load_source(root, DataOptions())).counts == {"train": (3, 3), "val": (2, 2), "test": (1, 1)}


def test_labels_go_by_name_across_splits(root, fill, labels_of, capsys):
    fill({"train/ant": 2, "train/bee": 2, "train/caf\xe9": 2, "test/BEE": 1, "test/cafe\u0301": 1, "test/ape": 1})
    dataset = load_source(root, ALL)
    assert list(labels_of(dataset.classes, dataset.test).values()) == ["bee", "caf\xe9"]
    assert "lacks the class 'ape'" in capsys.readouterr().err


def test_empty_and_tiny_classes_and_stray_images_are_named(root, fill, write, capsys):
    fill({"full": 5, "single": 1})
    write("stray.png")
    (root / "void").mkdir()
    (root / "loop").symlink_to(root)
    dataset = load_source(root, DataOptions())
    assert dataset.classes == ("full", "single")
    assert summarize(dataset).counts == {"train": (4, 1), "val": (1, 0)}
    warnings = capsys.readouterr().err
    for text in ("'void' has no", "'single' has only one", str(root / "stray.png")):
        assert text in warnings


def test_an_unlabelled_test_folder_gets_one_warning(root, fill, capsys):
    fill({"train/a": 2, "train/b": 2, "test": 12})
    assert load_source(root, ALL).test is None
    assert re.fullmatch(r"warning: .*12 images lie in no class folder.\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ((), "no images in class folders"),
        ((".",), "no images in class folders"),
        (("a",), "at least two classes"),
        (("train", "test"), "no class folders"),
        (("test/a", "test/b"), "no training images"),
        (("train/a", "val/a", "validation/a"), "Keep one"),
        (("train/steam", "car/taxi"), "could be a split"),
    ],
)
def test_unusable_layouts_name_their_cause(root, fill, folders, cause):
    fill(dict.fromkeys(folders, 2))
    with pytest.raises(CapsulateError, match=cause):
        load_source(root, DataOptions())


@pytest.mark.parametrize(("name", "cause"), [("fashion", "fashion-mnist"), ("", "no file"), (__file__, "kind")])
def test_unknown_sources_are_refused(name, cause):
    with pytest.raises(CapsulateError, match=cause):
        load_source(name, DataOptions())


def test_a_folder_named_like_a_dataset_is_reached_by_its_path(root, fill, monkeypatch):
    fill({"sample/a": 2, "sample/b": 2})
    monkeypatch.chdir(root)
    assert load_source("./sample", ALL).classes == load_source(Path("sample"), ALL).classes == ("a", "b")


def test_one_colour_file_among_grey_ones_makes_the_data_colour(root, fill):
    greys = fill({"a": 2, "b": 2})
    Image.new("RGB", (8, 8), (9, 9, 9)).save(root / "b" / "2.png")
    assert load_source(root, ALL).train.images.shape == (5, 1, 8, 8)
    assert load_source(root, DataOptions(color="rgb")).preprocessing.channels == 3
    Image.new("RGB", (8, 8), (9, 90, 200)).save(root / "b" / "2.png")
    images = load_source(root, ALL).train.images
    assert images[[0, 4], :, 0, 0].tolist() == [[greys["a/0.png"]] * 3, [9, 90, 200]]
    assert load_source(root, DataOptions(color="grey")).preprocessing.channels == 1


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ([(30, 20), (30, 20)], {}, (20, 30)),
        ([(30, 20), (30, 20)], {"min_side": 24}, (24, 36)),
        ([(30, 20), (30, 20)], {"size": (5, 7), "min_side": 24}, (5, 7)),
        ([(30, 30), (21, 20)], {}, (44, 44)),
        ([(400, 100), (400, 100)], {}, (24, 88)),
        ([(400, 300), (300, 400)], {}, (44, 44)),
    ],
)
def test_automatic_size_suits_the_images_and_crops_nothing(root, fill, sizes, options, expected):
    for name, size in zip("ab", sizes, strict=True):
        fill({name: 2}, size=size)
    dataset = load_source(root, DataOptions(size=options.get("size")), options.get("min_side", 1))
    assert dataset.preprocessing == Preprocessing(*expected, 1, "stretch", 0)


def test_automatic_size_is_upright(root):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in "ab":
        (root / name).mkdir()
        Image.new("L", (30, 20)).save(root / name / "0.jpg", exif=exif)
    assert load_source(root, ALL).train.images.shape[2:] == (30, 20)


def test_fingerprint_follows_pixels_and_labels(root, fill, write):
    fill({"a": 2, "b": 2})
    first = load_source(root, ALL).fingerprint()
    assert load_source(root, ALL).fingerprint() == first
    (root / "b" / "0.png").rename(root / "a" / "2.png")
    relabelled = load_source(root, ALL).fingerprint()
    write("a/0.png")
    assert len({first, relabelled, load_source(root, ALL).fingerprint()}) == 3


def test_evaluation_prefers_test_then_val_then_everything(root, fill):
    fill({"train/a": 3, "val/a": 2, "test/a": 1})
    preprocessing = Preprocessing(4, 6, 3, margin=1)
    assert len(load_split(root, preprocessing, ["a"], "train")) == 3
    for count, folder in enumerate(("test", "val"), 1):
        assert load_split(root, preprocessing, ["a"]).images.shape == (count, 3, 6, 8)
        shutil.rmtree(root / folder)
    assert len(load_split(root / "train", preprocessing, ["a"])) == 3
    with pytest.raises(CapsulateError, match="no val split"):
        load_split(root, preprocessing, ["a"], "val")


def test_evaluation_uses_the_models_classes(root, fill, capsys):
    fill({"a": 1, "b": 1, "c": 1})
    assert load_split(root, Preprocessing(4, 4, 1), ["c", "z", "a"]).labels.tolist() == [2, 0]
    assert "model lacks the class 'b'" in capsys.readouterr().err
    with pytest.raises(CapsulateError, match="y, z"):
        load_split(root, Preprocessing(4, 4, 1), ["y", "z"])


def test_only_duplicates_across_splits_are_listed(root, fill):
    fill({"train/a": 2, "train/b": 2, "test/a": 1})
    shutil.copy(root / "train/a/0.png", root / "test/a/copy.png")
    shutil.copy(root / "train/b/0.png", root / "train/b/copy.png")
    [leaked] = load_source(root, ALL).duplicates.across_splits
    assert [(copy.split, copy.name) for copy in leaked] == [("train", "train/a/0.png"), ("test", "test/a/copy.png")]


def test_contact_sheet_shows_every_class(root, fill):
    greys = fill({"a": 2, "b": 2})
    areas = {colour: area for area, colour in contact_sheet(load_source(root, ALL)).getcolors()}
    assert all(areas[grey, grey, grey] >= 96 * 96 for grey in greys.values())


def test_raw_yale_has_no_ambient_faces_and_a_fixed_test_split(root, write):
    # In the order of file names + precedes -, which precedes _.
    lights = [f"A{sign}{angle:03}E+00" for sign in "+-" for angle in range(0, 30, 5)]
    write(*(f"CroppedYale/yaleB0{n}/yaleB0{n}_P00{light}.pgm" for n in (1, 2) for light in (*lights, "_Ambient")))
    for seed in (0, 1):
        dataset = load_source(root, DataOptions(seed=seed))
        assert dataset.preprocessing == Preprocessing(40, 40, 1, "crop")
        assert [name[-13:-4] for name in dataset.test.names] == ["A+020E+00", "A-015E+00"] * 2
        assert len(dataset.train) + len(dataset.val) == 20
    assert torch.equal(load_split(root, dataset.preprocessing, dataset.classes).images, dataset.test.images)


def test_raw_belgium_validates_on_other_poles(root, write):
    write(*(f"Training/0000{c}/0000{p}_0000{v}.ppm" for c in range(2) for p in range(8) for v in range(3)))
    dataset = load_source(root, DataOptions(val_fraction=0.25))
    train, val = ({name[-15:-10] for name in split.names} for split in (dataset.train, dataset.val))
    assert (len(train), len(val), train & val) == (6, 2, set())
    assert dataset.preprocessing == Preprocessing(40, 40, 3)
