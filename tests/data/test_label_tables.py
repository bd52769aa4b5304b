"""Label tables as people keep them: gaps, marks, numbers in several spellings, and paths of other machines."""

import os

import numpy as np
import pytest
from layouts import CLASSES, class_folders, image, loose, mask, table

from capsulate.data import DataOptions, LeftOut, Preprocessing, load_dataset, load_split, scan
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

FORMAT_2 = Reading(read_as_format=2)


def labelled(root, labels, header=("path", "label")):
    for number in range(len(labels)):
        image(root / "images" / f"{number}.png", number % 3)
    rows = [[f"images/{n}.png", *(label if isinstance(label, list) else [label])] for n, label in enumerate(labels)]
    return table(root / "labels.csv", [header, *rows])


def by_file(manifest):
    """The label of each image that is used, by the last two parts of its file's path."""
    return {"/".join(manifest.image(i).parts[-2:]): manifest.labels[i] for i in manifest.indices()}


def said(manifest):
    return " ".join(notice.text for notice in manifest.notices)


@pytest.mark.parametrize(
    "mark", ["", "NA", "nan", "NaN", "N/A", "null", "None", "<NA>", "-1", "-1.0", "-999", "?", "-"]
)
def test_marks_among_numbers_are_no_class_and_their_images_stay_in_the_manifest(root, mark):
    manifest = scan(labelled(root, [0, 1, 2, mark, 0, 1, 2, mark]))
    assert manifest.classes == ("0", "1", "2")
    assert [skipped.name for skipped in manifest.skipped] == ["images/3.png", "images/7.png"]
    settled = load_dataset(manifest, DataOptions()).manifest
    unlabelled = [index for index, why in enumerate(settled.left_out) if why is LeftOut.NO_LABEL]
    assert [(settled.image(index).name, settled.labels[index]) for index in unlabelled] == [
        ("3.png", None),
        ("7.png", None),
    ]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["EU", "NA", "SA"], ("EU", "NA", "SA")),
        (["None", "crack", "dent"], ("crack", "dent", "None")),
        (["-1", "1"], ("1", "-1")),
        (["-2", "-1", "0", "1"], ("0", "1", "-1", "-2")),
        (["+", "-", "1"], ("1", "+", "-")),
        (["good", "crooked_label", "no_label"], ("crooked_label", "good", "no_label")),
        (["fern", "moss", "nan", "?", "-1", "Unlabeled"], ("fern", "moss")),
        (["01", "1", "02", "2.0", "+2", "03"], ("1", "2", "3")),
        (["2.5", "2.50", "2,5", "3"], ("2.5", "3")),
        (["007", "008"], ("007", "008")),
        (["1.1", "1.9", "1.10"], ("1.1", "1.9", "1.10")),
        (["red fox", "red  fox", "red\xa0fox\u200b", "owl"], ("owl", "red fox")),
    ],
)
def test_what_a_label_means_depends_on_the_others(root, noise, labels, classes):
    for data in labelled(root, labels), (noise(len(labels), 8, 8), labels):
        manifest = scan(data)
        assert manifest.classes == classes
        assert set(manifest.labels) - {None} == set(classes)


def test_folders_without_a_label_or_with_a_stray_space(root):
    manifest = scan(class_folders(root, 2, ["fern", "moss", "no_label"] + ([] if os.name == "nt" else ["fern "])))
    assert (manifest.classes, manifest.labels.count(None)) == (("fern", "moss"), 2)
    assert "no_label" in scan(root, FORMAT_2).classes


def test_images_beside_the_splits_and_in_no_class_folder_stay_in_the_manifest(root):
    class_folders(root / "train", 2)
    loose(root / "unlabeled", 1)
    loose(root / "test", 1)
    manifest = scan(root)
    unlabelled = [index for index, label in enumerate(manifest.labels) if label is None]
    assert {manifest.names[index]: manifest.splits[index] for index in unlabelled} == {
        f"{folder}/{number}.png": split
        for folder, split in (("unlabeled", "train"), ("test", "test"))
        for number in range(3)
    }
    assert list(manifest.parts()) == ["train"]


def test_very_many_unlabelled_images_are_one_entry(noise):
    manifest = scan((noise(302, 8, 8), [0, 1] + [None] * 300))
    assert [skipped.name for skipped in manifest.skipped] == ["300 images, such as train/2"]


def test_a_model_whose_class_looks_like_a_mark_is_still_scored_on_it(root):
    file = labelled(root, ["-1", "0", "01", "NA"])
    assert load_split(file, Preprocessing(4, 4, 1), ["-1", "0", "1"]).labels.tolist() == [0, 1, 2]


def test_an_older_run_reads_marks_and_spellings_as_it_did(root):
    assert scan(labelled(root, ["01", "1", "NA", "-1", ""]), FORMAT_2).labels == ["01", "1", "NA", "-1"]


@pytest.mark.parametrize("doubt", ["-1", "-1.0", "?", "U", "NA"])
@pytest.mark.parametrize(("yes", "no"), [("1.0", "0.0"), ("1", ""), ("TRUE", "FALSE"), ("Yes", "no"), ("x", "")])
def test_an_uncertain_cell_keeps_its_column_and_is_minus_one(root, doubt, yes, no):
    rows = [[yes, no, no], [doubt, yes, no], [no, doubt, yes], [no, no, no], [doubt] * 3]
    options = DataOptions(multi_label=True, val_fraction=0)
    manifest = scan(labelled(root, rows, ["path", *CLASSES]), options)
    dataset = load_dataset(manifest, options)
    assert (dataset.classes, manifest.labels[4]) == (CLASSES, None)
    assert dataset.train.labels.tolist() == [[1, 0, 0], [-1, 1, 0], [0, -1, 1], [0, 0, 0]]
    assert "There are 2." in said(manifest)


def test_a_mistyped_cell_is_named_and_does_not_hide_its_column(root):
    rows = [[number % 2, number // 6, "\u22121" if number else 1] for number in range(12)]
    assert scan(labelled(root, rows, ["path", *CLASSES]), Reading(multi_label=True)).uncertain[1] == ("reed",)
    rows[3][1] = "l"
    with pytest.raises(CapsulateError, match="line 5 has 'l' in the column moss"):
        scan(labelled(root, rows, ["path", *CLASSES]), Reading(multi_label=True))


def test_a_column_that_gives_no_class_is_named(root):
    file = labelled(root, [[1, 0, 2], [0, 1, 0], [1, 1, 2]], ["path", *CLASSES])
    assert "the columns fern, moss, and not from reed" in said(scan(file, Reading(multi_label=True)))


def test_minus_one_is_no_where_there_is_no_zero(root, noise):
    rows = [[1, -1, -1], [-1, 1, 1], [-1, -1, -1]]
    options = DataOptions(multi_label=True, val_fraction=0)
    for data in labelled(root, rows, ["path", *CLASSES]), (noise(3, 8, 8), np.array(rows)):
        assert load_dataset(scan(data, options), options).train.labels.tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0]]


def test_one_hot_columns_may_have_a_blank_row(root):
    file = labelled(root, [[1, 0, 7], [0, 1, 8], ["", "", 9]], ["path", "fern", "moss", "age"])
    assert scan(file).labels == ["fern", "moss", None]


@pytest.mark.parametrize(
    "prefix",
    [
        "D:\\survey\\my photos\\",
        "/home/ann/Survey/My Photos/",
        "\\\\server\\share\\old name\\",
        "../../scratch/",
        "s3://bucket/my photos/",
        "https://example.org/my%20photos/",
        "/data/local-files/?d=my%20photos/",
    ],
)
def test_paths_of_another_machine_are_found_by_their_longest_ending(root, prefix):
    class_folders(root / "my photos", 3)
    signature = "?Expires=1" if prefix.startswith("https") else ""
    rows = [[f"{prefix}{name}/{number}.png{signature}", name] for name in CLASSES for number in range(3)]
    for number in range(3):
        mask(root / "masks" / "fern" / f"{number}.png")
    manifest = scan(table(root / "labels.csv", [["path", "label"], *rows]))
    assert manifest.names == [f"my photos/{name}/{number}.png" for name in CLASSES for number in range(3)]
    assert [manifest.image(index) for index in range(9)] == [root / name for name in manifest.names]
    assert "Finding 9 of the files" in said(manifest)


@pytest.mark.parametrize("prefix", ["", "D:/survey/"])
@pytest.mark.parametrize("listed", [CLASSES, CLASSES[1:]])
def test_a_lost_file_is_never_taken_for_its_namesake_in_another_class(root, prefix, listed):
    class_folders(root, 2)
    for name in CLASSES[1:]:
        (root / name / "1.png").unlink()
    rows = [[f"{prefix}{name}/{number}.png", name] for name in listed for number in range(2)]
    dataset = load_dataset(scan(table(root / "t.csv", [["path", "label"], *rows])), DataOptions(val_fraction=0))
    found = by_file(dataset.manifest)
    assert all(file.startswith(label) for file, label in found.items())
    assert (len(found), len(dataset.skipped)) == (len(rows) - 2, 2)


def test_a_lost_folder_of_a_local_table_is_not_taken_from_an_unlisted_one(root):
    rows = [[f"north/{name}.png", CLASSES[kind]] for name, kind in loose(root / "north", 1)]
    rows += [[f"east/{name}.png", CLASSES[kind]] for name, kind in loose(root / "south", 1, first=3)]
    dataset = load_dataset(scan(table(root / "t.csv", [["path", "label"], *rows])), DataOptions())
    assert (dataset.train.names, len(dataset.skipped)) == (("north/0.png", "north/1.png", "north/2.png"), 3)


def test_a_lost_split_is_not_taken_from_another(root):
    rows = [[f"C:/data/test/{name}.png", CLASSES[kind]] for name, kind in loose(root / "train", 2)]
    with pytest.raises(CapsulateError, match="do not exist"):
        scan(table(root / "t.csv", [["path", "label"], *rows]))


def test_an_ending_that_two_files_share_is_refused(root):
    rows = [[f"C:/data/{name}.png", CLASSES[kind]] for name, kind in loose(root / "monday", 2)]
    loose(root / "friday", 2)
    with pytest.raises(CapsulateError, match=r"are in both .*friday.* and .*monday"):
        scan(table(root / "t.csv", [["path", "label"], *rows]))


@pytest.mark.parametrize("header", [["image ID", "class label"], ["id", "kind"], ["file", "label"], None])
@pytest.mark.parametrize("spelling", ["{}", "{}.0"])
def test_numbers_find_files_whose_names_have_leading_zeros(root, header, spelling):
    found = loose(root / "scans", 4, "{:03}.bmp", first=1)
    rows = [[spelling.format(int(name)), CLASSES[kind]] for name, kind in found]
    manifest = scan(table(root / "t.csv", [header, *rows] if header else rows))
    assert by_file(manifest) == {f"scans/{name}.bmp": CLASSES[kind] for name, kind in found}


def test_a_list_of_class_numbers_is_no_table_of_images(root):
    found = loose(root / "images", 3, "{:03}.png")
    table(root / "annotations.csv", [["id", "kind"], *found])
    table(root / "names.csv", [["id", "name"], *enumerate(CLASSES)])
    assert by_file(scan(root)) == {f"images/{name}.png": str(kind) for name, kind in found}


def test_a_table_whose_images_cannot_be_found_lists_its_columns(root):
    with pytest.raises(CapsulateError, match="such as 7, do not exist"):
        scan(table(root / "t.csv", [["image ID", "class label"], [7, "a"], [8, "b"]]))
    with pytest.raises(CapsulateError, match=r"specimen, verdict\. Choose with --path-column and --label-column"):
        scan(table(root / "t.csv", [["specimen", "verdict"], [7, "a"], [8, "b"]]))


@pytest.mark.parametrize("on_disk", ["upload/1/0a1b2c3d-p{}.png", "originals/p{}.png"])
def test_the_export_of_a_labelling_tool(root, on_disk):
    choices = [*CLASSES, "fern", "moss", '{"choices": ["fern", "reed"]}']
    for number in range(6):
        image(root / on_disk.format(number), 0)
    rows = [[1 + n % 2, choice, n, f"/data/upload/1/0a1b2c3d-p{n}.png"] for n, choice in enumerate(choices)]
    file = table(root / "project.csv", [["annotator", "choice", "id", "image"], *rows])
    manifest = scan(file, Reading(multi_label=True))
    assert manifest.names == [on_disk.format(number) for number in range(6)]
    assert manifest.labels == [(name,) for name in choices[:5]] + [("fern", "reed")]


def test_as_is_still_finds_the_splits(root):
    rows = [
        [f"a/{name}.png", CLASSES[kind], "Training" if int(name) < 6 else "PrivateTest"]
        for name, kind in loose(root / "a", 3)
    ]
    file = table(root / "a.csv", [["file", "label", "Usage"], *rows])
    class_folders(root / "b", 2, inner="train")
    class_folders(root / "b", 1, inner="test")
    for data in file, root / "b":
        assert scan(data, Reading(as_is=True)).splits == ["train"] * 6 + ["test"] * 3
        assert scan(data, Reading(as_is=True, read_as_format=2)).splits == ["train"] * 9


def test_group_none_is_no_column(root):
    manifest = scan(labelled(root, [["a", 1], ["b", ""]], ["path", "label", "None"]), Reading(group="none"))
    assert (manifest.grouped_by, manifest.groups, manifest.columns["None"]) == (None, [None, None], ["1", ""])


@pytest.mark.parametrize("heading", ["patient", "breed"])
def test_a_table_beside_class_folders_adds_its_columns_and_leaves_the_classes(root, heading):
    class_folders(root, 4)
    cells = [f"{name if heading == 'breed' else 'p'}{number % 2}" for name in CLASSES for number in range(4)]
    names = [f"{name}/{number}.png" for name in CLASSES for number in range(4)]
    table(root / "metadata.csv", [["file", heading], *zip(names, cells, strict=True)])
    manifest = scan(root)
    assert (manifest.classes, manifest.columns, manifest.tables) == (CLASSES, {heading: cells}, {})
    assert scan(root, Reading(group=heading)).groups == cells
    assert scan(root, FORMAT_2).columns == {}
