"""A model of deep images applies one range from training to every prediction."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from instruments import scenes, write_classes, write_dicom
from PIL import Image
from toys import QUICK, planned, small_classifier

import capsulate
from capsulate import CapsulateError
from capsulate.sklearn import CapsuleClassifier

LABELS = np.arange(48) % 3
FRAMES = (scenes(48, 22) + (1000 * LABELS[:, None, None] - 1100)).astype(np.int16)
PATIENT = {"PatientName": "Quillfeather^Ottoline", "PatientID": "ZX90417", "InstitutionName": "Marrowgate"}


def write_scans(folder, frames=FRAMES, labels=LABELS):
    def save(path, values):
        patient = PATIENT | {"PatientID": f"{PATIENT['PatientID']}-{path.name}"}
        write_dicom(f"{path}.dcm", (values + 2000).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-2000, **patient)

    return write_classes(folder, frames, labels, save)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("data") / "scans")


@pytest.fixture(scope="module")
def run(scans, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    return capsulate.train(scans, out=out, val_fraction=0.25, learning_rate=0.01, **QUICK | {"epochs": 12})


def test_a_level_is_learnt_and_each_new_frame_is_judged_on_the_same_scale(run):
    classifier = capsulate.load(run)
    assert run.metrics["val_accuracy"] == 1
    assert [classifier.predict(frame[::-1])[0].label for frame in FRAMES[:6]] == list("012012")
    warm = write_scans("warm", FRAMES[LABELS == 2, ::-1], LABELS[LABELS == 2])
    assert classifier.evaluate(warm).accuracy == 1
    assert capsulate.robustness(classifier, warm, rotations=[90], shifts=[], scales=[]).rotation[90] == 1


def test_the_recipe_holds_the_range_so_a_replay_and_fine_tuning_keep_it(run, scans):
    window = capsulate.load(run).preprocessing.range
    assert run.recipe.range == window == pytest.approx((-1080, 1135), abs=10)
    assert planned(recipe=run.path / "recipe.toml").dataset.preprocessing.range == window
    cold = write_scans("cold", FRAMES[LABELS < 2], LABELS[LABELS < 2])
    assert planned(cold, start_from=run.path).dataset.preprocessing.range == window


@pytest.mark.parametrize(
    "flags", [{}, {"range": "image"}, {"range": "-500,500"}, {"fit": "pad"}, {"precision": "auto"}]
)
def test_typing_what_the_run_chose_changes_nothing(scans, flags):
    first = planned(scans, **QUICK, **flags)
    again = planned(**first.recipe.to_dict())
    assert (again.recipe, again.dataset.preprocessing) == (first.recipe, first.dataset.preprocessing)
    assert again.dataset.fingerprint() == first.dataset.fingerprint()
    assert first.recipe.precision == "float32"


def test_nothing_of_a_header_is_kept_or_said(run, scans, command):
    said = command("data", scans)
    assert said.status == 0
    kept = b"".join(file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    assert b"<html" in kept
    for secret in "Quillfeather", "ZX90417", "Marrowgate":
        assert secret.encode() not in kept
        assert secret not in said.out + said.err


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        (["--range", "-1000,400"], 0, ""),
        (["--range=-1e3,4e2", "--pages", "1"], 0, ""),
        (["--range", "IMAGE"], 0, ""),
        (["--range", "400"], 2, "2 values"),
        (["--range", "window"], 2, "LOW,HIGH"),
        (["--range", "9000,9999"], 2, "run from"),
        (["--pages", "0"], 2, "count from 1"),
        (["--pages", "2"], 2, "no page 2"),
    ],
)
def test_the_flags(scans, command, flags, status, text):
    finished = command("data", scans, *flags)
    assert finished.status == status
    assert text in " ".join(finished.err.split())


def test_each_fold_of_a_sweep_has_its_own_range_and_the_sweep_goes_on(scans):
    settings = QUICK | {
        "out": "sweep",
        "folds": 3,
        "epochs": 1,
        "iterations": ["212"],
        "controls": False,
        "report": False,
    }
    windows = [run.recipe.range for run in capsulate.sweep(scans, **settings).runs]
    assert len(set(windows)) > 1
    again = capsulate.sweep(scans, **settings)
    assert [run.recipe.range for run in again.runs] == windows
    assert len(again.table.rows) == 1


def test_one_cause_is_said_once_for_many_files(command):
    folder = write_scans("scans", FRAMES[:12], LABELS[:12])
    for number in range(20):
        (folder / "0" / f"{number}.heic").write_bytes(b"\0\0\0\x18ftypheic")
    said = command("data", folder)
    assert (said.out.count("it is HEIC"), said.err.count("it is HEIC"), said.out.count(".heic")) == (1, 1, 20)


def test_a_deep_model_is_explained_and_timed(run, scans, command):
    assert command("explain", run.path, scans / "0" / "0.dcm", "--out", "maps").status == 0
    assert Image.open(next(Path("maps").iterdir())).width > 100
    assert command("benchmark", "--from", run.path, "--repeats", "1").status == 0


def test_an_ensemble_answers_what_all_its_members_can_read(run, scans):
    small_classifier("cnn", "012").save("bytes.safetensors")
    ensemble = capsulate.load("bytes.safetensors", run)
    skipped = []
    images = [scenes(1, 22)[0], FRAMES[0], FRAMES[1]]
    predictions = ensemble.predict(images, on_unreadable=skipped.append)
    assert predictions == ensemble.predict(images[1:])
    assert [name for name, _ in skipped] == ["image 0"]


def test_predict_takes_bytes_and_binary_files(run, scans):
    classifier, path = capsulate.load(run, run), scans / "1" / "1.dcm"
    [expected] = classifier.predict(path)
    content = path.read_bytes()
    with path.open("rb") as file:
        answers = classifier.predict(content) + classifier.predict(file) + classifier.predict([bytearray(content)])
    answers += classifier.iter_predictions(io.BytesIO(content))
    assert [answer.probabilities for answer in answers] == [expected.probabilities] * 4
    with path.open() as file, pytest.raises(CapsulateError, match="'rb'"):
        classifier.predict(file)


def test_arrays_are_rgb_as_files_are_and_the_help_shows_opencvs_order():
    classifier = small_classifier("cnn", shape=(3, 22, 22))
    red = np.dstack([scenes(1, 22)[0], np.zeros((22, 22, 2), np.uint8)])
    Image.fromarray(red).save("red.png")
    frame = red[..., ::-1].copy()
    from_file, converted, as_it_is = classifier.predict(["red.png", frame[..., ::-1], frame])
    assert from_file.scores == pytest.approx(converted.scores, abs=1e-6)
    assert from_file.scores != pytest.approx(as_it_is.scores, abs=1e-6)
    assert "frame[..., ::-1]" in classifier.predict.__doc__


def test_the_estimator_keeps_a_faint_signal_beside_a_hot_pixel():
    frames = FRAMES * np.float32(1e-3)
    frames[:, 2, 2] = 900
    estimator = CapsuleClassifier(learning_rate=0.01, **QUICK | {"epochs": 12}).fit(frames, LABELS)
    assert estimator.score(frames[:, ::-1], LABELS) > 0.95


def test_a_narrow_channel_is_standardised_beside_a_wide_one():
    bands = np.stack([scenes(48, 22) * 250.0, scenes(48, 22)[::-1] * 0.5], axis=-1)
    plan = planned((bands, LABELS), **QUICK, standardize="dataset")
    inputs = plan.model.standardize(plan.dataset.preprocessing.to_input(plan.dataset.train.images))
    torch.testing.assert_close(inputs.std((0, 2, 3)), torch.ones(2), atol=0.01, rtol=0)
