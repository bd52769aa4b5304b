import gzip
import hashlib
import io
import shutil
import socket
import struct
import tarfile
import threading
import time
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.resources import files

import numpy as np
import pytest
from sources import load_source

from capsulate.data import SAMPLE, DataOptions, Preprocessing, summarize
from capsulate.data.readers.named import NAMED
from capsulate.errors import CapsulateError

ALL = DataOptions(val_fraction=0)


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def publish(served, monkeypatch):
    """Point a dataset at a server on loopback, with the checksums that the served files have now."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(name, port=server.server_port, **changes):
        def local(download):
            checksum = hashlib.sha256((served / download.name).read_bytes()).hexdigest()
            return replace(download, url=f"http://127.0.0.1:{port}/{download.name}", checksum=checksum, **changes)

        monkeypatch.setitem(NAMED, name, replace(NAMED[name], downloads=tuple(map(local, NAMED[name].downloads))))

    yield publish
    server.shutdown()
    server.server_close()


@pytest.fixture
def digits(served, noise):
    images = noise(20, 28, 28)
    for prefix in ("train", "t10k"):
        content = struct.pack(">4I", 2051, 20, 28, 28) + images.tobytes()
        (served / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        content = struct.pack(">2I", 2049, 20) + bytes(range(10)) * 2
        (served / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(content))
    return images


def test_the_sample_is_balanced_small_and_credited():
    dataset = load_source(SAMPLE, DataOptions())
    assert summarize(dataset).counts == {"train": (630,) * 10, "val": (70,) * 10, "test": (200,) * 10}
    assert (dataset.source, dataset.preprocessing) == ("sample", Preprocessing(28, 28, 1))
    assert dataset.classes[dataset.test.labels[0]] == "Ankle boot"
    folder = files("capsulate.data") / "sample"
    assert sum(len(file.read_bytes()) for file in folder.iterdir()) <= 4_000_000
    assert "Zalando SE" in (folder / "README.md").read_text()


@pytest.mark.parametrize(("name", "second_class"), [("mnist", "1"), ("fashion-mnist", "Trouser")])
def test_a_download_happens_once(publish, served, digits, name, second_class):
    publish(name)
    dataset = load_source(name, ALL)
    np.testing.assert_array_equal(dataset.train.images[:, 0], digits)
    assert (dataset.test.labels.tolist(), dataset.classes[1]) == ([*range(10)] * 2, second_class)
    shutil.rmtree(served)
    assert load_source(name.upper(), ALL).fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda file: file.write_bytes(b"<html>"), "checksum"), (lambda file: file.unlink(), "404")]
)
def test_a_bad_download_leaves_nothing(publish, served, digits, data_home, spoil, cause):
    publish("mnist")
    spoil(served / "train-images-idx3-ubyte.gz")
    with pytest.raises(CapsulateError, match=cause):
        load_source("mnist", ALL)
    assert {path.name for path in (data_home / "mnist").iterdir()} <= {".lock"}


def test_offline_one_message_says_which_files_go_where(publish, served, digits, data_home):
    (data_home / "mnist").mkdir(parents=True)
    shutil.copy(served / "t10k-labels-idx1-ubyte.gz", data_home / "mnist")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        publish("mnist", deaf.getsockname()[1])
        with pytest.raises(CapsulateError, match="connection failed") as caught:
            load_source("mnist", ALL)
    first, *addresses = str(caught.value).splitlines()
    assert str(data_home / "mnist") in first
    assert [address.split("/")[-1][:12] for address in addresses] == ["train-images", "train-labels", "t10k-images-"]


def test_files_in_place_are_judged_by_their_format(served, digits, data_home):
    (data_home / "mnist").mkdir(parents=True)
    for file in served.iterdir():
        (data_home / "mnist" / file.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(file.read_bytes()))
    for source in ("mnist", data_home / "mnist"):
        np.testing.assert_array_equal(load_source(source, ALL).test.images[:, 0], digits)
    cut = data_home / "mnist" / "train-images.idx3-ubyte"
    cut.write_bytes(cut.read_bytes()[:-1])
    with pytest.raises(CapsulateError, match=r"train-images\.idx3-ubyte: it is not a complete"):
        load_source("mnist", ALL)


def test_cifar_is_unpacked_and_read_by_planes(publish, served, noise):
    images = noise(10, 3, 32, 32)
    batch = b"".join(bytes([label]) + image.tobytes() for label, image in enumerate(images))
    with tarfile.open(served / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))
    publish("cifar-10")
    dataset = load_source("cifar10", ALL)
    np.testing.assert_array_equal(dataset.test.images, images)
    assert (len(dataset.train), dataset.classes[dataset.test.labels[3]]) == (50, "cat")


def test_belgium_is_checked_by_its_image_counts(publish, served, root, write, data_home):
    for part in ("Training", "Testing"):
        write(*(f"{part}/0000{c}/0000{p}_00000.ppm" for c in range(2) for p in range(2)))
        shutil.make_archive(served / f"BelgiumTSC_{part}", "zip", root, part)
    publish("belgium-tsc")
    with pytest.raises(CapsulateError, match="4 images, not 4575"):
        load_source("belgium-tsc", ALL)
    assert {path.name for path in (data_home / "belgium-tsc").iterdir()} - {".lock"} == {"BelgiumTSC_Training.zip"}
    publish("belgium-tsc", images=4)
    assert load_source("belgium-tsc", ALL).test.images.shape == (4, 3, 40, 40)


def test_yale_says_where_its_folder_goes(data_home):
    with pytest.raises(CapsulateError, match=f"CroppedYale in {data_home / 'yale-b'}"):
        load_source("yale-b", ALL)


def test_a_download_that_breaks_off_is_tried_again(publish, digits, monkeypatch):
    copy, broken = SimpleHTTPRequestHandler.copyfile, set()

    def breaking(handler, source, target):
        copy(handler, source, target) if broken else target.write(source.read(5))
        broken.add(handler.path)

    monkeypatch.setattr(SimpleHTTPRequestHandler, "copyfile", breaking)
    publish("mnist")
    np.testing.assert_array_equal(load_source("mnist", ALL).train.images[:, 0], digits)
