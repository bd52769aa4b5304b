"""Files that released versions wrote. They are never made again: a later version must open them as they are."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import capsulate
from capsulate.inference import model_file
from capsulate.sweeps import sweep
from capsulate.training import state

FORMATS = sorted(Path(__file__).with_name("fixtures").glob("format-*"))
MODELS = [file for folder in FORMATS for file in sorted(folder.glob("*.safetensors"))]
of_each_format = pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)


def test_the_present_format_has_its_files():
    assert FORMATS[-1].name == f"format-{max(model_file.FORMAT, state.FORMAT, sweep.FORMAT)}"


@pytest.mark.parametrize("file", MODELS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_model_file_gives_its_old_answers(file):
    expected = json.loads(file.with_name("expected.json").read_text())[file.stem]
    image = (np.arange(22 * 22).reshape(22, 22) * 37 % 256).astype(np.uint8)
    [prediction] = capsulate.load(file).predict(image)
    assert prediction.scores == pytest.approx(expected["scores"], abs=1e-4)
    assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


@of_each_format
def test_a_sweep_opens(stored):
    [row] = capsulate.Sweep(stored / "sweep").table.rows
    assert (row.configuration, len(row.outcomes[0].history)) == ("normalized-212", 2)


@of_each_format
def test_a_stopped_run_resumes_and_a_recipe_replays_to_the_same_end(stored):
    [finished] = capsulate.Sweep(stored / "sweep").runs
    resumed = capsulate.resume(shutil.copytree(stored / "stopped-run", "run"))
    replayed = capsulate.train(recipe=finished.path / "recipe.toml", report=False)
    for run in resumed, replayed:
        assert run.history[-1].train_loss == pytest.approx(finished.history[-1].train_loss, rel=1e-3)
        assert run.recipe == finished.recipe


@of_each_format
@pytest.mark.parametrize(("key", "value"), [("batch_size", "7"), ("optimizer", '"muon"'), ("epochs", None)])
def test_a_stopped_run_notices_an_edit(stored, key, value):
    recipe = shutil.copytree(stored / "stopped-run", Path("run")) / "recipe.toml"
    recipe.write_text(re.sub(rf"(?m)^{key} = .*", f"{key} = {value}" if value else "", recipe.read_text()))
    with pytest.raises(capsulate.CapsulateError, match=key):
        capsulate.resume("run")


def test_a_sweep_of_format_1_goes_on_with_the_defaults_of_its_time(photos):
    Path("empty.toml").touch()
    settings = {"out": "study", "types": (2, 3, 3), "epochs": 1, "controls": False, "report": False}
    file = capsulate.sweep(photos, recipe="empty.toml", as_is=True, seeds=1, **settings).path / "sweep.json"
    description = json.loads(file.read_text())
    old = {key: value for key, value in description["settings"].items() if key not in ("inset", "finetune", "as_is")}
    file.write_text(json.dumps(description | {"format": 1, "settings": old}))
    for seeds in 2, 3:
        assert [run.recipe.inset for run in capsulate.sweep(photos, seeds=seeds, **settings).runs] == [0] * seeds
