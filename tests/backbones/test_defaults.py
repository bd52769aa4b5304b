"""What `train` chooses when it is told only where the images are."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import capsulate
from capsulate import CapsulateError
from capsulate.training.plan import choose_recipe, make_plan


def chosen(data, recipe=None, **settings):
    return choose_recipe(recipe, {"data": data, **settings})[0]


def test_photographs_get_the_backbone_and_one_line_that_says_so(large_photos, command, hub):
    status, out, err = command("train", large_photos, "--epochs", 2, "--out", "run")
    [line] = (line for line in err.splitlines() if "backbone" in line)
    assert all(part in line for part in ("facebook/dinov2-small", "a download of", "MB", "--backbone none"))
    recipe = capsulate.Run("run").recipe
    assert (status, recipe.model, recipe.backbone, recipe.size) == (
        0,
        "capsule-head",
        "facebook/dinov2-small",
        (40, 40),
    )
    assert "100.00%" in out
    hub.requests.clear()
    assert chosen(large_photos, model="cnn").model == "linear-probe"
    assert hub.requests == []


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "None"},
        {"size": 64},
        {"model": "capsnet"},
        {"trunk": "residual"},
        {"variant": "hinton"},
        {"iterations": "212"},
        {"recipe": "default-matrix"},
    ],
)
def test_asking_for_a_network_or_a_small_size_keeps_the_backbone_away(large_photos, hub, settings):
    assert chosen(large_photos, **settings).backbone is None
    assert hub.requests == []


def test_so_do_thumbnails_named_data_other_channels_and_a_start(photos, large_photos, trained, hub):
    np.savez("bands.npz", np.zeros((4, 100, 100, 5), np.uint8), np.arange(4) % 2)
    recipes = chosen(photos), chosen("sample", size=128), chosen("bands.npz"), chosen(large_photos, start_from=trained)
    assert ([recipe.model for recipe in recipes], hub.requests) == (["matrix"] * 4, [])


def test_recipes_and_named_data_take_nothing_from_the_data(large_photos):
    Path("mine.toml").write_text("epochs = 7")
    assert chosen(large_photos, "mine.toml").given() == chosen("sample", epochs=7).given() | {"data": str(large_photos)}
    assert not chosen("sample").changes_images


@pytest.mark.parametrize("listens", [False, True])
def test_without_the_hub_auto_warns_and_a_name_is_an_error(large_photos, hub, capsys, monkeypatch, listens):
    monkeypatch.setattr("capsulate.models.hub._SECONDS_TO_ANSWER", 0.2)
    hub.shutdown()
    if not listens:
        hub.server_close()
    assert chosen(large_photos) == chosen(large_photos, backbone="none")
    assert capsys.readouterr().err.count("warning: Cannot download") == 1
    with pytest.raises(CapsulateError, match="Cannot download"):
        chosen(large_photos, backbone="facebook/dinov2-small")


def test_finetune_needs_a_backbone(photos):
    assert chosen(photos, finetune=True).backbone == "facebook/dinov2-small"
    with pytest.raises(CapsulateError, match="Name one with --backbone"):
        chosen(photos, finetune=True, backbone="none")


@pytest.mark.parametrize("model", ["matrix", "cnn"])
def test_from_scratch_a_larger_input_costs_little_more_and_every_pixel_counts(large_photos, model):
    def work(size):
        network = make_plan(chosen(large_photos, backbone="none", size=size, model=model)).model.eval()
        images = torch.rand(1, *network.input_shape, requires_grad=True)
        with capsulate.use_backend("reference"), FlopCounterMode(display=False) as counter:
            network(images)
        assert torch.autograd.grad(network.trunk[0](images).sum(), images)[0].all()
        return counter.get_total_flops()

    assert max(map(work, (128, 200, 224))) < 1.5 * work(44)


def test_defaults_never_flip_or_crop(photos, large_photos):
    for recipe in chosen(photos), chosen(large_photos), chosen(large_photos, backbone="none"):
        assert not any(
            [recipe.flip, recipe.shift, recipe.scale, recipe.rotate, recipe.margin, recipe.erase, recipe.fit]
        )
    assert chosen(photos).inset > 0 == chosen(photos, shift=0.1).inset


def test_many_small_images_get_the_lean_network_unless_another_is_asked_for():
    np.savez("many.npz", np.zeros((28_000, 12, 12), np.uint8), np.arange(28_000) % 2)
    lean = chosen("mnist"), chosen("cifar-10", model="cnn"), chosen("mnist", iterations=111), chosen("many.npz")
    assert {(each.trunk_widths, each.types, each.optimizer) for each in lean} == {((16, 48, 64), (8, 8, 16), "muon")}
    others = [chosen("mnist", "default-matrix"), chosen("sample"), chosen("many.npz", limit=900)]
    others += [chosen("mnist", **each) for each in ({"per_class": 9}, {"trunk": "stem"}, {"variant": "hasani"})]
    assert {(each.options().types, each.optimizer) for each in others} == {((8, 16, 16), "adamw")}
