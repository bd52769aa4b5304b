"""A dataset's bands, pages and colour profiles reach the network."""

import numpy as np
import pytest
import tifffile
from instruments import as_prophoto, prophoto_profile, scenes, write_classes, write_dicom
from PIL import Image
from sources import load_source

from capsulate import CapsulateError
from capsulate.data import DataOptions, Preprocessing

LABELS = np.arange(6) // 3


def load(data, **options):
    return load_source(data, DataOptions(val_fraction=0, **options))


def planes(count):
    """Return uint8 [6, count, 16, 16]."""
    return scenes(6 * count).reshape(6, count, 16, 16)


def save_pages(path, pages):
    tifffile.imwrite(f"{path}.tif", pages, photometric="minisblack", metadata=None)


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_few_pages_are_channels(count, dtype):
    dataset = load(write_classes("stains", planes(count).astype(dtype), LABELS, save_pages))
    np.testing.assert_array_equal(dataset.train.images, planes(count))
    save_pages("one stain", scenes(1))
    with pytest.raises(CapsulateError, match="a page for each channel"):
        dataset.preprocessing.apply("one stain.tif")


def test_a_stack_needs_a_choice():
    stacks = planes(12)
    folder = write_classes("focus", stacks, LABELS, save_pages)
    with pytest.raises(CapsulateError, match=r"stacks of 12 pages.*--pages first, max, mean, channels or"):
        load(folder)
    expected = {
        "max": stacks.max(1),
        "mean": stacks.mean(1),
        "first": stacks[:, 0],
        5: stacks[:, 4],
        "channels": stacks,
    }
    for choice, values in expected.items():
        np.testing.assert_allclose(load(folder, pages=choice).train.images.squeeze(1), values, rtol=1e-6)


def test_depths_and_uneven_pages_are_no_channels():
    def save_depths(path, pages):
        tifffile.imwrite(f"{path}.tif", pages, imagej=True, metadata={"axes": "ZYX"})

    with pytest.raises(CapsulateError, match="stacks of 3 pages"):
        load(write_classes("depths", planes(3), LABELS, save_depths))
    uneven = [pages[: 2 + index % 2] for index, pages in enumerate(planes(3))]
    with pytest.raises(CapsulateError, match=r"stacks of 2 to 3 pages.*mean or"):
        load(write_classes("uneven", uneven, LABELS, save_pages))


@pytest.mark.parametrize("mark", ["unassalpha", "assocalpha", "unspecified"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_infrared_is_a_fourth_channel_however_it_is_marked(mark, dtype):
    tiles = planes(4).astype(dtype)
    tiles[:, 3, 0, :3] = 255

    def save(path, bands):
        tifffile.imwrite(f"{path}.tif", bands.transpose(1, 2, 0), photometric="rgb", extrasamples=[mark])

    folder = write_classes("tiles", tiles, LABELS, save)
    np.testing.assert_array_equal(load(folder).train.images, tiles)
    np.testing.assert_array_equal(load(folder, color="rgb").train.images, tiles[:, :3])


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_true_transparency_is_put_on_white(suffix):
    cutouts = planes(4)
    cutouts[:, 3, :8], cutouts[:, 3, 8:] = 0, 255

    def save(path, bands):
        Image.fromarray(bands.transpose(1, 2, 0)).save(f"{path}.{suffix}")

    images = load(write_classes("cutouts", cutouts, LABELS, save)).train.images
    assert (images[:, :, :8] == 255).all()
    np.testing.assert_array_equal(images[:, :, 8:], cutouts[:, :3, 8:])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_arrays_of_uneven_size_keep_four_channels(dtype):
    levels = np.array([10, 60, 110, 30], dtype)
    images = [np.full((20 + index, 30 - index, 4), levels + index, dtype) for index in range(6)]
    dataset = load((images, LABELS), size=(8, 8))
    np.testing.assert_allclose(dataset.train.images[:, :, 4, 4], levels + np.arange(6)[:, None], rtol=1e-6)


def test_pil_images_in_memory_keep_their_depth():
    frames = scenes(6).astype(np.uint16) + 30000
    np.testing.assert_array_equal(load((list(map(Image.fromarray, frames)), LABELS)).train.images[:, 0], frames)


def test_dicom_files_need_no_extension_and_their_index_is_ignored():
    folder = write_classes("scans", scenes(6), LABELS, write_dicom)
    (folder / "0" / "README").write_text("No image.")
    write_dicom(folder / "0" / "DICOMDIR", scenes(1)[0])
    dataset = load(folder)
    np.testing.assert_array_equal(dataset.train.images[:, 0], scenes(6))
    assert not dataset.skipped


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_wide_gamut_file_is_seen_in_srgb(suffix, channels):
    red = np.full((12, 12, 3), (200, 40, 40), np.uint8)
    wide = Image.fromarray((as_prophoto(red) * 255).round().astype(np.uint8))
    wide.save(f"red.{suffix}", icc_profile=prophoto_profile(), lossless=True)
    preprocessing, as_before = Preprocessing(8, 8, channels), Preprocessing(8, 8, channels, reader="pillow")
    np.testing.assert_allclose(preprocessing.apply(f"red.{suffix}"), preprocessing.apply(red), atol=4)
    np.testing.assert_allclose(as_before.apply(f"red.{suffix}"), as_before.apply(np.asarray(wide)), atol=1)
