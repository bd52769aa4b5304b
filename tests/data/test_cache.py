"""Data that is larger than its share of memory."""

import errno
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from layouts import class_folders, image
from sources import load_source
from toys import QUICK, patterns, weights_of

import capsulate
from capsulate import CapsulateError
from capsulate.data import DataOptions, cache, decoded


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSULATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(decoded, "_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(decoded, "_BYTES_AT_ONCE", 20_000)
    return lambda: sorted(path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock")


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(decoded, "decode_into", lambda *_: pytest.fail("It decodes."))


@pytest.mark.parametrize("kind", ["files", "arrays"])
def test_training_gives_the_same_bits_as_from_memory(photos, request, kind):
    data, settings = photos if kind == "files" else patterns(3, 20), QUICK | {"report": False, "rotate": 5}
    from_memory = capsulate.train(data, **settings)
    shelf = request.getfixturevalue("shelf")
    assert weights_of(capsulate.train(data, **settings)) == weights_of(from_memory)
    assert [path.stat().st_size // (87 * 22 * 22) for path in shelf()] == [1] * (kind == "files")


def test_files_are_decoded_once_for_any_seed_and_as_a_resumed_run_reads_them(photos, shelf, monkeypatch):
    first = load_source(photos, DataOptions())
    assert isinstance(first.train.pixels, np.memmap)
    forbid_decoding(monkeypatch)
    assert load_source(photos, DataOptions(**first.preprocessing.as_options())).fingerprint() == first.fingerprint()
    assert load_source(photos, DataOptions(seed=1)).fingerprint() != first.fingerprint()


def test_a_changed_file_renews_the_cache_and_an_unreadable_one_is_still_named(root, shelf, monkeypatch):
    (class_folders(root, 5) / "moss/1.png").write_bytes(b"broken")
    before, files = load_source(root, DataOptions()), shelf()
    image(root / "fern/0.png", 2)
    after = load_source(root, DataOptions())
    assert after.fingerprint() != before.fingerprint()
    assert len(shelf()) == len(files) == 1
    forbid_decoding(monkeypatch)
    assert [name for name, _ in load_source(root, DataOptions()).skipped] == [str(root / "moss/1.png")]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_stop_or_a_full_disk_leaves_no_file(root, shelf, monkeypatch, fault):
    def write(file, pieces):
        file.write(next(pieces).images.data)
        raise fault

    monkeypatch.setattr(cache, "_write", write)
    with pytest.raises((CapsulateError, KeyboardInterrupt), match=r"No space left.*CAPSULATE_CACHE|^$"):
        load_source(class_folders(root, 5), DataOptions())
    assert not shelf()


def test_what_a_kill_or_damage_leaves_is_replaced(root, shelf):
    expected = load_source(class_folders(root, 5), DataOptions()).fingerprint()
    [file] = shelf()
    file.with_suffix(".partial").write_bytes(half := file.read_bytes()[:9000])
    file.write_bytes(half)
    assert load_source(root, DataOptions()).fingerprint() == expected
    assert shelf() == [file]


@pytest.mark.parametrize("place", [0, 5000, -8, -1])
def test_one_changed_bit_is_noticed(root, shelf, monkeypatch, place):
    (class_folders(root, 5) / "moss/1.png").write_bytes(b"broken")
    expected = load_source(root, DataOptions())
    fingerprint, [file] = expected.fingerprint(), shelf()
    whole = file.read_bytes()
    damaged = bytearray(whole)
    damaged[place] ^= 1
    file.unlink()
    file.write_bytes(damaged)
    found = load_source(root, DataOptions())
    assert (found.fingerprint(), found.skipped, file.read_bytes()) == (fingerprint, expected.skipped, whole)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lists a temporary file until its process ends")
def test_data_from_memory_has_no_file_in_the_cache_that_a_kill_could_leave(shelf, monkeypatch):
    listings, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *arguments: write(*arguments) or listings.append(shelf()))
    capsulate.train(patterns(3, 20), report=False, callbacks=lambda _: listings.append(shelf()), **QUICK)
    assert len(listings) > QUICK["epochs"]
    assert not any(listings)


def test_too_little_disk_is_refused_before_decoding(root, shelf, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e8))
    forbid_decoding(monkeypatch)
    with pytest.raises(CapsulateError, match=r"0\.8 GB of disk space.*--size"):
        load_source(class_folders(root, 5), DataOptions(size=(4096, 4096)))
