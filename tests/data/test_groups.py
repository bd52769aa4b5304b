import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scenes import save, scene, view
from sources import load_source
from toys import QUICK, as_flags

import capsulate
from capsulate.data import DataOptions, leaked_images, load_split, write_manifest
from capsulate.data.subjects import subjects_in_columns, subjects_in_paths

SUBJECTS, VIEWS = 18, 4


def write_views(root, pattern, subjects=range(SUBJECTS), views=range(VIEWS)):
    """Write views of scenes whose labels are arbitrary, and return the scene of each file."""
    scenes = {}
    for subject in subjects:
        for number in views:
            word = "".join(chr(ord("a") + int(digit)) for digit in f"{subject:02}")
            fields = {"subject": subject, "word": word, "within": subject // 3, "count": subject * VIEWS + number}
            name = pattern.format(label="abc"[subject % 3], view=number, **fields)
            save(view(subject, number), root / name)
            scenes[name] = subject
    return scenes


def write_table(root, heading="patient_id", splits=None):
    scenes = write_views(root, "images/{count}.png")
    rows = [["path", "label", "site", heading]]
    rows += [[name, "abc"[subject % 3], subject % 2, f"P{subject}"] for name, subject in scenes.items()]
    if splits:
        rows = [[*row, split] for row, split in zip(rows, ["split", *splits], strict=True)]
    with (root / "scans.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return scenes


def are_apart(dataset, scenes):
    """Return whether no scene is in two splits."""
    shown = [{scenes[name] for name in split.names} for split in dataset.splits.values()]
    return len(set.union(*shown)) == sum(map(len, shown))


def nearest_neighbour_accuracy(dataset):
    train, val = (split.images.flatten(1).float() for split in (dataset.train, dataset.val))
    nearest = (val[:, None] - train).square().sum(2).argmin(1)
    return (dataset.train.labels[nearest] == dataset.val.labels).float().mean()


@pytest.mark.parametrize("options", [{}, {"limit": 20}, {"folds": 3, "fold": 2}, {"as_is": True}])
def test_a_column_of_patients_groups_every_split_that_is_drawn(root, options, capsys):
    scenes = write_table(root)
    dataset = load_source(root / "scans.csv", DataOptions(**options))
    assert are_apart(dataset, scenes)
    assert set(dataset.val.labels.tolist()) == {0, 1, 2}
    assert dataset.val.groups.tolist() == [f"p{scenes[name]}" for name in dataset.val.names]
    assert dataset.manifest.grouped_by == "the column patient_id"
    assert "Images are grouped by the column patient_id (" in capsys.readouterr().err
    named = load_source(root / "scans.csv", DataOptions(group="patient_id", **options))
    assert named.fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize("kind", ["column", "clips"])
def test_arbitrary_labels_cannot_be_recalled_unless_grouping_is_off(root, kind):
    if kind == "column":
        write_table(root)
    else:
        write_views(root, "{label}/clip{subject}_frame{view}.png")
    grouped = [load_source(root, DataOptions(val_fraction=0.3, seed=seed)) for seed in range(3)]
    assert np.mean([nearest_neighbour_accuracy(dataset) for dataset in grouped]) < 0.55
    for options in {"group": "none"}, {"group": "NONE"}, {"read_as_format": 2}:
        dataset = load_source(root, DataOptions(val_fraction=0.3, **options))
        assert nearest_neighbour_accuracy(dataset) > 0.95
        assert (dataset.manifest.grouped_by, dataset.val.groups) == (None, None)


LABELS = [number // 2 % 2 for number in range(40)]
NUMBERED = [f"x{number // 2}" for number in range(40)]


@pytest.mark.parametrize(
    "heading",
    ["patient", "Patient ID", "PatientID", "lesion_id", "subject", "case", "case no.", "StudyInstanceUID", "video_id"],
)
def test_headings_that_identify_subjects(heading):
    assert subjects_in_columns({heading: NUMBERED}, LABELS) == (NUMBERED, f"the column {heading}")


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        *(
            (heading, NUMBERED)
            for heading in ("site", "sex", "patient_age", "lesion_type", "hospital_id", "outpatient")
        ),
        ("lesion", ["yes", "no"] * 20),
        ("lesion", ["0", "1", "2", "3"] * 10),
        ("subject", ["portrait", "landscape", "street", "sport"] * 10),
        ("subject_id", [f"s{label}" for label in LABELS]),
        ("patient_id", [str(number) for number in range(40)]),
        ("patient_id", ["unknown", ""] * 20),
    ],
)
def test_columns_that_identify_no_subjects(heading, cells):
    assert subjects_in_columns({heading: cells}, LABELS) is None


def test_a_patient_outranks_a_lesion_which_fills_in_for_a_missing_one():
    columns = {"lesion_id": list("aabbccdd"), "patient_id": ["1", "1.0", "1", "", "NA", "NA", "2", "2"]}
    first, filled, last = "1", "lesion_id c", "2"
    assert subjects_in_columns(columns, [0] * 8).ids == [first] * 4 + [filled] * 2 + [last] * 2
    within_patients = {"lesion_id": list("12121212"), "patient_id": [*"aabbcc", "", ""]}
    assert subjects_in_columns(within_patients, [0] * 8).ids == [*"aabbcc", None, None]


def test_a_path_names_a_patient_unless_the_number_only_counts_files():
    paths = ["a/Patient01/1.png", "a/Patient01/2.png", "a/patient02_left.png", "b/patient02_right.png"]
    assert subjects_in_paths(paths, "aaab").ids == ["patient01", "patient01", "patient02", "patient02"]
    assert subjects_in_paths([f"{label}/lesion_{n}.png" for label in "ab" for n in (10, 11)], "aabb") is None


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/clip{subject:02}_frame{view:04}.png",
        "{label}/clip{within}_frame{view}.png",
        "{label}/v{subject}f{view}.png",
        "{label}/{word}{view:03}.png",
        "{label}/{subject}/{view}.png",
        "{label}/{count}_video{subject}.png",
        "{label}/2024-06-01_toy{subject}_{view}_small.png",
        "{label}/walk{subject}_mp4-{view}_jpg.rf.{count:08x}.png",
    ],
)
def test_frames_of_one_clip_stay_on_one_side(root, pattern):
    scenes = write_views(root, pattern)
    dataset = load_source(root)
    clips = dict(zip(dataset.manifest.names, dataset.manifest.groups, strict=True))
    assert len({(clips[name], subject) for name, subject in scenes.items()}) == len(set(clips.values())) == SUBJECTS
    assert are_apart(dataset, scenes)
    assert set(dataset.val.labels.tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("options", "trained"), [({"limit": 30}, 30), ({"per_class": 8}, 24), ({"folds": 3, "fold": 1}, 36)]
)
def test_clips_stay_whole_under_limits_and_in_folds(root, options, trained):
    scenes = write_views(root, "{label}/clip{subject}_frame{view}.png")
    dataset = load_source(root, DataOptions(val_fraction=0.2, **options))
    assert are_apart(dataset, scenes)
    assert len(dataset.train) == trained
    assert set(dataset.val.labels.tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    "pattern", ["{label}/IMG_{count:04}.png", "{label}/{label}{count}.png", "{label}/clip{subject}_frame{view}.png"]
)
def test_counters_and_unlike_images_that_share_a_stem_are_no_groups(root, pattern):
    for count in range(SUBJECTS * VIEWS):
        subject, number = divmod(count, VIEWS)
        save(
            scene(count, 32), root / pattern.format(label="abc"[subject % 3], subject=subject, view=number, count=count)
        )
    dataset = load_source(root)
    assert dataset.manifest.grouped_by is None
    assert dataset.fingerprint() == load_source(root, DataOptions(read_as_format=2)).fingerprint()


def test_a_stem_of_unlike_real_images_is_no_group_beside_true_clips(root):
    scenes = write_views(root, "{label}/p{subject}_jpg.rf.{count:08x}.png")
    for number, image in enumerate(load_source("sample").test[:54]):
        save(Image.fromarray(image[0].numpy()), root / "abc"[number % 3] / f"image_jpg.rf.{number:08x}.png")
        save(Image.fromarray(image[0].numpy().T // 2), root / "abc"[number % 3] / f"{number}.png")
    manifest = load_source(root).manifest
    assert {name for name, group in zip(manifest.names, manifest.groups, strict=True) if group} == set(scenes)


@pytest.mark.parametrize("pattern", ["{label}/site{place}_{count}.png", "{split}/{label}/{count}.png"])
def test_sites_and_splits_with_a_look_of_their_own_are_no_groups(root, pattern):
    for count in range(108):
        place = count // 3 % 6
        levels = np.asarray(scene(count, 32)) // 4 + 36 * place
        split = "train" if place < 4 else "test"
        name = pattern.format(label="abc"[count % 3], place=place, split=split, count=count)
        save(Image.fromarray(levels.astype(np.uint8)), root / name)
    assert load_source(root).manifest.grouped_by is None


def test_dicom_files_are_grouped_by_a_patient_whose_id_is_kept_nowhere(root, tmp_path, capsys):
    pydicom = pytest.importorskip("pydicom")
    patients = {}
    for count in range(36):
        header = pydicom.Dataset()
        header.SOPClassUID, header.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, f"1.2.{count}"
        header.PatientID = f"MRN-77{count // 3:02}"
        header.set_pixel_data(np.asarray(scene(count, 32))[..., 0].copy(), "MONOCHROME2", 8)
        name = f"{'ab'[count // 3 % 2]}/{count}.dcm"
        (root / name).parent.mkdir(exist_ok=True)
        header.save_as(root / name, enforce_file_format=True)
        patients[name] = header.PatientID
    dataset = load_source(root, DataOptions(val_fraction=0.3))
    assert are_apart(dataset, patients)
    assert set(dataset.manifest.groups) == {f"patient {number}" for number in range(1, 13)}
    write_manifest(dataset.manifest, tmp_path)
    assert "mrn-" not in ((tmp_path / "manifest.json").read_text() + capsys.readouterr().err).lower()


def test_a_clip_in_two_given_splits_is_reported(root):
    write_views(root, "train/{label}/clip{subject}_frame{view}.png", range(12))
    leaking = write_views(root, "test/{label}/clip{subject}_frame{view}.png", range(3), [4])
    write_views(root, "test/{label}/clip{subject}_frame{view}.png", range(12, 18))
    dataset = load_source(root)
    assert set(np.array(dataset.test.names)[leaked_images(dataset.manifest, "test")]) == set(leaking)
    assert "3 of the 27 test images share their group with training" in dataset.leaks()


def test_clips_that_each_given_split_numbers_afresh_are_no_leak(root):
    for split, first in ("train", 0), ("test", 100):
        for count in range(36):
            subject, number = divmod(count, VIEWS)
            save(view(first + subject, number), root / split / "abc"[subject % 3] / f"clip{subject}_frame{number}.png")
    dataset = load_source(root)
    assert (len(set(dataset.manifest.groups)), dataset.leaks()) == (18, "")


@pytest.mark.parametrize("kind", ["column", "clips"])
def test_images_to_score_come_with_their_groups(root, kind):
    scenes = write_table(root) if kind == "column" else write_views(root, "{label}/clip{subject}_frame{view}.png")
    dataset = load_source(root)
    split = load_split(root, dataset.preprocessing, dataset.classes)
    assert len({(group, scenes[name]) for group, name in zip(split.groups, split.names, strict=True)}) == SUBJECTS
    assert len(set(split.groups)) == SUBJECTS
    assert load_split(root, dataset.preprocessing, dataset.classes, reading={"group": "none"}).groups is None


def test_a_run_gives_its_accuracy_without_the_patients_that_it_trained_on(root, command):
    splits = ["test" if count >= 48 or count % VIEWS == 0 else "train" for count in range(SUBJECTS * VIEWS)]
    scenes = write_table(root, splits=splits)
    result = command("train", root / "scans.csv", "--out", "run", *as_flags(QUICK | {"epochs": 3}))
    assert "Images are grouped by the column patient_id (18 groups)" in result.err
    assert "12 of the 36 test images share their group" in result.err

    run = Path("run")
    fresh = [name for name, subject in scenes.items() if subject >= 12]
    answers = capsulate.load(run).predict([root / name for name in fresh])
    correct = [answer.label == "abc"[scenes[name] % 3] for name, answer in zip(fresh, answers, strict=True)]
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["test_accuracy_without_duplicates"] == pytest.approx(np.mean(correct))
    assert json.loads((run / "manifest.json").read_text())["grouped_by"] == "the column patient_id"
    page = (run / "report.html").read_text()
    assert "12 of the 36 test images share their group" in page
    assert "duplicates.csv" not in page


def test_the_command_takes_none_in_any_letter_case(root, command):
    write_table(root)
    for flags, is_grouped in ((), True), (("--group", "none"), False), (("--group", "None"), False):
        result = command("data", root / "scans.csv", *flags)
        assert ("Images are grouped by" in result.out + result.err) == is_grouped
