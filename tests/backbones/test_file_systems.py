"""File systems without locks, and files that another program holds for a moment."""

import errno
import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from toys import QUICK, patterns

import capsulate
from capsulate import CapsulateError
from capsulate.data import decoded
from capsulate.files import locked, write_atomically


@pytest.fixture
def run(backbones, photos, monkeypatch):
    """Train with the decoded images and the features on disk, and return the test accuracy."""
    monkeypatch.setenv("CAPSULATE_CACHE", "cache")
    monkeypatch.setattr(decoded, "_SHARE_OF_MEMORY", 0)
    settings = {"backbone": backbones / "dinov2", "epochs": 2, "out": "run", "report": False}
    return lambda: capsulate.train(photos, **settings).metrics["test_accuracy"]


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def without_locks(request, tmp_path, monkeypatch):
    """No file can be locked but temporary ones, until the test empties the list that this returns."""
    fcntl = pytest.importorskip("fcntl")
    if not Path("/proc/self/fd").is_dir():
        pytest.skip("this system does not tell a descriptor's file")
    (tmp_path / "local").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "local"))
    lockable, flock = [tmp_path / "local"], fcntl.flock

    def refusing(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if Path(f"/proc/self/fd/{descriptor}").readlink().parent not in lockable:
            raise OSError(request.param, os.strerror(request.param))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", refusing)
    return lockable


def test_training_needs_no_locks_where_it_writes(without_locks, run):
    assert run() == 1


@pytest.mark.parametrize("has_local_locks", [True, False])
def test_a_second_writer_is_still_kept_out_and_nothing_stays_in_the_folder(without_locks, has_local_locks):
    if not has_local_locks:
        without_locks.clear()
    Path("run").mkdir()
    with locked(Path("run")):
        with pytest.raises(CapsulateError, match="Another process"), locked(Path("run").absolute()):
            pass
        assert not list(Path("run").iterdir())  # which a kill would leave, in the way of another machine
    with locked(Path("run")):
        pass


def test_training_outlasts_a_scanner_that_holds_each_new_file(run, monkeypatch):
    tries, replace = Counter(), Path.replace

    def scanned(path, target):
        tries[target.name] += 1
        if tries[target.name] % 3:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", scanned)
    assert run() == 1
    assert {Path(name).suffix for name in tries} >= {".images", ".safetensors", ".csv", ".json"}


def test_a_run_and_its_copy_of_the_data_appear_although_a_scanner_holds_them(monkeypatch):
    denied, rename = [], Path.rename

    def scanned(path, target):
        if target.name not in denied:
            denied.append(target.name)
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", scanned)
    assert capsulate.train(patterns(3, 20), out="run", report=False, **QUICK).finished
    assert len(denied) == 2


def test_a_file_that_stays_held_gets_a_message_and_keeps_its_content(monkeypatch):
    def held(path, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    Path("table.csv").write_text("old")
    monkeypatch.setattr(Path, "replace", held)
    with pytest.raises(CapsulateError, match="close any program"):
        write_atomically(Path("table.csv"), "new")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
