import numpy as np
import pytest
from sources import load_source

from capsulate.data import DataOptions
from capsulate.errors import CapsulateError

IMAGES, LABELS = np.zeros((4, 8, 8), np.uint8), np.array([1, 0, 1, 0])


@pytest.fixture
def load(tmp_path):
    def load(arrays, **options):
        np.savez(tmp_path / "my data.npz", **arrays)
        return load_source(tmp_path / "my data.npz", DataOptions(val_fraction=0, **options))

    return load


@pytest.mark.parametrize("stored", [lambda x: x, lambda x: x.transpose(0, 3, 1, 2), lambda x: x / 255, np.int32])
@pytest.mark.parametrize("keys", [("images", "labels"), ("X", "y"), ("x_train", "y_train"), ("arr_0", "arr_1")])
def test_layouts_and_types_give_the_same_pixels(load, noise, keys, stored):
    images = noise(4, 6, 9, 3)
    dataset = load({keys[0]: stored(images), keys[1]: LABELS})
    np.testing.assert_array_equal(dataset.train.images.permute(0, 2, 3, 1), images)
    assert (dataset.name, dataset.train.names[3]) == ("my-data", "train/3")


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"y": LABELS[:, None] * 8.0 + 2}, ("2", "10")),
        ({"y": np.eye(2)[LABELS]}, ("0", "1")),
        ({"y": np.array(["é", "a", "é", "a"])}, ("a", "é")),
        ({"y": np.array([b"b", b"a", b"b", b"a"])}, ("a", "b")),
        ({"y": LABELS, "classes": np.array(["zebra", "ant"])}, ("zebra", "ant")),
    ],
)
def test_forms_of_labels(load, arrays, classes):
    dataset = load({"x": IMAGES} | arrays)
    assert (dataset.classes, dataset.train.labels.tolist()) == (classes, [1, 0, 1, 0])


def test_splits_and_a_bad_image(load):
    test = np.stack([np.ones((8, 8)), np.full((8, 8), np.nan)])
    dataset = load({"train_images": IMAGES, "train_labels": LABELS, "test_images": test, "test_labels": [1, 0]})
    assert (dataset.test.labels.tolist(), dataset.skipped[0].name) == ([1], "test/1")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pictures": IMAGES, "y": LABELS}, "it has pictures, y"),
        ({"x": IMAGES, "images": IMAGES, "y": LABELS}, "Keep one"),
        ({"x": IMAGES, "y": LABELS[:3]}, "4 train images but 3 labels"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "empty"),
        ({"x": IMAGES.reshape(4, 64), "y": LABELS}, r"shape \[64\]"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "NaN"),
        ({"x": IMAGES, "y": LABELS / 2}, "one class"),
        ({"x": IMAGES, "y": LABELS + 1, "classes": ["a", "b"]}, "from 0 to 1"),
        ({"x": IMAGES, "y": LABELS, "classes": ["a", "a"]}, "twice"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "could run code"),
    ],
)
def test_unusable_arrays_name_their_cause(load, arrays, cause):
    with pytest.raises(CapsulateError, match=cause):
        load(arrays)


def test_arrays_have_no_groups(load):
    with pytest.raises(CapsulateError, match="--group needs file names"):
        load({"x": IMAGES, "y": LABELS}, group="(.)")


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(CapsulateError, match=r"Cannot read .*cut\.npz"):
        load_source(tmp_path / "cut.npz", DataOptions())
