"""A new model is one file, and its option becomes a flag, a recipe key and a keyword."""

import json
import os
import shutil
from pathlib import Path

import pytest
from toys import python

import capsulate

# It never imports the plugin, which Capsulate must find by its entry point.
PROGRAM = """
import contextlib, io, json, sys

import capsulate
from capsulate.cli import main

photos = sys.argv[1]


def train(*flags):
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            main(["train", photos, "--epochs", "5", "--no-report", *flags])
    except SystemExit as stop:
        return {"status": stop.code, "output": output.getvalue()}


results = {
    "help": train("--help"),
    "too loud": train("--model", "loud", "--loudness", "12", "--out", "refused"),
    "flag": train("--model", "loud", "--loudness", "2", "--out", "flag"),
    "key": train("--recipe", "loud.toml", "--out", "key"),
}
capsulate.train(photos, model="loud", loudness=4, epochs=5, out="keyword", report=False)
results["loudness"] = {run: capsulate.load(run).model.options.loudness for run in ("flag", "key", "keyword")}
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder in which the plugin is installed."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copy(Path(__file__).with_name("loud_plugin.py"), folder)
    metadata = folder / "loud_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: loud-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[capsulate.plugins]\nloud = loud_plugin\n")
    (folder / "loud.toml").write_text('model = "loud"\nloudness = 3\n')
    return folder


@pytest.fixture(scope="module")
def results(folder, photos):
    """What the program found. It has a process of its own, because plugins are loaded once."""
    search_path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        output = python("-c", PROGRAM, photos, PYTHONPATH=search_path, COLUMNS="200")
    return json.loads(output.splitlines()[-1])


def test_the_help_shows_its_option(results):
    [line] = [line for line in results["help"]["output"].splitlines() if "--loudness" in line]
    assert "Multiplies every pose" in line


def test_a_value_past_its_limit_is_refused(results, folder):
    assert results["too loud"]["status"] == 2
    assert "loudness must be at most 11" in results["too loud"]["output"]
    assert not (folder / "refused").exists()


def test_it_trains_by_flag_recipe_key_and_keyword(results, folder):
    assert (results["flag"]["status"], results["key"]["status"]) == (0, 0)
    assert results["loudness"] == {"flag": 2.0, "key": 3.0, "keyword": 4.0}
    for run in results["loudness"]:
        losses = [epoch.train_loss for epoch in capsulate.Run(folder / run).history]
        assert len(losses) == 5 and losses[-1] < losses[0]
