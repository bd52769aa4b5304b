"""A report that is written again after the data has changed."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from toys import QUICK, patterns

import capsulate
from capsulate.reports import run_report


@pytest.fixture
def run(photos):
    capsulate.train(shutil.copytree(photos, "photos"), out="run", **QUICK | {"epochs": 1})
    with Path("run/validation.csv").open() as file:
        return [row["image"] for row in csv.DictReader(file)]


def test_new_images_do_not_change_which_are_scored(run, command, monkeypatch):
    for name in "cat", "dog", "owl":
        shutil.copy(f"photos/test/{name}/{['cat', 'dog', 'owl'].index(name)}.png", f"photos/train/{name}/00.png")
    scored, mistakes = [], run_report.mistakes
    monkeypatch.setattr(run_report, "mistakes", lambda *given: scored.extend(given[1].names) or mistakes(*given))
    assert command("report", "run").status == 0
    assert scored == run


def test_without_its_images_the_good_report_is_kept(run, command):
    good = Path("run/report.html").read_text()
    Path("photos", run[2]).rename("aside.png")
    assert run[2] in command("report", "run").err
    Path("aside.png").rename(Path("photos", run[2]))
    Path("photos").rename("moved")
    assert "--data" in command("report", "run").err
    assert Path("run/report.html").read_text() == good
    Path("run/report.html").unlink()
    command("report", "run", "--data", "moved")
    assert Path("run/report.html").read_text() == good


def test_arrays_that_were_rewritten_keep_the_good_report(command):
    np.savez("data.npz", *patterns(3, 20))
    good = (capsulate.train("data.npz", out="run", **QUICK | {"epochs": 1}).path / "report.html").read_text()
    np.savez("data.npz", *(array[::-1] for array in patterns(3, 20)))
    assert "have changed" in command("report", "run").err
    assert Path("run/report.html").read_text() == good


def test_a_run_without_a_manifest_is_reported_on_the_images_that_it_listed(run, command, monkeypatch):
    Path("run/manifest.json").unlink()
    test_new_images_do_not_change_which_are_scored(run, command, monkeypatch)
