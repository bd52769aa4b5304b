"""A run follows from its settings in a way that its user can foresee."""

import random
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from toys import QUICK, chosen, patterns, planned, write_photos

import capsulate
from capsulate import CapsulateError
from capsulate.data import scan
from capsulate.options.augmentation import Augmentation
from capsulate.options.recipe import Recipe
from capsulate.settings import choose_recipe, read_request
from capsulate.settings.files import read_recipe
from capsulate.settings.resolving import options_of, with_schedule
from capsulate.sweeps.grid import Grid

TYPED = {
    "model": ["matrix", "cnn", "capsnet", "self-routing", "attention-pooling"],
    "backbone": ["none", "auto"],
    "preset": ["none"],
    "size": [20, 64, 120, 200, (48, 150)],
    "color": ["grey", "rgb"],
    "fit": ["pad"],
    "range": ["image", "0,100"],
    "pages": ["max", 1],
    "limit": [30],
    "trunk": ["stem", "plain", "residual"],
    "trunk_widths": [(8, 8), (8, 8, 8)],
    "trunk_strides": [(4, 2, 1)],
    "types": [(4,), (4, 4, 4)],
    "iterations": ["212", "3"],
    "variant": ["hasani", "self-routing"],
    "standardize": ["none", "image"],
    "label_smoothing": [0.0],
    "optimizer": ["muon", "sgd"],
    "epochs": [2],
    "finetune": [True],
}
AUGMENTATIONS = {field.name: True if field.type is bool else 0.1 for field in fields(Augmentation)}
AUGMENTATIONS |= {"margin": 2, "balance": True}


@pytest.fixture(scope="module")
def manifests(tmp_path_factory, photos):
    root = tmp_path_factory.mktemp("kinds")
    np.savez(root / "many.npz", np.zeros((28_000, 12, 12), np.uint8), np.arange(28_000) % 2)
    np.savez(root / "bands.npz", np.zeros((40, 100, 120, 5), np.uint8), np.arange(40) % 2)
    large = write_photos(root / "large", counts=[("train", 12)], side=100)
    sources = {
        "named": "sample",
        "small": photos,
        "large": large,
        "many": root / "many.npz",
        "bands": root / "bands.npz",
    }
    return {kind: scan(source) for kind, source in sources.items()}


@pytest.fixture(autouse=True)
def _a_backbone_like_the_default(monkeypatch):
    monkeypatch.setattr("capsulate.models.backbone._can_read", lambda description, side: True)
    monkeypatch.setattr(
        "capsulate.settings.resolving.describe", lambda name: {"network": {"patch_size": 14}, "side": 224}
    )


def resolved(manifest, flags):
    """Every value of the run, as its recipe.toml would hold it."""
    recipe = choose_recipe(read_request(None, flags), manifest).recipe
    return with_schedule(recipe, len(manifest)).to_dict() | options_of(recipe).to_dict()


def valid_runs(manifest, seed, count):
    """The defaults, and then random flags that the product takes."""
    draw = random.Random(seed)
    yield {}, resolved(manifest, {})
    while count:
        flags = {name: draw.choice(TYPED[name]) for name in draw.sample(sorted(TYPED), draw.randint(1, 3))}
        try:
            values = resolved(manifest, flags)
        except CapsulateError:
            continue
        count -= 1
        yield flags, values


KINDS = pytest.mark.parametrize(
    ("kind", "count"), [("named", 4), ("small", 12), ("large", 20), ("many", 2), ("bands", 8)]
)


@KINDS
def test_typing_a_value_that_the_run_would_have_chosen_changes_nothing(manifests, kind, count):
    draw = random.Random(1)
    for flags, values in valid_runs(manifests[kind], 0, count):
        own = {"backbone": "none"} | values
        # With no flags, each value alone. Otherwise a few together, which is quicker and finds the same faults.
        choices = [[name] for name in own] if not flags and kind != "many" else []
        choices += [draw.sample(sorted(own), size) for size in (3, 3, 10, 10, 30, len(own))]
        for names in choices:
            typed = flags | {name: own[name] for name in names}
            assert resolved(manifests[kind], typed) == values, (flags, names)


@KINDS
def test_no_augmentation_changes_anything_but_itself(manifests, kind, count):
    draw = random.Random(2)
    for flags, values in valid_runs(manifests[kind], 3, count):
        for name in draw.sample(sorted(AUGMENTATIONS), 3) if flags else AUGMENTATIONS:
            change = {name: AUGMENTATIONS[name]}
            assert resolved(manifests[kind], flags | change) == values | change, (flags, name)


def test_typing_the_default_optimizer_keeps_the_lean_network(manifests):
    assert resolved(manifests["many"], {"optimizer": "muon"})["trunk_widths"] == (16, 48, 64)


def test_a_shift_keeps_the_stride_that_suits_a_large_size(photos):
    plain, shifted = chosen(photos, size=200), chosen(photos, size=200, shift=0.1)
    assert (plain.trunk_strides, plain.trunk_window) == (shifted.trunk_strides, shifted.trunk_window) == ((6, 2, 2), 11)


def test_the_values_that_only_decoding_settles_can_be_typed_too(photos):
    recipe = planned(photos).recipe
    assert (recipe.color, recipe.fit) == ("grey", "stretch")
    assert planned(**recipe.to_dict()).recipe == recipe


def test_the_order_of_a_sweeps_variants_changes_no_run(manifests):
    base = choose_recipe(read_request(None, {}), manifests["many"]).recipe
    first, second = (
        Grid([], None, variants, None, True).configurations(base)
        for variants in (["normalized", "hasani"], ["hasani", "normalized"])
    )
    assert first == second
    assert {(recipe.trunk_widths, recipe.optimizer) for recipe in first.values()} == {((16, 48, 64), "muon")}


@pytest.mark.parametrize(
    ("kind", "flags", "line"),
    [
        ("named", {}, "default-matrix, because this is a known dataset"),
        ("small", {}, "default-own-images, because these are small images of your own (about 22 pixels a side)"),
        ("large", {"model": "cnn"}, "default-linear-probe, because these images of your own are large"),
        ("large", {"trunk": "plain"}, "default-photos, because the images are large (about 100 pixels a side) and a"),
        ("many", {}, "default-many-images with default-own-images, because there are 25,200 small images"),
    ],
)
def test_the_preset_is_named_with_its_reason(manifests, kind, flags, line):
    assert str(choose_recipe(read_request(None, flags), manifests[kind]).preset).startswith(f"Preset: {line}")


def test_train_says_its_preset_in_one_line(photos, capsys):
    capsulate.train(photos, report=False, **QUICK | {"epochs": 1})
    assert capsys.readouterr().err.count("Preset: default-own-images, because") == 1


def test_only_a_recipe_that_states_a_format_or_lies_in_a_run_is_taken_for_an_old_one():
    every_key_of_a_run = (
        "margin=0\nval_fraction=0.1\nseed=0\nbalance=false\ndecay_steps=0\nplateau=0\nbackend='auto'\ncompile=false"
    )
    Path("recipe.toml").write_text(every_key_of_a_run)
    assert Recipe.of(read_recipe("recipe.toml")) == Recipe(val_fraction=0.1)
    Path("recipe.toml").write_text(f"format = 1\n{every_key_of_a_run}")
    assert Recipe.of(read_recipe("recipe.toml")) == Recipe(
        as_is=True, read_as_format=2, priors="data", val_fraction=0.1, cross_fit=0
    )
    Path("recipe.toml").write_text("format = 99")
    with pytest.raises(CapsulateError, match="newer format 99"):
        read_recipe("recipe.toml")


def test_a_stored_recipe_states_its_format_and_takes_nothing_from_a_preset(trained):
    text = (trained.path / "recipe.toml").read_text()
    assert text.startswith("format = 3\n")
    Path("copy.toml").write_text(text.replace("shift = 0.08\n", ""))
    np.savez("other.npz", *patterns(3, 4))
    assert chosen("other.npz", "copy.toml").shift == 0
