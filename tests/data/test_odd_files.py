"""Pictures that Pillow alone would get wrong, and arrays that are no pictures."""

import numpy as np
import pytest
import torch
from PIL import Image
from sources import load_source
from toys import QUICK, patterns

import capsulate
from capsulate import CapsulateError
from capsulate.data import DataOptions, Preprocessing, decode_images


def read(source, height, width):
    images, _, skipped = decode_images([source], Preprocessing(height, width, 1))
    assert not skipped
    return images[0, 0].numpy()


@pytest.mark.parametrize("opened", [str, Image.open])
@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1), (3, 2)])
@pytest.mark.parametrize("mode", ["L", "I;16", "P", "RGBA", "RGB"])
def test_a_turned_tiff_is_upright(noise, mode, orientation, turns, opened):
    grey = noise(6, 10)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save("scan.tif", tiffinfo={274: orientation})
    upright = np.rot90(grey, turns)
    np.testing.assert_array_equal(read(opened("scan.tif"), *upright.shape), upright)


def test_a_16_bit_tiff_whose_zero_is_white(noise):
    grey = noise(6, 10)
    Image.fromarray(grey.astype(np.uint16) * 257).save("scan.tif", tiffinfo={262: 0})
    np.testing.assert_array_equal(read("scan.tif", 6, 10), 255 - grey)


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0"])
@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_damaged_exif_does_not_cost_the_picture(noise, suffix, exif):
    Image.fromarray(grey := noise(6, 10)).save(f"photo.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read(f"photo.{suffix}", 6, 10), grey)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [2, 4, 13])
def test_arrays_keep_every_channel(noise, channels, dtype, first):
    images = noise(6, channels, 9, 9)
    stored = images if dtype == np.uint8 else (images / 255).astype(dtype)
    np.savez("bands.npz", images=stored if first else stored.transpose(0, 2, 3, 1), labels=np.arange(6) % 2)
    np.testing.assert_array_equal(load_source("bands.npz", DataOptions(val_fraction=0)).train.images, images)


def test_a_model_learns_from_the_last_of_four_channels(noise, command):
    infrared, labels = patterns(3, 30)
    images = np.concatenate([np.full((90, 22, 22, 3), 255, np.uint8), infrared[..., None]], -1)
    np.savez("bands.npz", images=images, labels=labels)
    run = capsulate.train("bands.npz", **QUICK | {"epochs": 8, "size": 24})
    classifier = capsulate.load(run)
    for given in images[:6], list(images[:6]), torch.from_numpy(images[:6]).permute(0, 3, 1, 2):
        assert [each.label for each in classifier.predict(given)] == list("012012")
    assert "Worst mistakes" in (run.path / "report.html").read_text()
    assert command("data", "bands.npz").status == 0
    with pytest.raises(CapsulateError, match="arrays of 4 channels"):
        classifier.predict(Image.new("RGB", (22, 22)))


def test_with_a_colour_asked_for_the_last_channel_is_transparency():
    np.savez("clear.npz", images=np.zeros((4, 9, 9, 4), np.uint8), labels=np.arange(4) % 2)
    assert (load_source("clear.npz", DataOptions(color="rgb")).train.images == 255).all()
