"""What `train` chooses when it is told only where the images are."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from toys import chosen, planned

import capsulate
from capsulate import CapsulateError
from capsulate.settings.resolving import options_of


def test_photographs_get_the_backbone_and_one_line_that_says_so(large_photos, command, hub):
    status, out, err = command("train", large_photos, "--epochs", 2, "--out", "run")
    [line] = (line for line in err.splitlines() if "Using" in line)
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
        {"standardize": "image"},
        {"preset": "none"},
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


@pytest.mark.parametrize("settings", [{"iterations": "212"}, {"iterations": "212", "variant": "hinton"}])
def test_a_schedule_of_three_layers_keeps_the_backbone(large_photos, settings):
    model = planned(large_photos, **settings).model
    assert model.name == "capsule-head"
    assert [layer.iterations for layer in (*model.convolutional, model.head)] == [2, 1, 2]


def test_a_recipe_file_lies_over_the_preset_unless_it_asks_for_none(large_photos):
    Path("mine.toml").write_text("epochs = 7")
    assert chosen(large_photos, "mine.toml") == chosen(large_photos, epochs=7)
    Path("mine.toml").write_text('epochs = 7\npreset = "none"')
    own = {"data": str(large_photos), "size": (44, 44), "cross_fit": 5, "val_fraction": 0}
    assert chosen(large_photos, "mine.toml").to_dict() == chosen("sample", epochs=7).to_dict() | own
    assert not chosen("sample").changes_images


@pytest.mark.parametrize("listens", [False, True])
def test_without_the_hub_training_stops_and_names_the_way_to_train_from_scratch(
    large_photos, hub, monkeypatch, listens
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.shutdown()
    if not listens:
        hub.server_close()
    with pytest.raises(CapsulateError, match=r"Cannot download.*--backbone none"):
        capsulate.train(large_photos)
    assert not Path("runs").exists()


def test_finetune_needs_a_backbone(photos):
    assert chosen(photos, finetune=True).backbone == "facebook/dinov2-small"
    with pytest.raises(CapsulateError, match="Name one with --backbone"):
        chosen(photos, finetune=True, backbone="none")


@pytest.mark.parametrize("model", ["matrix", "cnn"])
def test_from_scratch_a_larger_input_costs_little_more_and_every_pixel_counts(large_photos, model):
    def work(size):
        network = planned(large_photos, backbone="none", size=size, model=model).model.eval()
        images = torch.rand(1, *network.input_shape, requires_grad=True)
        with capsulate.use_backend("reference"), FlopCounterMode(display=False) as counter:
            network(images)
        assert torch.autograd.grad(network.trunk[0](images).sum(), images)[0].all()
        return counter.get_total_flops()

    assert max(map(work, (128, 200, 224))) < 1.5 * work(44)


def test_defaults_never_flip_turn_or_much_resize(photos, large_photos):
    for recipe in chosen(photos), chosen(large_photos), chosen(large_photos, backbone="none"):
        assert not any([recipe.flip, recipe.scale, recipe.rotate, recipe.margin, recipe.erase, recipe.fit])
        assert recipe.inset < 0.1


def test_the_default_shift_does_not_hide_a_mark_at_the_very_edge():
    def marked(count, seed):
        random, labels = np.random.default_rng(seed), np.arange(count) % 2
        images = random.integers(20, 90, (count, 28, 28), dtype=np.uint8)
        for image in images[1::2]:
            start = random.integers(24)
            np.rot90(image, random.integers(4))[:2, start : start + 4] = 230
        return images, labels

    data = {"train": marked(100, 0), "test": marked(200, 1)}
    run = capsulate.train(data, epochs=30, cross_fit=0, val_fraction=0, report=False)
    assert run.recipe.shift and run.metrics["test_accuracy"] > 0.95


def test_many_small_images_get_the_lean_network():
    np.savez("many.npz", np.zeros((28_000, 12, 12), np.uint8), np.arange(28_000) % 2)
    lean = [
        chosen("many.npz", **settings)
        for settings in ({}, {"model": "cnn"}, {"iterations": 111}, {"variant": "hasani"})
    ]
    assert {(each.trunk_widths, each.types, each.optimizer) for each in lean} == {((16, 48, 64), (8, 8, 16), "muon")}
    others = [chosen("many.npz", "default-matrix"), chosen("sample"), chosen("many.npz", limit=900)]
    assert {(options_of(each).types, each.optimizer) for each in others} == {((8, 16, 16), "adamw")}
    assert options_of(chosen("many.npz", trunk="stem")).trunk_widths == (64,)
