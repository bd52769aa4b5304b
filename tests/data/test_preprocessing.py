import io
import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from capsulate.data import Preprocessing, decode_images, find_images
from capsulate.data.instructions import onnx_steps
from capsulate.errors import CapsulateError


def by_the_steps(image, preprocessing):
    """Do what the instructions say, with Pillow and numpy alone."""
    margin = preprocessing.margin
    height, width = preprocessing.height + 2 * margin, preprocessing.width + 2 * margin
    image = image.convert("L" if preprocessing.channels == 1 else "RGB")
    if preprocessing.fit == "crop":
        w, h = min(image.width, image.height * width // height), min(image.height, image.width * height // width)
        left, top = (image.width - w) // 2, (image.height - h) // 2
        image = image.crop((left, top, left + w, top + h))
    pixels = np.atleast_3d(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels[margin : height - margin, margin : width - margin].transpose(2, 0, 1).astype(np.float32) / 255


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("fit", "margin"), [("stretch", 0), ("crop", 0), ("crop", 3)])
def test_every_form_of_a_photograph_gives_the_described_input(tmp_path, noise, channels, fit, margin):
    path = tmp_path / "photo.jpg"
    Image.fromarray(noise(301, 203, 3)).save(path)
    preprocessing = Preprocessing(20, 28, channels, fit, margin)
    with Image.open(path) as image:
        pixels = np.array(image)
        tensor = torch.from_numpy(pixels).permute(2, 0, 1)
        forms = [
            path,
            path.read_bytes(),
            io.BytesIO(path.read_bytes()),
            str(path),
            image,
            pixels,
            pixels / 255,
            pixels.astype(int),
            pixels * 1.0,
            tensor,
            tensor / 255,
        ]
        expected = by_the_steps(image, preprocessing)
        for form in forms:
            np.testing.assert_array_equal(preprocessing.to_input(preprocessing.apply(form)[None])[0], expected)


@pytest.mark.parametrize("margin", [0, 3])
@pytest.mark.parametrize(("dtype", "window"), [(np.uint8, "bytes"), (np.uint16, (0, 255))])
def test_padding_keeps_the_whole_image_on_its_background(margin, dtype, window):
    image = np.full((20, 80, 3), (250, 240, 200), dtype)
    image[4:16, :8], image[4:16, -8:] = 0, 0
    small = Image.fromarray(image.astype(np.uint8)).resize((24, 6), Image.Resampling.BILINEAR)
    expected = np.full((16, 24, 3), (250, 240, 200))
    expected[5:11] = small
    preprocessing = Preprocessing(16, 24, 3, "pad", margin, window)
    seen = preprocessing.to_input(preprocessing.apply(image)[None])[0].permute(1, 2, 0)
    np.testing.assert_allclose(seen * 255, expected, atol=1.01)


def test_steps_give_the_sizes():
    steps = " ".join(onnx_steps(Preprocessing(20, 28, 1, "crop", 2)))
    for fact in ("grey", "H * 32 // 24", "width 32 and height 24", "BILINEAR", "2 pixels", "255", "[N, 1, 20, 28]"):
        assert fact in steps


@pytest.mark.parametrize("seed", range(45))
def test_a_stack_gets_the_pixels_of_its_single_images(noise, seed):
    random = np.random.default_rng(seed)
    height, width, new_height, new_width = random.choice([1, 2, 7, 24, 28, 33, 100], 4).tolist()
    if seed % 3 == 1:
        width, new_width = height, new_height
    elif seed % 3 == 2:
        new_height, new_width = height, width
    stack = noise(3, height, width, random.choice([1, 3]))
    preprocessing = Preprocessing(
        new_height, new_width, int(random.choice([1, 3])), ["stretch", "crop", "pad"][seed // 3 % 3]
    )
    singles = [preprocessing.apply(Image.fromarray(i[..., 0] if i.shape[2] == 1 else i)) for i in stack]
    assert torch.equal(decode_images(stack, preprocessing).images, torch.stack(singles))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, np.fliplr),
        (3, lambda pixels: np.rot90(pixels, 2)),
        (4, np.flipud),
        (5, np.transpose),
        (6, np.rot90),
        (7, lambda pixels: np.rot90(pixels, 2).T),
        (8, lambda pixels: np.rot90(pixels, -1)),
    ],
)
def test_exif_rotation_is_honoured(tmp_path, noise, orientation, stored, suffix):
    upright, exif, path = noise(6, 9, 3), Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(np.dstack([stored(plane) for plane in upright.transpose(2, 0, 1)])).save(path, exif=exif)
    with Image.open(path) as image:
        for form in (path, image, image):
            np.testing.assert_array_equal(Preprocessing(6, 9, 3).apply(form).permute(1, 2, 0), upright)


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
@pytest.mark.parametrize(("low", "step"), [(0, 257), (0, 16), (30000, 3), (0, 1)])
def test_sixteen_bits_keep_their_gradation(tmp_path, low, step, suffix):
    ramp = np.arange(256).reshape(16, 16)
    values = (low + step * ramp).astype(np.uint16)
    Image.fromarray(values).save(tmp_path / f"deep.{suffix}")
    for form in (tmp_path / f"deep.{suffix}", values):
        np.testing.assert_array_equal(Preprocessing(16, 16, 1).apply(form)[0], ramp)


def test_sixteen_bits_in_full_use_keep_their_brightness():
    levels = np.arange(100, 200).reshape(10, 10)
    np.testing.assert_array_equal(Preprocessing(10, 10, 1).apply((levels * 257).astype(np.uint16))[0], levels)


def palette_image(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", [255, 255, 255]),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 51)), "png", [255, 204, 204]),
        (Image.new("LA", (4, 4), (0, 51)), "png", [204, 204, 204]),
        (palette_image(), "gif", [10, 200, 30]),
        (palette_image(transparency=1), "png", [255, 255, 255]),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "jpg", [0, 255, 255]),
        (Image.new("1", (4, 4), 1), "bmp", [255, 255, 255]),
    ],
)
def test_modes_read_as_a_viewer_shows_them_on_white(tmp_path, image, suffix, colour):
    image.save(tmp_path / f"image.{suffix}")
    for form in (image, tmp_path / f"image.{suffix}"):
        assert Preprocessing(2, 2, 3).apply(form)[:, 0, 0].tolist() == colour


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((2, 8, 8, 3)), "shape"),
        (np.zeros((8, 8, 8)), "shape"),
        (np.zeros((0, 8)), "shape"),
        (np.full((8, 8), "a"), "not numbers"),
        (np.full((8, 8), np.nan), "NaN"),
        (torch.full((3, 8, 8), -1.5), "standardised"),
        (Image.new("L", (0, 0)), "no pixels"),
        (None, "NoneType"),
        ("absent.png", "absent.png: there is no such file"),
    ],
)
def test_what_is_no_image_is_refused(source, cause):
    with pytest.raises(CapsulateError, match=cause):
        Preprocessing(4, 4, 1).apply(source)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "120 megapixels" in decode_images([path], Preprocessing(4, 4, 1)).skipped[0].reason


def test_fifty_megapixels_are_read(tmp_path):
    Image.new("L", (8700, 5800), 77).save(tmp_path / "large.jpg")
    assert Preprocessing(4, 4, 1).apply(tmp_path / "large.jpg").unique().tolist() == [77]


def test_unreadable_files_are_listed_in_silence_and_the_rest_keep_their_order(root, write, noise, capsys):
    greys = write("1.png", "3.png", "7.png")
    Image.fromarray(noise(64, 64)).save(root / "2.jpg")
    (root / "2.jpg").write_bytes((root / "2.jpg").read_bytes()[:900])
    (root / "4.png").touch()
    (root / "5.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Image.new("L", (4, 4)).save(root / "6.png", "EPS")
    decoded = decode_images(find_images([root]), Preprocessing(2, 2, 1))
    assert decoded.kept == [0, 2, 6]
    assert decoded.images[:, 0, 0, 0].tolist() == list(greys.values())
    assert [name for name, _ in decoded.skipped] == [str(root / n) for n in ("2.jpg", "4.png", "5.heic", "6.png")]
    assert "truncated" in decoded.skipped[0].reason
    assert "supported format" in decoded.skipped[3].reason
    assert capsys.readouterr() == ("", "")


def test_nothing_decodes_to_an_empty_batch():
    assert decode_images([], Preprocessing(2, 3, 1)).images.shape == (0, 1, 2, 3)


def test_find_images_keeps_files_as_given_and_survives_a_loop(root, write):
    write("b/10.png", "b/2.png", "a/deep/x.png")
    (root / "b" / "up").symlink_to(root)
    found = find_images([root / "notes.txt", root])
    assert found == [root / name for name in ("notes.txt", "a/deep/x.png", "b/2.png", "b/10.png")]


def test_preprocessing_survives_json():
    preprocessing = Preprocessing(24, 32, 3, "crop", 4, (-5, 0.1), (0, 255), 3)
    assert Preprocessing.from_dict(json.loads(json.dumps(preprocessing.to_dict()))) == preprocessing


@pytest.mark.parametrize(
    "change",
    [
        {"height": 0},
        {"width": "8"},
        {"width": 10**6},
        {"channels": 0},
        {"fit": []},
        {"margin": -1},
        {"x": 1},
        {"range": [2, 1]},
        {"range": None},
        {"pages": 0},
    ],
)
def test_damaged_preprocessing_is_refused(change):
    with pytest.raises(CapsulateError):
        Preprocessing.from_dict(Preprocessing(8, 8, 1).to_dict() | change)
