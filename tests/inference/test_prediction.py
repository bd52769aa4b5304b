import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import small_classifier

import capsulate
from capsulate import CapsulateError, Classifier, Ensemble
from capsulate.tasks import MULTICLASS


def values(predictions, kind):
    return np.array([[getattr(each, kind)[name] for name in ("cat", "dog", "owl")] for each in predictions])


def test_paths_pil_images_and_arrays_agree(trained, photos):
    classifier, path = capsulate.load(trained), photos / "test/dog/1.png"
    array = np.asarray(Image.open(path))
    forms = [
        path,
        str(path),
        Image.open(path).convert("RGB"),
        array,
        array[..., None],
        array / 255,
        torch.tensor(array),
    ]
    predictions = classifier.predict(forms) + classifier.predict(np.stack([array] * 2))
    assert [each.label for each in predictions] == ["dog"] * 9
    assert [each.path for each in predictions] == [str(path)] * 2 + [None] * 7
    expected = classifier.model(torch.tensor(array)[None, None] / 255).detach().numpy()
    np.testing.assert_allclose(values(predictions, "scores"), expected.repeat(9, 0), atol=1e-5)
    np.testing.assert_allclose(values(predictions, "probabilities").sum(1), 1)


def test_exif_rotation_is_honoured_in_prediction(trained, photos):
    upright, exif = Image.open(photos / "test/dog/1.png"), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save("turned.png", exif=exif)
    first, second = capsulate.load(trained).predict([upright, "turned.png"])
    assert first.scores == pytest.approx(second.scores, abs=1e-6)


def test_an_unreadable_image_is_an_error_unless_it_is_taken(trained, photos):
    shutil.copytree(photos / "test/cat", "some")
    Path("some/1.png").write_bytes(b"no image")
    classifier, skipped = capsulate.load(trained), []
    with pytest.raises(CapsulateError, match=r"some/1\.png"):
        classifier.predict("some")
    predictions = classifier.predict(["some", "missing.jpg"], on_unreadable=skipped.append)
    assert [each.path for each in predictions] == [f"some/{index}.png" for index in (0, 3, 6, 9, 12)]
    assert [name for name, _ in skipped] == ["some/1.png", "missing.jpg"]


@pytest.mark.parametrize(
    ("images", "message"), [(3, "not int"), (".", "no image"), (np.zeros((3, 22, 22)), "may be one")]
)
def test_what_is_no_image_is_refused(trained, images, message):
    with pytest.raises(CapsulateError, match=message):
        capsulate.load(trained).predict(images)


def test_evaluation_goes_by_name_where_a_class_is_missing(trained, photos):
    shutil.copytree(photos / "test/owl", "some/owl")
    assert capsulate.load(trained).evaluate("some").confusion == ((0, 0, 0), (0, 0, 0), (0, 0, 5))


@pytest.mark.parametrize("temperature", [0.001, 0.3, 5])
def test_the_temperature_that_drew_the_labels_is_found(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert MULTICLASS.fit(logits * temperature, labels).temperature == pytest.approx(temperature, rel=0.03)


def test_an_ensemble_of_different_architectures_sizes_and_class_orders(photos):
    members = small_classifier(), small_classifier("capsnet", ("owl", "cat", "dog"), (3, 24, 20))
    alone = [member.predict(photos / "test") for member in members]
    mean, total = (
        sum(values(each, "probabilities") for each in alone) / 2,
        sum(values(each, "scores") for each in alone),
    )
    for combine, kind, expected in ("probabilities", "probabilities", mean), ("scores", "scores", total):
        ensemble = Ensemble(members, combine)
        predictions = ensemble.predict(photos / "test")
        np.testing.assert_allclose(values(predictions, kind), expected, atol=1e-6)
        assert [each.label for each in predictions] == [ensemble.classes[index] for index in expected.argmax(1)]
        correct = [each.label == Path(each.path).parent.name for each in predictions]
        assert ensemble.evaluate(photos).accuracy == np.mean(correct)


def test_an_ensemble_refuses_other_classes(trained):
    small_classifier(classes=("cat", "dog", "fox")).save("other")
    with pytest.raises(CapsulateError, match="different classes: only one knows 'fox', 'owl'"):
        capsulate.load(trained, "other")


def test_a_classifier_needs_a_name_for_each_class():
    with pytest.raises(CapsulateError, match="3 classes"):
        Classifier(small_classifier().model, ["a", "a", "b"])
