"""Images of more than 8 bits share one range, and keep their values until the network sees them."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from instruments import scenes, write_classes, write_deep_png, write_dicom
from PIL import Image
from sources import load_source

from capsulate import CapsulateError
from capsulate.data import Augmentation, DataOptions, Preprocessing, augment, decoded, load_split


def load(data, **options):
    return load_source(data, DataOptions(**options))


def inputs_of(dataset, split="train"):
    return dataset.preprocessing.to_input(dataset.splits[split].images)


def class_means(dataset):
    means = inputs_of(dataset).mean((1, 2, 3))
    return [means[dataset.train.labels == label].mean().item() for label in range(len(dataset.classes))]


def thermal(dtype=np.uint16, lowest=29000):
    """Return 30 frames whose class is their level, and the labels."""
    labels = np.arange(30) % 3
    return (scenes(30) + (lowest + 1000 * labels[:, None, None])).astype(dtype), labels


def save_png(path, values):
    Image.fromarray(values).save(f"{path}.png")


def save_tiff(path, values):
    tifffile.imwrite(f"{path}.tif", values)


def save_dicom(path, values):
    write_dicom(path, (values + 1024).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024)


@pytest.mark.parametrize(
    ("save", "dtype", "lowest"),
    [
        (save_png, "u2", 29000),
        (save_tiff, "i2", -1500),
        (save_tiff, "f4", -0.5),
        (save_dicom, "i2", -1000),
        (None, "i2", -1500),
        (None, "f8", 1e5),
    ],
)
@pytest.mark.parametrize("hot", [False, True])
def test_the_level_of_a_frame_survives(save, dtype, lowest, hot):
    frames, labels = thermal(dtype, lowest)
    expected = (frames - float(frames.min())) / (float(frames.max()) - float(frames.min()))
    expected_means = [expected[labels == label].mean() for label in range(3)]
    if hot:
        frames[:, 3, 4] = lowest + 30000
        frames[7, 10:12, 10:12] = lowest + 30000
    dataset = load(write_classes("frames", frames, labels, save) if save else (frames, labels), val_fraction=0)
    assert class_means(dataset) == pytest.approx(expected_means, rel=0.25 if hot else 1e-4)


def test_an_odd_frame_does_not_widen_the_range_and_a_rare_class_does():
    frames, labels = thermal()
    frames[0] = 65535
    assert load((frames, labels), val_fraction=0).preprocessing.range[1] < 32000
    frames[0], labels[0] = 42000, 3
    assert load((frames, labels), val_fraction=0).preprocessing.range[1] == 42000


@pytest.mark.parametrize("options", [{}, {"folds": 3, "fold": 2}])
def test_the_range_is_that_of_the_training_images_alone(options):
    frames, labels = thermal()
    frames += np.random.default_rng(1).integers(0, 100, (30, 1, 1), np.uint16)
    folder = write_classes("frames", frames, labels, save_png)
    for seed in range(3):
        dataset = load(folder, seed=seed, val_fraction=0.4, **options)
        trained = np.stack([Image.open(folder / name) for name in dataset.train.names])
        assert dataset.preprocessing.range == (trained.min(), trained.max())
        typed = load(folder, seed=seed, val_fraction=0.4, range=dataset.preprocessing.range, **options)
        assert (typed.preprocessing, typed.fingerprint()) == (dataset.preprocessing, dataset.fingerprint())


@pytest.mark.parametrize("beyond_memory", [False, True])
def test_a_faint_signal_survives_resizing_the_cache_and_augmentation(monkeypatch, beyond_memory):
    if beyond_memory:
        monkeypatch.setattr(decoded, "machine_memory", lambda: 1)
    scene = scenes(1, 32).astype(np.uint16) * 250
    dataset = load(write_classes("faint", scene + np.uint16([[[0]], [[3]]]), [0, 1], save_png), size=(24, 24))
    assert isinstance(dataset.train.pixels, np.memmap) == beyond_memory
    amounts, preprocessing = Augmentation(rotate=20, shift=0.1, inset=0.2, flip=True), dataset.preprocessing
    dark, bright = (
        augment(image[None], amounts, preprocessing, torch.Generator().manual_seed(0)) for image in dataset.train.images
    )
    torch.testing.assert_close(bright - dark, torch.full_like(dark, 3 / 65535), atol=1e-6, rtol=0)


def test_frames_that_differ_by_less_than_a_byte_are_no_copies_and_a_mirrored_one_is():
    random, labels = np.random.default_rng(0), np.arange(20) % 2
    frames = (scenes(1, 32) * 250.0 + random.normal(0, 5, (20, 32, 32))).astype(np.uint16)
    frames[labels == 1, 10:20, 10:20] += 60
    assert not load((frames, labels)).duplicates.sets
    frames, labels = thermal()
    frames[3], frames[6] = frames[0], frames[0, :, ::-1]
    [copies] = load((frames, labels)).duplicates.sets
    assert {copy.name for copy in copies} == {"train/0", "train/3", "train/6"}


def test_the_cache_tells_apart_all_that_changes_pixels(monkeypatch):
    stacks = scenes(12).reshape(6, 2, 16, 16)[..., :10]
    folder = write_classes("stacks", stacks, np.arange(6) % 2, lambda path, pages: write_dicom(f"{path}.dcm", pages))
    choices = [{"pages": "first"}, {"pages": 2}, {"pages": 2, "fit": "pad"}, {"pages": 2, "range": (50, 90)}]
    choices += [{"pages": 2, "fit": "pad", "size": (10, 10), "margin": 1}]
    in_memory = [load(folder, **{"size": (12, 12)} | options).fingerprint() for options in choices]
    monkeypatch.setattr(decoded, "machine_memory", lambda: 1)
    assert [load(folder, **{"size": (12, 12)} | options).fingerprint() for options in choices] == in_memory
    assert len(set(in_memory)) == len(choices)


def test_twelve_bits_in_colour_look_like_the_same_pictures_in_eight():
    pictures = scenes(18).reshape(6, 3, 16, 16).transpose(0, 2, 3, 1).copy()
    pictures[:, :4, :4], pictures[:, -4:, -4:] = 0, 255
    deep = pictures.astype(np.uint16) * 16
    folder = write_classes("deep", deep, [0] * 3 + [1] * 3, lambda path, values: write_deep_png(f"{path}.png", values))
    dataset = load(folder, val_fraction=0)
    expected = torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(inputs_of(dataset), expected)
    preprocessing = dataset.preprocessing
    torch.testing.assert_close(
        preprocessing.to_input(preprocessing.apply(pictures[0])[None]), expected[:1], atol=0.005, rtol=0
    )


@pytest.mark.parametrize(
    "convert", [np.int64, np.float32, lambda levels: levels / 255, lambda levels: torch.tensor(levels) / 255]
)
def test_bytes_in_another_type_are_read_as_bytes(convert):
    images, labels = scenes(12), np.arange(12) % 2
    plain, converted = load((images, labels), size=(12, 12)), load((convert(images), labels), size=(12, 12))
    assert (converted.preprocessing, converted.fingerprint()) == (plain.preprocessing, plain.fingerprint())


@pytest.mark.parametrize("white", [1, 255])
def test_floats_of_a_picture_keep_their_meaning_and_their_fractions(white):
    levels = scenes(12) + 0.25
    dataset = load((levels * white / 255, np.arange(12) // 6), val_fraction=0)
    expected = torch.from_numpy(levels[:, None] / 255).float()
    torch.testing.assert_close(inputs_of(dataset), expected)
    for form in levels[0], levels[0] / 255, scenes(12)[0]:
        seen = dataset.preprocessing.to_input(dataset.preprocessing.apply(form)[None])
        torch.testing.assert_close(seen, expected[:1], atol=0.3 / 255, rtol=0)


def test_dark_frames_among_floats_to_255_stay_dark():
    frames, labels = scenes(12).astype(np.float32), np.arange(12) % 2
    frames[labels == 0] //= 128
    assert class_means(load((frames, labels)))[0] < 0.01


def test_floats_in_a_small_part_of_0_to_1_get_their_own_range():
    frames, labels = thermal("f4", 0)
    assert class_means(load((0.5 + frames * 1e-6, labels))) == pytest.approx([0.05, 0.5, 0.95], abs=0.03)


def test_missing_values_take_their_channels_median():
    frames, labels = thermal("f4")
    frames[:, :2], frames[:, 2, 0], frames[:, 2, 1] = np.nan, np.inf, -9999
    frames[29] = np.nan

    def save(path, values):
        tifffile.imwrite(f"{path}.tif", values, extratags=[(42113, "s", 0, "-9999")])

    dataset = load(write_classes("gaps", frames, labels, save), val_fraction=0)
    assert dataset.train[0][0, :2].unique().item() == np.median(frames[0].ravel()[34:])
    assert 29000 <= dataset.preprocessing.range[0] < dataset.preprocessing.range[1] < 31256
    assert [reason for _, reason in dataset.skipped] == ["all its values are NaN, infinite or marked as missing"]


@pytest.mark.parametrize("deep_files", [2, 6, 10])
@pytest.mark.parametrize("factor", [257, 16])
def test_a_folder_of_both_depths_shows_them_alike(deep_files, factor):
    pictures = scenes(12)
    files = [picture.astype(np.uint16) * factor if i < deep_files else picture for i, picture in enumerate(pictures)]
    dataset = load(write_classes("mixed", files, np.arange(12) // 6, save_png), val_fraction=0)
    low, high = (0, 255) if factor == 257 or deep_files < 6 else (pictures.min(), pictures.max())
    expected = (torch.from_numpy(pictures[:, None]).float() - low) / (high - low)
    torch.testing.assert_close(inputs_of(dataset), expected, atol=0.01, rtol=0)


def test_eight_bits_are_refused_where_they_have_no_common_scale():
    folder = write_classes("frames", *thermal(), save_png)
    save_png(folder / "0" / "preview", scenes(1)[0])
    dataset = load(folder)
    assert [Path(name).name for name, _ in dataset.skipped] == ["preview.png"]
    with pytest.raises(CapsulateError, match=r"8 bits.*--range image"):
        dataset.preprocessing.apply(scenes(1)[0])
    assert not load(folder, range="image").skipped


def test_a_deep_image_with_a_hot_pixel_is_not_black_to_an_8_bit_model():
    frame = thermal()[0][0]
    frame[5, 5] = 65535
    assert Preprocessing(16, 16, 1).apply(frame).float().std() > 25


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_each_images_own_range_undoes_its_gain(dtype):
    scene = scenes(1)[0] // 4
    frames = np.stack([scene * 1 + 20, scene * 3 + 5] * 2).astype(dtype)
    inputs = inputs_of(load((frames, [0, 0, 1, 1]), range="image", val_fraction=0))
    expected = torch.from_numpy((scene - scene.min()) / np.ptp(scene)).float()
    torch.testing.assert_close(inputs, expected.expand(4, 1, 16, 16))


def test_an_images_own_range_ignores_a_hot_pixel_and_keeps_a_small_object():
    preprocessing, frames = Preprocessing(32, 32, 1, range="image"), torch.from_numpy(scenes(2, 32)[:, None]).float()
    frames[0, 0, 5, 5], frames[1, 0, 5:8, 5:8] = 60000, 2000
    hot, spotted = preprocessing.to_input(frames)
    assert hot.median() > 0.25
    torch.testing.assert_close(spotted, (frames[1] - frames[1].min()) / (2000 - frames[1].min()))
    assert not preprocessing.to_input(torch.full((1, 1, 32, 32), 7.0)).any()


def test_a_window_acts_on_any_depth_or_is_refused():
    images, labels = scenes(12), np.arange(12) // 6
    expected = ((torch.from_numpy(images[:, None]) - 100.0) / 50).clamp(0, 1)
    torch.testing.assert_close(inputs_of(load((images, labels), range=(100, 150), val_fraction=0)), expected)
    torch.testing.assert_close(inputs_of(load((images - 300.0, labels), range=(-200, -150), val_fraction=0)), expected)
    assert load((images, labels), range=(0, 255)).preprocessing == load((images, labels)).preprocessing
    for data, window in (images, (-1000, 400)), (images + 3000.0, (0, 100)), (images, (5, 5)):
        with pytest.raises(CapsulateError, match="range"):
            load((data, labels), range=window)


def test_scoring_uses_the_models_range_and_not_the_new_datas():
    frames, labels = thermal()
    dataset = load((frames, labels), val_fraction=0)
    warm = load_split((frames[labels == 2], labels[labels == 2]), dataset.preprocessing, dataset.classes)
    assert dataset.preprocessing.to_input(warm.images).min() > 0.85


def test_an_earlier_format_reads_the_files_and_pixels_that_it_did():
    frames, labels = thermal()
    folder = write_classes("frames", frames, labels, save_png)
    before = load(folder, read_as_format=2)
    assert class_means(before) == pytest.approx([0.5] * 3, abs=0.1)
    for name in "IM0001", "IM0002.ima":
        shutil.copy(write_dicom("scan.dcm", frames[0]), folder / "0" / name)
    assert load(folder, read_as_format=2).fingerprint() == before.fingerprint()
    assert replace(before.preprocessing, reader="full") == Preprocessing(16, 16, 1)
