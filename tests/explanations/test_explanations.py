from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from toys import SMALL, small_classifier

import capsulate


def cluttered(count, seed):
    """A digit anywhere among strokes, its value, and its box."""
    random, images, boxes = np.random.default_rng(seed), [], []
    for index in range(count):
        pen = ImageDraw.Draw(image := Image.new("L", (44, 44)))
        for start in random.integers(0, 44, (4, 2)):
            pen.line([*start, *(start + random.integers(-4, 5, 2))], 255, 2)
        place, digit = tuple(random.integers(0, 25, 2)), "0348"[index % 4]
        pen.text(place, digit, 255, font_size=22, stroke_width=0.6, anchor="lt")
        images.append(np.asarray(image))
        boxes.append(pen.textbbox(place, digit, font_size=22, stroke_width=1, anchor="lt"))
    return np.stack(images), np.array(list("0348"))[np.arange(count) % 4], np.array(boxes)


def test_the_peak_is_on_the_digit_and_depends_on_the_weights():
    settings = {"trunk_widths": (8, 24, 32), "types": (4, 8), "padding": 1, "epochs": 4, "inset": 0, "report": False}
    classifier = capsulate.load(capsulate.train(cluttered(1200, 0)[:2], **settings))
    images, labels, boxes = cluttered(80, 1)
    trained = capsulate.explain(classifier, list(images))
    right = np.array([each.label for each in trained]) == labels
    assert right.mean() > 0.8

    def on_the_digit(explanations):
        rows, columns = np.divmod([each.routed.argmax() for each in explanations], 44)
        left, top, beyond, below = boxes.T
        return ((left <= columns) & (columns <= beyond) & (top <= rows) & (rows <= below))[right].mean()

    assert on_the_digit(trained) >= 0.9
    torch.manual_seed(0)
    for parameter in classifier.model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter.std().item())
    random = capsulate.explain(classifier, list(images))
    assert on_the_digit(random) < on_the_digit(trained) - 0.2
    assert np.mean([a.routed.argmax() != b.routed.argmax() for a, b in zip(trained, random, strict=True)]) > 0.6


def test_grad_cam_by_its_definition():
    classifier, image = small_classifier("cnn"), torch.rand(1, 1, 22, 22).mul(255).round() / 255
    model = classifier.model
    features = model.trunk(image)
    logits = model.head(model.convolutional(features).mean((2, 3)))[0]
    [gradient] = torch.autograd.grad(logits.max() - logits.mean(), features)
    expected = sum(each.mean() * maps for each, maps in zip(gradient[0], features[0], strict=True)).relu().detach()
    [explanation] = capsulate.explain(classifier, image)
    assert explanation.routed is None and expected.any()
    np.testing.assert_allclose(explanation.map[::2, ::2], expected / expected.max(), atol=1e-4)


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in SMALL), ("matrix", {"iterations": (2, 2, 1)})])
def test_every_model_has_a_map(name, options):
    classifier, image = (
        small_classifier(name, shape=(3, 22, 27), **options),
        np.random.default_rng(0).random((22, 27, 3)),
    )
    for key, parameter in classifier.model.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * ("router" in key or key == "head.weight")
    [explanation] = capsulate.explain(classifier, image)
    assert explanation.label == classifier.predict(image)[0].label
    assert explanation.map.shape == explanation.grad_cam.shape == (22, 27)
    assert (explanation.routed is None) == bool(
        options or name in ("cnn", "dcnet++", "efficient-capsnet", "aff-capsnet")
    )


def test_the_command_writes_a_picture_for_each_image_and_replaces_none_of_the_users(trained, photos, command):
    for name in "cat", "dog":
        Path(name).mkdir()
        Image.open(next((photos / "test" / name).iterdir())).save(f"{name}/1.png")
    Path("broken.jpg").touch()
    original = Path("cat/1.png").read_bytes()
    done = command("explain", trained.path, "cat/1.png", "broken.jpg", "dog", "--out", "cat")
    assert (done.status, "broken.jpg" in done.err, Path("cat/1.png").read_bytes()) == (1, True, original)
    assert sorted(path.name for path in Path("cat").iterdir()) == ["1-2.png", "1-3.png", "1.png"]
    assert "has none" in command("explain", trained.path, "dog", "--out", "x", "--poses").err
    small_classifier("capsnet").save("vectors.safetensors")
    assert command("explain", "vectors.safetensors", "dog", "--out", "x", "--poses").status == 0
    assert Image.open("x/1.png").height > Image.open("cat/1-2.png").height + 16 * 44
