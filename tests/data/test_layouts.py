"""Datasets as they are published. Each image shows its class, so a wrong pairing cannot pass."""

import shutil
import unicodedata

import numpy as np
import pytest
from layouts import CLASSES, class_folders, image, loose, mask, pixels, table
from sources import load_source

from capsulate import CapsulateError
from capsulate.data import DataOptions, summarize

DRAWN, NUMBERS = {"train": 9, "val": 1}, ("0", "1", "2")


@pytest.fixture
def check(capsys):
    def check(source, counts=DRAWN, classes=CLASSES, says="", **options):
        dataset = load_source(source, DataOptions(**options))
        assert dataset.classes == classes
        assert summarize(dataset).counts == {split: (count,) * len(classes) for split, count in counts.items()}
        for split in dataset.splits.values():
            assert split.images[:, 0, 3:21:6].sum(2).argmax(1).tolist() == split.labels.tolist()
        assert says in capsys.readouterr().err
        return dataset

    return check


def one_hot(kind):
    return [f" {int(kind == each)}" for each in range(3)]


def test_a_one_hot_table_in_each_split(root, check):
    for split, count in ("train", 10), ("valid", 2), ("test", 3):
        rows = [[f"{name}.jpg", *one_hot(kind)] for name, kind in loose(root / split, count, "p{}_jpg.rf.0a.jpg")]
        table(root / split / "_classes.csv", [["filename", *(f" {name}" for name in CLASSES)], *rows])
    (root / "README.roboflow.txt").write_text("Exported with 45 images, in 3 classes")
    check(root, {"train": 10, "val": 2, "test": 3}, says="the columns fern, moss, reed")


def test_a_table_of_metadata_in_each_split(root, check):
    for split, count in ("train", 10), ("test", 3):
        rows = [[f"{name}.png", CLASSES[kind]] for name, kind in loose(root / split, count)]
        table(root / split / "metadata.csv", [["file_name", "label"], *rows])
    assert check(root, DRAWN | {"test": 3}).test.names[0] == "test/0.png"


@pytest.mark.parametrize("place", ["Test.csv", "test/answers.csv", "test/test_annotations.txt"])
def test_a_table_for_just_one_split(root, check, place):
    class_folders(root / "train", 10)
    rows = [[f"{name}.png", CLASSES[kind], 0, 0, 9, 9] for name, kind in loose(root / "test" / "images", 3)]
    header = [] if place.endswith("txt") else [["Path", "ClassId", "x1", "y1", "x2", "y2"]]
    table(root / place, header + rows, "\t")
    check(root, DRAWN | {"test": 3})


def test_tables_beside_the_images_of_a_competition(root, check):
    rows = [[name, CLASSES[kind]] for name, kind in loose(root / "train", 10)]
    table(root / "trainLabels.csv", [["id", "kind"], *rows])
    unknown = loose(root / "test", 2)
    table(root / "test.csv", [["id"], *([name] for name, _ in unknown)])
    table(root / "sample_submission.csv", [["id", "kind"], *([name, "fern"] for name, _ in unknown)])
    check(root, says="test: no table labels its images")
    check(root / "trainLabels.csv")


@pytest.mark.parametrize("give", ["metadata.csv", ""])
def test_ids_without_an_extension_in_two_folders(root, check, give):
    found = loose(root / "images_part_1", 4, "SCAN_1.{:03}.jpg") + loose(
        root / "images_part_2", 6, "SCAN_1.{:03}.JPG", 12
    )
    for name, _ in found[:20]:
        mask(root / "masks" / f"{name}.png")
    rows = [
        [f"L_{name}", name, CLASSES[kind], ["seen", "cut"][len(name) % 2 - kind // 2], 40.0] for name, kind in found
    ]
    table(root / "metadata.csv", [["lesion_id", "image_id", "dx", "dx_type", "age"], *rows])
    dataset = check(root / give, says="images from the column image_id; the labels from the column dx")
    assert set(dataset.train.columns["age"]) == {"40"}


def test_columns_are_listed_where_the_choice_is_not_plain(root, check):
    rows = [[name, name, CLASSES[kind], int(name) % 2, int(name) >= 24] for name, kind in loose(root / "img", 10)]
    file = table(root / "t.csv", [["left", "right", "Plant Name", "site", "is_valid"], *rows])
    with pytest.raises(CapsulateError, match=r"any of left, right\. Choose with --path-column"):
        check(file)
    with pytest.raises(CapsulateError, match=r"any of Plant Name, site, is_valid\. Choose with --label-column"):
        check(file, path_column="left")
    with pytest.raises(CapsulateError, match=r"no column plant\. Its columns are left, right"):
        check(file, path_column="left", label_column="plant")
    check(file, {"train": 8, "val": 2}, path_column="LEFT", label_column="plant_name", split_column="is_valid")
    with pytest.raises(CapsulateError, match="has no table"):
        check(class_folders(root / "sorted", 2), label_column="site")


def test_the_same_names_in_the_folder_of_each_split(root, check):
    rows = [
        [f"{name}.png", CLASSES[kind], split]
        for split, count in (("train", 10), ("test", 3))
        for name, kind in loose(root / split, count)
    ]
    dataset = check(table(root / "all.csv", [["file", "label", "Usage"], *rows]), DRAWN | {"test": 3})
    assert not dataset.duplicates.sets


def test_pixels_in_one_column(root, check):
    rows = [
        [number % 3, " ".join(map(str, pixels(number % 3, (usage, number), 48)[..., 0].ravel())), usage]
        for usage, count in (("Training", 10), ("PublicTest", 2), ("PrivateTest", 3))
        for number in range(3 * count)
    ]
    dataset = check(
        table(root / "faces.csv", [["emotion", "pixels", "Usage"], *rows]), {"train": 10, "val": 2, "test": 3}, NUMBERS
    )
    np.testing.assert_array_equal(dataset.train[0][0], pixels(0, ("Training", 0), 48)[..., 0])


@pytest.mark.parametrize("label_first", [True, False])
@pytest.mark.parametrize("heading", ["pixel{}", "p_0_{}_", "{}", None])
@pytest.mark.parametrize("order", ["grey", "by pixel", "by plane"])
def test_a_column_for_each_pixel(root, check, order, heading, label_first):
    slope = (np.arange(20)[:, None, None] * [0, 2, 0] + [0, 0, 60]).astype(np.uint8)
    images = [pixels(number % 3, number, 20)[..., :1] // 2 + slope for number in range(30)]
    flat = [
        {"grey": each[..., 0], "by pixel": each, "by plane": each.transpose(2, 0, 1)}[order].ravel() for each in images
    ]
    rows = [[number % 3, *values] for number, values in enumerate(flat)]
    rows = [["label", *map(heading.format, range(len(flat[0])))]] * bool(heading) + rows if heading else rows
    file = table(root / "digits.csv", rows if label_first else [[*row[1:], row[0]] for row in rows])
    dataset = check(file, {"train": 10}, NUMBERS, val_fraction=0)
    np.testing.assert_array_equal(dataset.train[0].permute(1, 2, 0), images[0][..., : 1 if order == "grey" else 3])


def test_pixels_that_make_no_image_are_refused(root, check):
    for cells, cause in ([65, 65], "65 values"), ([64, 81], "line 3 has 81 pixels"):
        with pytest.raises(CapsulateError, match=cause):
            check(table(root / "t.csv", [["label", "pixels"], *([n, " ".join("7" * n)] for n in cells)]))


@pytest.mark.parametrize(
    ("line", "classes"),
    [
        ("my {name}\\{number}.png {kind}", NUMBERS),
        ("{kind}  my {name}/{number}.png", NUMBERS),
        ('"my {name}/{number}.png" {name}{tail}', ("fern", "moss a", "reed a b")),
    ],
)
def test_a_list_separated_by_spaces(root, check, line, classes):
    class_folders(root, 10, [f"my {name}" for name in CLASSES])
    lines = [
        line.format(name=name, number=number, kind=kind, tail=" a b"[: 2 * kind])
        for kind, name in enumerate(CLASSES)
        for number in range(10)
    ]
    (root / "train_list.txt").write_bytes("\r\n".join([*lines, ""]).encode())
    check(root / "train_list.txt", classes=classes)


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_that_differ_only_in_unicode_form(root, check, on_disk, in_table):
    classes = "fougère", "moss", "reed"
    class_folders(root, 10, [unicodedata.normalize(on_disk, name) for name in classes])
    names = [unicodedata.normalize(in_table, name) for name in classes]
    rows = [[f"{name}/{number}.png", name] for name in names for number in range(10)]
    assert not check(table(root / "labels.csv", [["path", "label"], *rows]), classes=classes).skipped


@pytest.mark.parametrize("name", ["photos", "backup"])
def test_a_folder_that_holds_a_copy_of_itself(root, check, name):
    class_folders(root, 10, CLASSES[:2])
    class_folders(root / name, 10, CLASSES[:2])
    check(root, classes=CLASSES[:2], says=f"{name}: it holds the class folders again")
    assert name in load_source(root, DataOptions(as_is=True)).classes


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{name}/images/{number}.png", "{name}/masks/{number}.png"),
        ("{name}/scans/{number}.jpg", "{name}/lungs/{number}.png"),
        ("{name}/x ({number}).png", "{name}/x ({number})_mask_1.png"),
        ("{name}/scan{number}.png", "{name}/scan{number}_lesion.bmp"),
        ("{name}/{number}.jpg", "{name}/{number}.png"),
        ("{name}/{number}.jpg", "{name}/mask_{number}.png"),
        ("images/{name}/{number}.png", "masks/{name}/{number}.png"),
        ("{name}/{number}.png", "{name}_GT/{number}.png"),
    ],
)
def test_masks_beside_images(root, check, images, masks):
    for kind, name in enumerate(CLASSES):
        for number in range(10):
            image(root / images.format(name=name, number=number), kind)
            mask(root / masks.format(name=name, number=number), number)
    check(root, says="masks")


def test_a_class_may_be_named_mask(root, check):
    check(class_folders(root, 10, ("face", "face_mask", "mask")), classes=("face", "face_mask", "mask"))


def test_split_folders_inside_class_folders(root, check):
    class_folders(root, 10, inner="Train")
    class_folders(root, 3, inner="test")
    check(root, DRAWN | {"test": 3}, says="inside each class")


@pytest.mark.parametrize("joint", [" ", "|", ", ", ";"])
def test_labels_that_are_made_of_others_are_refused(root, joint):
    labels = [*CLASSES, f"fern{joint}moss", f"moss{joint}reed"]
    rows = [[f"{name}.png", labels[int(name) % 5]] for name, _ in loose(root / "train_images", 17)[:50]]
    file = table(root / "train.csv", [["image", "labels"], *rows])
    with pytest.raises(CapsulateError, match="20 rows have several labels"):
        load_source(file, DataOptions())
    assert len(load_source(file, DataOptions(as_is=True)).classes) == 5
    several = load_source(file, DataOptions(multi_label=True, val_fraction=0))
    assert (several.classes, several.train.labels.sum(0).tolist()) == (CLASSES, [20, 30, 20])


def test_folders_named_after_others_get_a_warning_and_ordinary_names_none(root, check, capsys):
    classes = "fern", "fern_moss", "moss"
    check(class_folders(root / "a", 10, classes), classes=classes, says="10 images seem to have several labels")
    load_source(class_folders(root / "b", 2, ("apple", "apple pie", "pork pie")), DataOptions())
    assert not capsys.readouterr().err


@pytest.mark.parametrize("file", ["fern/broken.png", "other/0.png"])
def test_a_validation_split_with_nothing_usable_counts_as_absent(root, check, file):
    class_folders(root / "train", 10)
    image(root / "val" / file, 0)
    (root / "val/fern").mkdir(exist_ok=True)
    (root / "val/fern/broken.png").write_bytes(b"")
    check(root, {"train": 8, "val": 2}, says="counts as absent", val_fraction=0.2)


def test_an_archive_gets_a_message(root, check):
    archive = shutil.make_archive(str(root / "photos"), "gztar", class_folders(root.parent / "source", 2))
    for source in archive, root:
        with pytest.raises(CapsulateError, match=r"photos\.tar\.gz is an archive\. Unpack it"):
            check(source)


def test_class_folders_still_count_beside_a_table_that_makes_no_sense(root, check):
    classes = "fake_images", "real_images"
    table(class_folders(root, 10, classes) / "notes.csv", [["file", "a", "b"], ["fake_images/0.png", "x", "y"]])
    check(root, classes=classes, says="a table could not be read")


def test_a_table_of_true_and_false_whose_validation_images_are_missing(root, check):
    rows = [[name, *(kind == each for each in range(3)), "train"] for name, kind in loose(root / "img", 10)]
    file = table(root / "t.csv", [["id", *CLASSES, "split"], *rows, ["gone", True, False, False, "val"]])
    check(file, says="counts as absent")
