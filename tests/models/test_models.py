import re

import numpy as np
import pytest
import torch
from toys import SMALL, example, patterns, small_classifier, small_model

import capsulate
from capsulate import CapsulateError, create_model
from capsulate.benchmarking.sizes import recipe_sizes
from capsulate.nn.routing import VARIANTS

EVERY_MODEL = pytest.mark.parametrize("name", SMALL)
VECTOR_MODELS = "residual-capsnet", "capsnet", "dcnet", "dcnet++"


def test_parameter_counts_of_the_published_networks():
    expected = {
        "hasani-fashion-mnist": 68_572,
        "paper-capsnet-mnist": 8_215_568,
        "short-capsnet-mnist": 8_215_568,
        "paper-dcnet-mnist": 11_886_370,
        "short-dcnet-mnist": 8_871_330,
        "paper-dcnet++-mnist": 10_266_786,
        "paper-residual-capsnet-mnist": 7_714_800,
        "paper-capsnet-cifar-10": 14_508_736,
        "short-capsnet-cifar-10": 14_508_736,
        "paper-dcnet-cifar-10": 16_079_926,
        "short-dcnet-cifar-10": 11_425_526,
        "paper-dcnet++-cifar-10": 13_153_846,
        "paper-residual-capsnet-cifar-10": 11_862_816,
        "paper-self-routing-cifar-10": 931_664,
        "paper-inverted-attention-cifar-10": 1_828_817,
        "paper-efficient-capsnet-mnist": 1_573_168,
        "paper-efficient-capsnet-multimnist": 2_090_800,
        "paper-efficient-capsnet-smallnorb": 381_234,
        "short-efficient-capsnet-mnist": 161_824,
        "paper-aff-capsnet-affnist": 5_330_944 + 2_247_744,
    }
    assert {size.recipe: size.parameters for size in recipe_sizes() if size.recipe in expected} == expected
    assert create_model("matrix", (1, 24, 24), 10, variant="hasani").parameter_count() == 68_572
    assert create_model("self-routing", (3, 32, 32), 10, types=(32, 32)).parameter_count() == 3_187_536
    assert create_model("self-routing", (1, 32, 32), 5, trunk="plain").parameter_count() == 814_960
    assert create_model("inverted-attention", (3, 32, 32), 10).parameter_count() == 561_297


@pytest.mark.parametrize("trunk", ["stem", "plain", "residual"])
@pytest.mark.parametrize("classes", [2, 62])
def test_the_control_is_about_as_large(trunk, classes):
    matrix, cnn = (create_model(name, (3, 40, 40), classes, trunk=trunk) for name in ("matrix", "cnn"))
    assert cnn.parameter_count() == pytest.approx(matrix.parameter_count(), rel=0.06)
    assert str(cnn.trunk) == str(matrix.trunk)


@EVERY_MODEL
@pytest.mark.parametrize(("shape", "batch"), [((1, 22, 22), 1), ((3, 23, 31), 5)])
def test_any_shape_and_batch_gives_every_parameter_a_finite_gradient(name, shape, batch):
    model, images = small_model(name, shape, 7), torch.rand(batch, *shape)
    images[0] = 0
    assert model(images).shape == model.capsules(images).activations.shape == (batch, 7)
    model.loss(images, torch.arange(batch)).backward()
    gradients = {key: each.grad for key, each in model.named_parameters()}
    assert [key for key, each in gradients.items() if each is None or not each.isfinite().all()] == []


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in SMALL), *(("matrix", {"variant": v}) for v in VARIANTS)]
)
def test_an_image_scores_the_same_alone_and_on_the_reference(name, options):
    model, images = small_classifier(name, **options).model, torch.rand(5, 1, 22, 22)
    together = model(images)
    assert not torch.equal(together[0], together[1])
    torch.testing.assert_close(torch.cat([model(image[None]) for image in images]), together, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.capsules(images).activations, together)
    with capsulate.use_backend("reference"):
        torch.testing.assert_close(model(images), together, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_first_of_six_routed_layers_gets_a_gradient(variant):
    iterations = (1 + VARIANTS[variant].takes_iterations,) * 6
    model = small_model(variant=variant, types=(4,) * 6, windows=(3, 3, 1, 1, 1), iterations=iterations)
    model.loss(torch.rand(4, 1, 22, 22), torch.tensor([0, 1, 2, 0])).backward()
    deciding = getattr(model.head, "router", model.head.weight)  # self-routing's classes do not depend on their votes
    first, last = model.convolutional[0].weight.grad.norm(), deciding.grad.norm()
    assert first > 1e-4 * last > 0


@pytest.mark.parametrize("name", sorted(SMALL.keys() - {"self-routing"}))  # which pads, and takes any size
def test_a_small_input_is_told_the_smallest_size_that_works(name):
    with pytest.raises(CapsulateError, match="smallest size") as error:
        small_model(name, (1, 4, 30))
    side = int(re.search(r"works is (\d+)", str(error.value))[1])
    assert small_model(name, (1, side, side))(torch.rand(2, 1, side, side)).shape == (2, 3)
    with pytest.raises(CapsulateError, match=f"{side}×{side}"):
        small_model(name, (1, side, side - 1))


@EVERY_MODEL
@pytest.mark.parametrize("images", [torch.rand(1, 22, 22), torch.rand(2, 3, 22, 22), torch.zeros(2, 1, 22, 22).byte()])
def test_wrong_images_are_refused(name, images):
    with pytest.raises(CapsulateError, match=r"takes images|floats"):
        small_model(name)(images)


@pytest.mark.parametrize("name", VECTOR_MODELS)
def test_prediction_never_runs_the_decoder(name):
    model, calls = small_model(name), []
    model.decoder.register_forward_hook(lambda *_: calls.append(1))
    model(images := torch.rand(2, 1, 22, 22))
    assert not calls
    model.loss(images, torch.tensor([0, 1]))
    assert calls


def test_the_spare_capsule_is_never_a_class():
    model = small_model("capsnet", spare_class=True)
    assert model.head.weight.shape[1] == 4
    assert model(torch.rand(2, 1, 22, 22)).shape == (2, 3)


@pytest.mark.parametrize(("epoch", "margin"), [(0, 0.2), (3, 0.5), (7, 0.9), (50, 0.9)])
def test_the_spread_margin_rises_with_the_epoch(epoch, margin):
    model, images, labels = small_model(variant="hasani"), torch.rand(2, 1, 22, 22), torch.tensor([0, 1])
    expected = capsulate.nn.spread_loss(model(images), labels, margin)
    torch.testing.assert_close(model.loss(images, labels, epoch=epoch), expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("capsnet", {"variant": "hinton"}, "no option variant"),
        ("cnn", {"iterations": (2, 1, 2)}, "no option iterations"),
        ("matrix", {"trunk_depth": 2}, "only for the residual and the separable trunk"),
        ("matrix", {"variant": "hasani", "label_smoothing": 0.1}, "no effect"),
        ("matrix", {"spread_margins": (0.2, 0.1, 0.9)}, "no effect"),
        ("matrix", {"iterations": (2, 0, 2)}, "at least 1"),
        ("matrix", {"iterations": (2, 1.5, 2)}, "whole number"),
        ("matrix", {"routing": {"floor": 1}}, "Unknown routing field"),
    ],
)
def test_an_option_acts_or_is_refused(name, options, message):
    with pytest.raises(CapsulateError, match=message):
        small_model(name, **options)


@pytest.mark.parametrize("classes", [2, 62])
def test_the_defaults_learn_easy_patterns(classes):
    (x_train, y_train), (x_test, y_test) = (
        patterns(classes, 620 // classes, 16),
        patterns(classes, 124 // classes, 16, 1),
    )
    np.savez("data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    assert capsulate.train("data.npz", epochs=6, cross_fit=0, report=False).metrics["test_accuracy"] > 0.9


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_learns(photos, variant):
    run = capsulate.train(photos, variant=variant, epochs=8, batch_size=16, cross_fit=0, report=False)
    assert run.metrics["test_accuracy"] > 0.8
    assert run.metrics["backend"] == "cpu"


def test_the_documented_backbone(photos, monkeypatch):
    scope = {}
    exec(example("docs/extending.md", "backbone.py").replace('"photos/"', repr(str(photos))), scope)
    assert scope["run"].metrics["test_accuracy"] > 0.8
    assert scope["classifier"].evaluate(photos).accuracy == scope["run"].metrics["test_accuracy"]
    with pytest.raises(CapsulateError, match="backbone="):
        capsulate.load(scope["run"])
    with pytest.raises(CapsulateError, match="another backbone"):
        capsulate.load(scope["run"], backbone=torch.nn.Conv2d(3, 5, 1))


def test_the_documented_layers():
    scope = {}
    exec(example("docs/extending.md", "layers.py"), scope)
    assert scope["classes"].poses.shape == (4, 10, 16)


def test_the_documented_routing_rule(photos):
    scope = {"__name__": __name__}
    try:
        exec(example("docs/extending.md", "rule.py").replace('"photos/"', repr(str(photos))), scope)
        assert scope["run"].metrics["test_accuracy"] > 0.8
        assert scope["run"].metrics["backend"] == "cpu"
        assert capsulate.load(scope["run"]).model.head.routing == scope["SoftKMeans"]()
    finally:
        VARIANTS.pop("k-means", None)
