import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from toys import SMALL, python, small_classifier, weights_of

import capsulate
from capsulate import CapsulateError
from capsulate.inference.tensor_file import read_tensors, write_tensors
from capsulate.options.rules import PRESENT_FORMAT as FORMAT


def rewrite(source, target, **changes):
    description, weights = read_tensors(source, "model", FORMAT)
    write_tensors(Path(target), "model", description | changes, weights)


def test_a_new_process_gives_the_same_scores_from_the_path_alone():
    images, expected = torch.rand(2, 3, 22, 25), {}
    cases = {name: (name, {}) for name in SMALL}
    cases["changed"] = "matrix", {"variant": "hinton", "iterations": (3, 1, 2), "routing": {"variance_floor": 0.3}}
    cases["poses"] = "matrix", {"pose_size": 3, "trunk": "residual", "trunk_widths": (4, 4)}
    for label, (name, options) in cases.items():
        classifier = small_classifier(name, shape=(3, 22, 25), standardize="dataset", **options)
        classifier.model.standardize.fit(images)
        classifier.save(f"{label}.model")
        expected[label] = classifier.model(images).tolist()
    torch.save(images, "images.pt")
    script = """
import json, pathlib, torch, capsulate
images = torch.load("images.pt")
print(json.dumps({path.stem: capsulate.load(path).model(images).tolist() for path in pathlib.Path().glob("*.model")}))
"""
    assert json.loads(python("-c", script)) == expected


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_says_so(trained, kept):
    Path("model").write_bytes(weights_of(trained)[:kept])
    with pytest.raises(CapsulateError, match="truncated"):
        capsulate.load("model")


def test_a_foreign_file_says_so_and_runs_no_code(trained, photos):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    Path("pickled").write_bytes(pickle.dumps(Payload()))
    torch.save(Payload(), "torch.pt")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, "other.safetensors")
    for path in (
        "pickled",
        "torch.pt",
        "other.safetensors",
        next(photos.rglob("*.png")),
        trained.path / "state.safetensors",
    ):
        with pytest.raises(CapsulateError, match="not a Capsulate model file"):
            capsulate.load(path)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": FORMAT + 1}, f"newer format {FORMAT + 1}.*Upgrade"),
        ({"model": "os.system"}, "Unknown model"),
        ({"classes": ["a", "b"]}, "damaged"),
        ({"temperature": 0}, "damaged"),
        ({"options": None}, "damaged"),
        ({"preprocessing": {}}, "Preprocessing must give"),
    ],
)
def test_a_changed_description_gets_a_message(trained, changes, message):
    rewrite(trained.path / "model.safetensors", "model", **changes)
    with pytest.raises(CapsulateError, match=message):
        capsulate.load("model")


def test_a_missing_model_gets_a_message(photos):
    with pytest.raises(CapsulateError, match="Cannot read the model file"):
        capsulate.load("nothing")
    with pytest.raises(CapsulateError, match=r"holds no model\.safetensors"):
        capsulate.load(photos)
