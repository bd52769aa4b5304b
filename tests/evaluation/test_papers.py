"""From a table of patients to the files of a paper."""

import csv
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from layouts import table
from PIL import Image
from sklearn import metrics
from toys import QUICK, as_flags, interrupt_after, patterns

import capsulate

NAMES = "=a_b", "50% <i>$x$", "c&d"
SETTINGS = QUICK | {"epochs": 2, "group": "patient", "label_column": "seen"}


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Forty patients of three images each. A fifth of the labels are wrong, so that no figure is perfect."""
    folder, rows = tmp_path_factory.mktemp("scans"), [["file", "seen", "split", "patient", "Hospital", "guess"]]
    for index, (image, label) in enumerate(zip(*patterns(3, 40), strict=True)):
        Image.fromarray(image).save(folder / f"{index}.png")
        split, place = "train" if index < 90 else "test", ["North", "north", "South"][index // 3 % 3]
        rows.append([f"{index}.png", NAMES[(label + (index % 5 == 0)) % 3], split, index // 3, place, index % 2])
    return table(folder / "scans.csv", rows)


@pytest.fixture(scope="module")
def run(scans):
    return capsulate.train(scans, out=scans.with_name("run"), report=False, **SETTINGS)


def test_evaluate_remembers_the_columns_and_writes_what_its_figures_follow_from(run, scans, command):
    done = command("evaluate", run.path, scans, "--out", "paper", "--by", "hospital", "--json")
    result, rows = json.loads(done.out), rows_of("paper/predictions.csv")
    truth, said = ([row[key].lstrip("'") for row in rows] for key in ("class", "predicted"))
    assert (len(rows), len({row["group"] for row in rows})) == (30, 10)
    assert (
        result["accuracy_interval"][0]
        < result["accuracy"]
        == run.metrics["test_accuracy"]
        < result["accuracy_interval"][1]
    )
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(truth, said, average="macro"))
    assert result["mcc"] == pytest.approx(metrics.matthews_corrcoef(truth, said))
    assert run.evaluation().to_dict()["roc_auc"] == pytest.approx(result["roc_auc"])
    north = [int(row["right"]) for row in rows if row["Hospital"].lower() == "north"]
    assert (list(result["by"]), result["by"]["North"]["accuracy"]) == (["North", "South"], np.mean(north))
    assert [row["images"] for row in rows_of("paper/by.csv")] == ["21", "9"]
    assert "'=a_b" in {row["class"] for row in rows_of("paper/classes.csv")}
    latex = Path("paper/table.tex").read_text()
    assert r"50\% \textless{}i\textgreater{}\$x\$ & " in latex and "10 whole groups" in latex
    for name in "confusion", "roc", "precision-recall", "reliability":
        assert Image.open(f"paper/{name}.png").width == 1020
        assert b"/Type3" not in (content := Path(f"paper/{name}.pdf").read_bytes()) and content.startswith(b"%PDF")
    assert "Choose from seen, split, patient, Hospital" in command("evaluate", run.path, scans, "--by", "ward").err


def test_two_models_are_compared_on_the_same_images(run, scans, trained, command):
    other = capsulate.train(scans, report=False, **SETTINGS | {"epochs": 1, "learning_rate": 1e-9})
    result = json.loads(command("evaluate", run.path, scans, "--against", other.path, "--json").out)["against"]
    assert result["difference"] == pytest.approx(run.metrics["test_accuracy"] - other.metrics["test_accuracy"])
    assert result["conclusion"] in command("evaluate", run.path, scans, "--against", other.path).out
    assert "over 10 groups" in result["conclusion"]
    assert command("evaluate", run.path, scans, "--against", trained.path).status == 2


def test_folds_are_whole_stratified_shared_and_resumed(scans, command, monkeypatch):
    assert "capsulate sweep DATA --folds 3" in command("train", scans, "--folds", 3, *as_flags(SETTINGS)).err
    words = ["sweep", scans, "--folds", 3, "--out", "study", *as_flags(SETTINGS)]
    with monkeypatch.context() as patch:
        interrupt_after(patch, 45)
        assert command(*words).status == 130
    assert 0 < len(capsulate.Sweep("study").runs) < 9
    said = command(*words).out
    assert re.search(r"normalized-212 .* cnn \(.*corrected t-test over 3 folds", said)
    assert [row["second"] for row in rows_of("study/comparisons.csv")] == ["normalized-111", "cnn"]

    ours, control = (rows_of(f"study/evaluations/{name}/predictions.csv") for name in ("normalized-212", "cnn"))
    assert sorted(row["image"] for row in ours) == sorted(f"{index}.png" for index in range(90))
    assert [(row["image"], row["fold"]) for row in ours] == [(row["image"], row["fold"]) for row in control]
    assert len({(row["patient"], row["fold"]) for row in ours}) == 30
    assert all(8 <= count <= 12 for count in Counter((row["class"], row["fold"]) for row in ours).values())
    for fold in "123":
        tested = {row["patient"] for row in ours if row["fold"] == fold}
        chosen_on = {str(int(row["image"][:-4]) // 3) for row in rows_of(f"study/cnn-seed0-fold{fold}/validation.csv")}
        assert chosen_on and not chosen_on & tested
    assert "corrected t-test" in capsulate.Sweep("study")._repr_html_()


def test_a_notebook_shows_tables_in_which_names_stay_text(run):
    assert ">test_accuracy</th>" in run._repr_html_()
    assert ">50% &lt;i&gt;$x$</th>" in run.evaluation()._repr_html_()


def test_the_report_leads_with_the_test_split_and_loads_in_a_browser_without_errors_or_requests(run, command):
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    assert command("report", shutil.copytree(run.path, "run")).status == 0
    address, events = Path("run/report.html").absolute().as_uri(), []
    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program, args=quiet).new_page()
        for event in "console", "pageerror", "requestfailed":
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda request: request.url.startswith((address, "data:")) or events.append(request.url))
        for width in 1200, 360:
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(address)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].filter(image => !image.naturalWidth).length") == 0
        assert page.locator("img[alt='Where the model looked']").count() > 1 and page.locator("i").count() == 0
        assert page.locator("img[alt^='Colour key']").count() == page.locator(".gallery:not(.single)").count() > 0
        headings = page.locator("h2").all_inner_texts()
    assert not events
    assert headings[0] == "Metrics test split" and "Right answers validation split" in headings
    assert all(re.search("test|validation|distrust", heading) for heading in headings)
