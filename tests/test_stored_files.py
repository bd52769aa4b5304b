"""Files that released versions wrote. They are never made again: a later version must open them as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import capsulate

STORED = Path(__file__).with_name("fixtures") / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_file_gives_its_old_answers(name):
    image = (np.arange(22 * 22).reshape(22, 22) * 37 % 256).astype(np.uint8)
    [prediction] = capsulate.load(STORED / f"{name}.safetensors").predict(image)
    assert prediction.scores == pytest.approx(EXPECTED[name]["scores"], abs=1e-4)
    assert prediction.probabilities == pytest.approx(EXPECTED[name]["probabilities"], abs=1e-4)


def test_a_sweep_opens():
    [row] = capsulate.Sweep(STORED / "sweep").table.rows
    assert (row.configuration, len(row.outcomes[0].history)) == ("normalized-212", 2)


def test_a_stopped_run_resumes_and_a_recipe_replays_to_the_same_end():
    [finished] = capsulate.Sweep(STORED / "sweep").runs
    resumed = capsulate.resume(shutil.copytree(STORED / "stopped-run", "run"))
    replayed = capsulate.train(recipe=finished.path / "recipe.toml", report=False)
    for run in resumed, replayed:
        assert run.history[-1].train_loss == pytest.approx(finished.history[-1].train_loss, rel=1e-3)
        assert run.recipe == finished.recipe
