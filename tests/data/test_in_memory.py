"""Data as Python users hold it, in the real classes of torch, pandas and Hugging Face's datasets."""

import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from layouts import CLASSES, class_folders, pixels
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, random_split

from capsulate.data import DataOptions, load_dataset, read_manifest, scan, write_manifest
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading


class ImageFolder(torch.utils.data.Dataset):
    """Like torchvision's, it numbers the classes that it has. Each image shows its class."""

    def __init__(self, classes, count=4):
        self.classes = list(classes)
        self.labels = [number for number in range(len(classes)) for _ in range(count)]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        label = self.labels[index]
        return Image.fromarray(pixels(CLASSES.index(self.classes[label]), (self.classes, index))), label


@pytest.fixture
def check(tmp_path):
    """Load, hold each label against what its image shows, and do the same from a run's copy."""

    def check(data, sizes, classes=CLASSES, **options):
        options = DataOptions(val_fraction=0.1 if "val" in sizes else 0, **options)
        dataset = load_dataset(scan(data, options), options)
        assert (dataset.classes, {name: len(split) for name, split in dataset.splits.items()}) == (classes, sizes)
        for split in dataset.splits.values():
            shown = split.images[:, 0, 3:21:6].sum(2).argmax(1).tolist()
            assert [CLASSES[kind] for kind in shown] == [classes[label] for label in split.labels]
        run = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        run.mkdir()
        write_manifest(dataset.manifest, run)
        for manifest in read_manifest(run), scan(run / "given-data", options):
            assert load_dataset(manifest, options).fingerprint() == dataset.fingerprint()
        return dataset

    return check


@pytest.fixture
def frame(root):
    class_folders(root, 4)
    rows = [(str(root / name / f"{number}.png"), name, number // 2) for name in CLASSES for number in range(4)]
    return pd.DataFrame(rows, columns=["path", "label", "patient"], index=range(100, 88, -1))


def pictures(classes, count=4, **more):
    source = ImageFolder(classes, count)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(classes)))
    columns = {"image": [source[index][0] for index in range(len(source))], "label": source.labels} | more
    return datasets.Dataset.from_dict(columns, features)


def test_each_dataset_numbers_its_own_classes(check):
    data = {"test": ImageFolder(CLASSES[1:]), "train": ImageFolder(CLASSES)}
    check(data, {"train": 12, "test": 8})
    assert scan(dict(reversed(data.items())), Reading(read_as_format=2)).labels[-1] == "moss"


def test_a_split_without_names_takes_those_of_training(check):
    check({"train": ImageFolder(CLASSES), "test": (pixels(2, 0)[None], [2])}, {"train": 12, "test": 1})


def test_subsets_and_joined_datasets_keep_the_names_inside_them(check):
    first, second = random_split(ImageFolder(CLASSES, 6), [15, 3], torch.Generator().manual_seed(0))
    check({"train": first, "val": second}, {"train": 15, "val": 3})
    both = ImageFolder(["reed", "moss"]) + Subset(ImageFolder(["moss", "fern"]), torch.arange(2, 8))
    check(both, {"train": 14})
    check(Subset(ConcatDataset([both, pictures(["fern"])]), range(17, 0, -2)), {"train": 9})


@pytest.mark.parametrize("form", [None, "numpy", "torch", "transform"])
def test_hugging_face_datasets(check, form):
    data = datasets.DatasetDict(train=pictures(CLASSES), validation=pictures(["reed", "fern"], 1))
    if form == "transform":
        data = data.with_transform(lambda rows: rows | {"image": [image.convert("L") for image in rows["image"]]})
    else:
        data = data.with_format(form)
    dataset = check(data, {"train": 12, "val": 2})
    assert dataset.preprocessing.channels == (1 if form == "transform" else 3)
    check(data["train"].select(range(2, 11)), {"train": 9})
    check(Subset(data["train"], range(2, 11)), {"train": 9})


def test_hugging_face_files_stay_files_and_minus_one_is_no_label(check, frame):
    features = datasets.Features(photo=datasets.Image(), plant=datasets.ClassLabel(names=["reed", "moss", "fern"]))
    train = datasets.Dataset.from_dict({"photo": frame.path, "plant": [2] * 4 + [1] * 4 + [0] * 3 + [-1]}, features)
    data = {"train": train.add_column("batch", [1, 2] * 6), "test": pictures(CLASSES, 1, label=[-1] * 3)}
    dataset = check(data, {"train": 11}, classes=("reed", "moss", "fern"))
    assert dataset.train.names[0].endswith("fern/0.png")
    assert (dataset.manifest.labels.count(None), set(dataset.train.columns["batch"])) == (4, {"1", "2"})


def test_hugging_face_lists_of_class_numbers():
    data = pictures(CLASSES, 1).remove_columns("label").add_column("labels", [[0, 1], [1, 0], [1, 1]])
    data = data.cast_column("labels", datasets.List(datasets.ClassLabel(names=["red fox", "owl"])))
    assert scan(data, Reading(multi_label=True)).labels == [("owl", "red fox"), ("owl", "red fox"), ("owl",)]


@pytest.mark.parametrize("kind", [object, "string", "category"])
def test_a_frame_and_its_series_with_gaps(check, frame, kind):
    frame["label"] = frame["label"].astype(kind)
    frame.loc[[100, 95], "label"] = None
    indexed = frame.set_index("path")
    for data in frame, indexed, indexed.label, (frame.path, frame.label), (frame[["path"]], frame[["label"]]):
        assert len(check(data, {"train": 10}).skipped) == 2
    check((frame.path.tolist(), frame.label.tolist()), {"train": 10})


@pytest.mark.parametrize("kind", [float, "Int64"])
def test_numbers_with_gaps_are_whole_numbers(frame, kind):
    frame["label"] = pd.array([0, 1, None] * 4, kind)
    for data in frame, (frame.path, frame.label), (frame.path, frame.label.to_numpy()):
        assert scan(data).labels == ["0", "1", None] * 4


def test_a_frame_has_the_columns_and_the_options_of_a_table(check, frame):
    frame = frame.rename(columns={"path": "where", "label": "plant"}).assign(usage=["train"] * 11 + ["test"])
    with pytest.raises(CapsulateError, match=r"any of plant, patient\. Choose with --label-column"):
        scan(frame)
    dataset = check(frame, {"train": 11, "test": 1}, label_column="plant", group="patient")
    assert dataset.train.groups.tolist() == dataset.train.columns["patient"].tolist() == list("00110011001")
    check({"train": frame[:11], "val": frame[11:]}, {"train": 11, "val": 1}, label_column="plant")


def test_a_frame_of_arrays_of_pixels_or_of_one_hot_columns(check, frame):
    arrays = [np.asarray(Image.open(path)) for path in frame.path]
    check(frame.drop(columns="path").assign(scan=arrays), {"train": 12})
    flat = pd.DataFrame([array[..., 0].ravel() for array in arrays]).add_prefix("pixel")
    check(pd.concat([flat, frame.label.reset_index(drop=True)], axis=1), {"train": 12})
    check((frame.path, pd.get_dummies(frame.label)), {"train": 12})
    check(frame[["path"]].join(pd.get_dummies(frame.label)), {"train": 12})


def test_several_labels_in_a_frame_stay_whole(frame):
    frame = frame[:3].assign(label=[["red fox", "a|b"], [], ["red fox"]])
    for data in frame, (frame.path, frame.label):
        assert scan(data, Reading(multi_label=True)).labels == [("a|b", "red fox"), (), ("red fox",)]


def test_rows_with_uncertain_cells(noise):
    options = DataOptions(multi_label=True, val_fraction=0)
    rows = [[1, -1], [0, 1], [float("nan"), 0]]
    for labels in rows, torch.tensor(rows):
        dataset = load_dataset(scan((noise(3, 8, 8), labels), options), options)
        assert dataset.train.labels.tolist() == [[1, -1], [0, 1], [-1, 0]]


def test_a_dataset_that_would_fill_the_memory_is_refused_early(monkeypatch):
    monkeypatch.setenv("CAPSULATE_MEMORY_GB", "1")
    with pytest.raises(CapsulateError, match=r"900,000 such images would need about 5\.5 GB.*paths"):
        scan(ImageFolder(CLASSES, 300_000))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda frame: frame[:0], "no images"),
        (lambda frame: frame.assign(path="lost/" + frame.path), "do not exist"),
        (lambda frame: frame.assign(label=None), "no row with both"),
        (lambda frame: frame[["label", "patient"]], "Its columns are label, patient"),
        (lambda frame: ([np.zeros((8, 8)), b"broken"], [0, 1]), "Cannot read image 1 of the data"),
        (lambda frame: frame.label, "--path-column"),
        (lambda frame: (frame.path, [None] * 12), "No training image has a label"),
        (lambda frame: (frame.path, [0.5] * 12), "whole number"),
        (lambda frame: (frame.path, [{"a": 1}] * 12), "whole numbers, names or lists"),
        (lambda frame: pictures(CLASSES).to_iterable_dataset(), "IterableDataset is no data"),
    ],
)
def test_unusable_data_names_its_cause(frame, make, cause):
    with pytest.raises(CapsulateError, match=cause):
        scan(make(frame))


def test_no_library_is_imported_that_the_program_does_not_use():
    program = (
        "import sys, numpy; from capsulate.data import scan; scan((numpy.zeros((2, 8, 8)), [0, 1]));"
        "print(sys.modules.keys() & {'pandas', 'datasets', 'torchvision', 'python_calamine'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
