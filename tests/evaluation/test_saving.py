"""A saved evaluation is whole and current, and costs the user no file."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import capsulate
from capsulate.evaluation import output_folder
from capsulate.evaluation.output_folder import save_files

# Some of what version 0.1.0 wrote for `evaluate --against OTHER --out DIR`.
RELEASED = Path(__file__).parent / "saved-by-0.1.0"
PAPER = Path("paper")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def test_all_is_saved_and_a_later_evaluation_leaves_nothing_stale(trained, photos, command):
    PAPER.mkdir()
    (PAPER / "table.tex").write_text("my own table")
    words = "evaluate", trained.path, photos, "--out", PAPER
    done = command(*words, "--robustness", "--against", trained.path, "--json")
    printed = json.loads(done.out)
    rows = list(csv.DictReader((PAPER / "robustness.csv").read_text().splitlines()))
    assert json.loads((PAPER / "evaluation.json").read_text()) == printed
    assert len(rows) == 15 and float(rows[0]["accuracy"]) == pytest.approx(printed["accuracy"], abs=1e-6)
    for row in rows[1:]:
        assert float(row["accuracy"]) == pytest.approx(printed["robustness"][row["change"]][row["amount"]], abs=1e-6)
    assert "table-2.tex" in done.err

    before = contents(PAPER)
    command(*words, "--split", "train")
    after = contents(PAPER)
    assert before.keys() - after.keys() == {"comparison.csv", "robustness.csv"} and after.keys() < before.keys()
    assert after["table.tex"] == b"my own table" and after["table-2.tex"] != before["table-2.tex"]


def test_a_file_that_the_user_edited_is_neither_replaced_nor_removed():
    save_files(PAPER, {"table.tex": b"old", "by.csv": b"old", "roc.png": b"old"})
    for name in "table.tex", "by.csv":
        (PAPER / name).write_bytes(b"edited")
    assert save_files(PAPER, {"table.tex": b"new"}) == [PAPER / "table-2.tex"]
    assert contents(PAPER) == {"table.tex": b"edited", "by.csv": b"edited", "table-2.tex": b"new"}

    (PAPER / "table.tex").unlink()
    save_files(PAPER, {"table.tex": b"newer"})
    assert contents(PAPER) == {"table.tex": b"newer", "by.csv": b"edited"}


def test_links_and_folders_stay():
    (PAPER / "roc.png").mkdir(parents=True)
    (PAPER / "table.tex").symlink_to("../thesis.tex")
    save_files(PAPER, {"table.tex": b"new", "roc.png": b"new"})
    assert contents(PAPER).keys() == {"table-2.tex", "roc-2.png"}
    assert (PAPER / "table.tex").is_symlink() and not Path("thesis.tex").exists()


def test_an_interrupted_save_disowns_no_file(monkeypatch):
    write = output_folder.write_atomically

    def stop_at_b(path, content):
        if path.name == "b":
            raise KeyboardInterrupt
        write(path, content)

    save_files(PAPER, {"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output_folder, "write_atomically", stop_at_b)
        save_files(PAPER, {"a": b"2", "b": b"2"})
    save_files(PAPER, {"a": b"3", "b": b"3"})
    assert contents(PAPER) == {"a": b"3", "b": b"3"}


def test_a_folder_of_the_release_is_brought_up_to_date_and_loses_nothing(trained, photos):
    shutil.copytree(RELEASED, PAPER)
    (PAPER / "confusion.png").write_bytes(b"my own drawing")
    written = capsulate.load(trained).evaluate(photos).save(PAPER)
    assert contents(PAPER / "earlier") == contents(RELEASED)
    assert contents(PAPER).keys() == {path.name for path in written} | {"confusion.png"}
    assert [path.name for path in written if "-2." in path.name] == ["confusion-2.png"]
