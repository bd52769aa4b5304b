"""`predict --sort` copies images into a folder for each class, and harms no file."""

import errno
import json
import shutil
import unicodedata
from pathlib import Path, PureWindowsPath

import pytest
from PIL import Image
from toys import patterns, small_classifier

import capsulate
from capsulate.cli.sorting import Sorter
from capsulate.inference import Prediction
from capsulate.tasks import Calibration, Curve
from capsulate.tasks.calibration import MULTILABEL

AWKWARD_CLASSES = [
    *("a/b", "a\\b", "a_b", "../out", "/out", "C:out", ".", "..", "", " ", ".hidden", "end.", "line\nbreak"),
    *("CON", "nul.txt", "com1", "Cat", "cat", "CAT", "cat-2", "caf\u00e9", "cafe\u0301"),
    *("rejected", "_rejected", "_Rejected", "_no_label", "é" * 300, "é" * 301, "x" * 199 + ".y"),
]


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def sort_as_cats(*paths):
    sorter = Sorter(Path("sorted"), ["cat"])
    for path in paths:
        sorter.add(Prediction(path, "cat", {}, {}, labels=("cat",)))
    return contents("sorted/cat")


@pytest.fixture
def inbox(photos):
    return shutil.copytree(photos / "test", Path("inbox"))


def test_each_image_is_copied_to_its_class_or_to_the_rejected(trained, inbox, command):
    Image.fromarray(255 - patterns(3, 1)[0][0]).save("inbox/strange.png")
    write("inbox/broken.png", b"no image")
    before = contents(inbox)
    done = command("predict", trained.path, inbox, "--sort", "sorted", "--reject", "--json")
    answers = {Path(line["path"]): line["label"] for line in map(json.loads, done.out.splitlines())}
    expected = {f"{label or '_rejected'}/{path.name}": path.read_bytes() for path, label in answers.items()}
    assert (done.status, len(answers), contents(inbox)) == (1, 16, before)
    assert contents("sorted") == expected
    assert "_rejected/strange.png" in expected and len({name.split("/")[0] for name in expected}) > 2


def test_several_labels_give_a_copy_each_and_none_gives_one(inbox, command):
    classifier = small_classifier("cnn")
    for thresholds, folders in ((0.001, 0.999, 0.001), ["cat", "owl"]), ((0.999, 0.999, 0.999), ["_no_label"]):
        classifier.calibration = Calibration(MULTILABEL, Curve(thresholds=thresholds))
        classifier.save("model.safetensors")
        assert command("predict", "model.safetensors", inbox, "--sort", folders[0]).status == 0
        assert sorted(path.name for path in Path(folders[0]).iterdir()) == folders
        assert len(contents(folders[0])) == 15 * len(folders)


@pytest.mark.parametrize("target", ["sorted", "inbox/sorted", "inbox/cat/../sorted", "link", "."])
def test_a_second_run_makes_no_second_copies(trained, inbox, command, target):
    Path("inbox/linked").mkdir()
    Path("link").symlink_to("inbox/linked")
    first = command("predict", trained.path, inbox, "--sort", target)
    after_first = contents(".")
    second = command("predict", trained.path, inbox, "--sort", target)
    assert (first.status, second.status, second.out) == (0, 0, first.out)
    assert len(after_first) == 30 and contents(".") == after_first


def test_a_folder_can_be_sorted_into_itself(trained, photos, command):
    shutil.copytree(photos / "test/cat", "inbox")
    for _ in range(2):
        assert len(command("predict", trained.path, "inbox", "--sort", "inbox").out.splitlines()) == 5
    assert len(contents("inbox")) == 10
    refused = command("predict", trained.path, photos / "test", "--sort", photos / "test")
    assert refused.status == 2 and "Give another folder as --sort" in refused.err


def test_every_class_gets_a_folder_of_its_own_that_any_disk_allows():
    sorter = Sorter(Path("deep/sorted"), AWKWARD_CLASSES)
    for number, label in enumerate([*AWKWARD_CLASSES, None]):
        write(f"inbox/{number}.png", b"image")
        sorter.add(Prediction(f"inbox/{number}.png", label, {}, {}, labels=() if label is None else (label,)))
    folder_of = {int(path.stem): path.parent for path in Path("deep").rglob("*.png")}
    names = [folder_of[number].name for number in range(len(AWKWARD_CLASSES) + 1)]
    assert {folder.parent for folder in folder_of.values()} == {Path("deep/sorted")}
    assert len({unicodedata.normalize("NFC", name).lower() for name in names}) == len(names)
    for name in names:
        assert name == name.strip(". ") and name.isprintable() and not set(name) & set('<>:"/\\|?*')
        assert PureWindowsPath(name).stem.upper() not in ("CON", "NUL", "COM1")
    named = dict(zip([*AWKWARD_CLASSES, None], names, strict=True))
    assert (named["a_b"], named["rejected"], named[None]) == ("a_b", "rejected", "_rejected")


@pytest.mark.parametrize("name", ["1.png", "frame-2.png", "x" * 251 + ".png", "no-suffix"], ids=len)
def test_images_of_one_name_are_all_kept_beside_the_users_own(name):
    images = {f"a/{name}": b"first", f"b/{name}": b"other", f"c/{name}": b"first"}
    for path, content in images.items():
        write(path, content)
    write(f"sorted/cat/{name}", b"users")
    copies = sort_as_cats(*images, f"b/../a/{name}")
    assert copies[name] == b"users" and sorted(copies.values()) == [b"first", b"first", b"other", b"users"]
    assert sort_as_cats(*reversed(images)) == copies

    Path("sorted/cat", name).unlink()
    del copies[name]
    assert sort_as_cats(*images) == copies


def test_nothing_is_written_through_a_link_or_over_a_file(trained, inbox, command):
    write("1.png", b"image")
    Path("sorted/cat").mkdir(parents=True)
    Path("sorted/cat/1.png").symlink_to("../../missing.png")
    assert sort_as_cats("1.png") == {"1-2.png": b"image"} and not Path("missing.png").exists()

    write("blocked/owl", b"notes")
    done = command("predict", trained.path, inbox, "--sort", "blocked")
    assert (done.status, contents("blocked")) == (2, {"owl": b"notes"}) and "is not a folder" in done.err


def test_a_full_disk_leaves_no_half_of_an_image(monkeypatch):
    def copy_half(_, target):
        target.write_bytes(b"ima")
        raise OSError(errno.ENOSPC, "No space left on device")

    write("1.png", b"image")
    monkeypatch.setattr(shutil, "copy2", copy_half)
    with pytest.raises(capsulate.CapsulateError, match="No space left"):
        sort_as_cats("1.png")
    assert contents("sorted") == {}
