"""MultiMNIST, affNIST and smallNORB, on files that are written here to their formats."""

import gzip
import zipfile

import numpy as np
import pytest
import torch
from scipy.io import savemat
from sources import load_source
from toys import QUICK, weights_of

import capsulate
from capsulate import CapsulateError
from capsulate.data import DataOptions, Preprocessing, load_split


def test_multimnist_overlays_two_classes_of_one_split_and_draws_afresh(mnist):
    dataset, generator = load_source("multimnist", DataOptions()), torch.Generator().manual_seed(0)
    train = dataset.train
    again = dataset.redraw(train.images, train.labels, generator)
    assert train.shape[1:] == (1, 36, 36) and not torch.equal(again, train.images)
    for images, labels, side in (
        (train.images, train.labels, 12),
        (again, train.labels, 12),
        (dataset.test.images, dataset.test.labels, 10),
    ):
        for image, row in zip(images[:, 0], labels, strict=True):
            first, second = (100 + 10 * row.nonzero().flatten()).tolist()
            assert set(image.unique().tolist()) <= {0, first, second, min(255, first + second)}
            assert (image == first).sum() + (image == min(255, first + second)).sum() == side**2
            assert image[8 : 16 + side, 8 : 16 + side].sum() == image.sum()
    assert load_source("multimnist", DataOptions(seed=3)).fingerprint() == dataset.fingerprint()
    runs = [capsulate.train("multimnist", report=False, **QUICK | {"epochs": 1}) for _ in range(2)]
    assert weights_of(runs[0]) == weights_of(runs[1]) and runs[0].recipe.multi_label


def test_without_the_real_affnist_an_imitation_bears_its_own_name(mnist, capsys):
    dataset = load_source("affnist", DataOptions())
    assert dataset.name == dataset.source == "affnist-imitation" and "imitation" in capsys.readouterr().err
    ink = dataset.test.images.sum((1, 2, 3)) / (100 * (100 + 10 * dataset.test.labels))
    assert 0.8**2 - 0.02 < ink.min() < 0.85 and 1.15 < ink.max() < 1.2**2 + 0.02
    columns = (dataset.test.images[:, 0].any(1).byte()).argmax(1)
    assert columns.min() < 4 and columns.max() > 22
    shifted = dataset.redraw(dataset.train.images, dataset.train.labels, torch.Generator().manual_seed(0))
    assert torch.equal(shifted.sum((2, 3)), dataset.train.images.sum((2, 3)))
    assert set(shifted[:, 0].any(1).byte().argmax(1).tolist()) == set(range(8, 21))


@pytest.mark.parametrize("zipped", [False, True])
def test_the_real_affnist_is_read_row_after_row(mnist, data_home, noise, zipped):
    images, folder = noise(7, 40, 40), data_home / "affnist"
    folder.mkdir()
    savemat(
        "test.mat" if zipped else folder / "test.mat",
        {"affNISTdata": {"image": images.reshape(7, -1).T, "label_int": np.arange(7)[None]}},
    )
    if zipped:
        with zipfile.ZipFile(folder / "test.mat.zip", "w") as archive:
            archive.write("test.mat")
    dataset = load_source("affnist", DataOptions())
    assert (dataset.name, dataset.test.labels.tolist()) == ("affnist", list(range(7)))
    np.testing.assert_array_equal(dataset.test.images[:, 0], images)


@pytest.fixture
def smallnorb(data_home, noise):
    (folder := data_home / "smallnorb").mkdir(parents=True)
    index, images = np.arange(162), noise(162, 2, 96, 96)
    facts = np.stack([4 + index // 5 % 2, index % 9, 2 * (index // 9), index % 6], 1)
    for stem in "5x46789x9x18x6x2x96x96-training", "5x01235x9x18x6x2x96x96-testing":
        for kind, array in ("dat", images), ("cat", (index % 5).astype("<i4")), ("info", facts.astype("<i4")):
            header = [0x1E3D4C55 if kind == "dat" else 0x1E3D4C54, array.ndim, *array.shape, *[1] * (3 - array.ndim)]
            content = np.array(header, "<i4").tobytes() + array.tobytes()
            (folder / f"smallnorb-{stem}-{kind}.mat.gz").write_bytes(gzip.compress(content, 0))
    return images


def test_smallnorb_and_its_novel_views(smallnorb, data_home):
    whole = load_source("smallnorb", DataOptions(size=(96, 96), val_fraction=0))
    assert whole.classes == ("animal", "human", "airplane", "truck", "car")
    np.testing.assert_array_equal(whole.test.images, smallnorb)
    for name, familiar in ("azimuth", {"300", "320", "340", "0", "20", "40"}), ("elevation", {"30", "35", "40"}):
        train = load_source(f"smallnorb-{name}", DataOptions(val_fraction=0)).train
        assert (train.shape, set(train.columns[name])) == ((54, 2, 48, 48), familiar)
        assert (
            load_split(f"smallnorb-{name}", Preprocessing(8, 8, 2), whole.classes).columns["view"] == "novel"
        ).sum() == 108
    file = next((data_home / "smallnorb").glob("*testing-info*"))
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes())[:-4]))
    with pytest.raises(CapsulateError, match="not a complete file of smallNORB"):
        load_source("smallnorb", DataOptions())
