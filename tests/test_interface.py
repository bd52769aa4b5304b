"""What a release offered stays, and what a new model offers needs only its own files."""

import shutil
from pathlib import Path

import pytest
from interface import interface
from toys import ROOT, python

RELEASES = sorted((ROOT / "tests/fixtures").glob("interface-*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_no_released_name_parameter_or_flag_is_gone(release, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    released, now = set(release.read_text().splitlines()), set(interface())
    may_be_given = {line.replace("=...)", "=)") for line in now}
    assert released - now - may_be_given == set()
    required = {line for line in now if line.endswith("=)") and line.partition("(")[0] in released}
    assert required - released == set(), "A new parameter needs a default."


NEW_MODEL = """
from dataclasses import dataclass

from capsulate.models.cnn import ConvolutionalNetwork
from capsulate.models.trunks import TrunkOptions
from capsulate.options.declaration import option


@dataclass(frozen=True)
class LoudOptions(TrunkOptions):
    loudness: float = option("Architecture", "Multiplies every logit", 1.0, within=(0, 11))


class Loud(ConvolutionalNetwork):
    name, options_type = "loud", LoudOptions

    def logits(self, images):
        return self.options.loudness * super().logits(images)
"""
USE = """
import contextlib, pathlib, sys, capsulate
from capsulate.cli import main

pathlib.Path("mine.toml").write_text('model = "loud"\\nloudness = 3')
quick = ["train", sys.argv[1], "--epochs", "1", "--no-report"]
flag = "--model loud --loudness"
for words in "--help", f"{flag} 2 --out flag", "--recipe mine.toml --out key", f"{flag} 12":
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(sys.stdout):
        main(quick + words.split())
capsulate.train(sys.argv[1], model="loud", loudness=4, epochs=1, out="keyword", report=False)
print([capsulate.load(run).model.options.loudness for run in ("flag", "key", "keyword")])
"""


def test_a_new_model_is_one_file_and_its_recipe(photos):
    package = shutil.copytree(ROOT / "src/capsulate", Path("new/capsulate"), ignore=shutil.ignore_patterns("*.nb?"))
    (package / "models/loud.py").write_text(NEW_MODEL)
    (package / "training/recipes/default-loud.toml").write_text('model = "loud"')
    said = python("-c", USE, photos, PYTHONPATH="new", COLUMNS="200")
    assert "Multiplies every logit" in said
    assert "loudness must be at most 11" in said
    assert said.endswith("[2.0, 3.0, 4.0]\n")
