"""The commands and the Python of every page run as they are printed, in their order, and so does the notebook.

The tests supply the files and the names that a page takes for granted, and shorten its training from outside.
"""

import csv
import runpy
import shlex
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path
from string import Template

import nbformat
import numpy as np
import pytest
import torch
from backbones.conftest import backbones, hub  # noqa: F401
from nbclient import NotebookClient
from pages import WRITTEN, blocks_of
from PIL import Image
from tiny_datasets import sample, use_narrow_recipes, write_belgium, write_cifar, write_idx, write_yale
from toys import ROOT, patterns, write_photos

import capsulate
from capsulate.data.readers.named import NAMED
from capsulate.sweeps.grid import Grid
from capsulate.training import plan

PAGES = [page for page in WRITTEN if any(language in ("sh", "python") for language, _ in blocks_of(page))]
FEW = ("train", 6), ("test", 2)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    for name in "photos", "signs":
        write_photos(root / name, counts=FEW)
    write_photos(root / "large-photos", counts=FEW, side=40)
    shutil.copytree(root / "photos/test/dog", root / "new-photos")
    Image.open(min((root / "new-photos").iterdir())).save(root / "a.jpg")

    rows = [("path", "label", "patient", "hospital", "split")]
    for folder in "scans", "more", "thermal/cold", "thermal/warm":
        (root / folder).mkdir(parents=True)
    for number, image in enumerate(sample(36)[0]):
        label = ("benign", "malignant")[number // 2 % 2]
        hospital, split = ("north", "south")[number // 4 % 2], "train" if number < 28 else "test"
        rows.append((f"scans/{number}.png", label, number // 2, hospital, split))
        Image.fromarray(image).save(root / f"scans/{number}.png")
        Image.fromarray(image).save(root / f"more/{number}.png")
        Image.fromarray(image * np.uint16(4) + 300).save(root / f"thermal/{('cold', 'warm')[number % 2]}/{number}.png")
    with (root / "scans.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows)

    for name in "mnist", "fashion-mnist":
        write_idx(root / "named" / name)
    write_belgium(root / "named/belgium-tsc")
    write_cifar(root / "named/cifar-10")
    write_yale(root / "named/yale-b")
    return root


@pytest.fixture
def shortened(files, backbones, hub, tmp_path, monkeypatch):  # noqa: F811
    """Every run has one epoch, at most two folds and no report, and every named dataset a few images."""
    shutil.copytree(files, Path(), dirs_exist_ok=True)
    monkeypatch.setenv("CAPSULATE_DATA", str(Path("named").absolute()))
    of_sample = NAMED["sample"]
    monkeypatch.setitem(NAMED, "sample", replace(of_sample, read=lambda _: of_sample.read(Path("named/mnist"))))
    hub.publish("microsoft/resnet-50", backbones / "resnet")
    use_narrow_recipes(tmp_path, monkeypatch)
    schedule = plan.with_schedule
    monkeypatch.setattr(plan, "with_schedule", lambda recipe, images: replace(schedule(recipe, images), epochs=1))
    monkeypatch.setattr("capsulate.settings.resolving._FOLDS", 2)
    monkeypatch.setattr("capsulate.api._report_if_possible", lambda *_, **__: None)


def run_commands(text, command):
    variables, all_runs = {}, Grid.runs
    for line in text.splitlines():
        program, *arguments = shlex.split(Template(line).substitute(variables), comments=True)
        if "=" in program:
            variables.update([program.split("=", 1)])
            continue
        if program == "python":
            runpy.run_path(ROOT / arguments[0], run_name="__main__")
            continue
        assert program == "capsulate", line
        with pytest.MonkeyPatch.context() as patch:
            if arguments[0] == "sweep":  # Every run is planned and checked, and the first three train.
                patch.setattr(Grid, "runs", lambda *arguments: dict(islice(all_runs(*arguments).items(), 3)))
            status, out, err = command(*arguments)
        assert status == 0 and out, f"{line}\n{err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs(page, shortened, trained, command, scratch_registries):
    if "--out runs/photos" not in page.read_text(encoding="utf-8"):
        shutil.copytree(trained.path, "runs/photos")
    images, labels = patterns(3, 6)
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, patterns(3, 6, seed=1)))
    names = {"__name__": __name__, "capsulate": capsulate, "images": images, "labels": labels, "torch_dataset": dataset}
    for language, text in blocks_of(page):
        if language == "sh":
            run_commands(text, command)
        elif language == "python":
            exec(text, names)


FEWER_IMAGES = """
from dataclasses import replace
from pathlib import Path

from capsulate.data.readers.named import NAMED

whole = NAMED["sample"]
NAMED["sample"] = replace(whole, read=lambda _: whole.read(Path("few")))
"""


def test_the_notebook_runs():
    write_idx(Path("few"))
    notebook = nbformat.read(ROOT / "examples/first-capsules.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FEWER_IMAGES))
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 5
    assert any("poses [5, 10, 16]" in output.get("text", "") for output in outputs)
    assert "sharpening-212" in outputs[-1].data["text/html"]
