import numpy as np
import pytest
import torch
from PIL import Image

from capsulate.data import Augmentation, Preprocessing, augment, warp
from capsulate.errors import CapsulateError

WIDE = Preprocessing(41, 61, 1)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def spots(count):
    """Images with a spot 10 pixels right of the centre."""
    images = torch.zeros(count, *WIDE.held_shape, dtype=torch.uint8)
    images[..., 19:22, 39:42] = 255
    return images


def places(images):
    """Each spot's place from the centre, as right + i up."""
    plane = torch.complex(*torch.meshgrid(torch.arange(-30.0, 31), torch.arange(20.0, -21, -1), indexing="xy"))
    return (images[:, 0] * plane).sum((1, 2)) / images.sum((1, 2, 3))


def test_by_default_nothing_changes_and_nothing_is_drawn(noise):
    images, generator = torch.from_numpy(noise(3, 1, 41, 61)), seeded()
    assert torch.equal(augment(images, Augmentation(), WIDE, generator), images / 255)
    assert torch.equal(generator.get_state(), seeded().get_state())


def test_rotation_of_a_rectangle_matches_pillow(noise):
    pixels = noise(40, 70).astype(np.float32) / 255
    expected = np.asarray(Image.fromarray(pixels).rotate(25, Image.Resampling.BILINEAR))
    turned = warp(torch.from_numpy(pixels)[None, None], 25, 1, (0, 0))[0, 0]
    np.testing.assert_allclose(turned[10:30, 20:50], expected[10:30, 20:50], atol=1e-4)


def test_warp_turns_and_scales_and_then_shifts():
    place = places(warp(spots(1) / 255, 90, 1.5, (0.1, 0.2))).item()
    assert place == pytest.approx(15j + 6.1 - 8.2j, abs=0.1)


@pytest.mark.parametrize(
    ("augmentation", "measure", "reach"),
    [
        (Augmentation(rotate=40), lambda place: place.angle().rad2deg(), 40),
        (Augmentation(scale=0.3), lambda place: place.abs() - 10, 3),
        (Augmentation(shift=0.2), lambda place: place.real - 10, 12.2),
        (Augmentation(shift=0.2), lambda place: place.imag, 8.2),
        (Augmentation(flip=True), lambda place: place.real, 10),
    ],
)
def test_each_option_fills_its_range(augmentation, measure, reach):
    values = measure(places(augment(spots(200), augmentation, WIDE, seeded())))
    assert (values.min().item(), values.max().item()) == pytest.approx((-reach, reach), rel=0.08)


def test_a_margin_gives_every_exact_crop(noise):
    image, preprocessing = torch.from_numpy(noise(3, 6, 8)), Preprocessing(4, 6, 3, margin=1)
    crops = augment(image.expand(100, -1, -1, -1), Augmentation(), preprocessing, seeded())
    windows = torch.stack([image[:, top : top + 4, left : left + 6] / 255 for top in range(3) for left in range(3)])
    assert torch.equal(crops.unique(dim=0), windows.unique(dim=0))


@pytest.mark.parametrize("margin", [0, 1])
def test_a_shift_alone_moves_whole_pixels_and_repeats_the_edge(noise, margin):
    image, preprocessing = noise(3, 4 + 2 * margin, 8 + 2 * margin), Preprocessing(4, 8, 3, margin=margin)
    shifted = augment(
        torch.from_numpy(image).expand(3000, -1, -1, -1), Augmentation(shift=0.25), preprocessing, seeded()
    )
    padded = np.pad(image, [(0, 0), (1, 1), (2, 2)], mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 4, 8)).reshape(-1, 3, 4, 8)
    assert torch.equal(shifted.unique(dim=0), (torch.tensor(windows) / 255).unique(dim=0))


def test_a_shift_of_under_a_pixel_is_not_rounded_away():
    moved = places(augment(spots(200), Augmentation(shift=0.01), WIDE, seeded())).imag
    assert moved.max().item() == pytest.approx(0.41, rel=0.08)


def test_the_generator_alone_decides(noise):
    images, preprocessing = torch.from_numpy(noise(5, 3, 12, 16)), Preprocessing(8, 12, 3, margin=2)
    first, again, other = (
        augment(images, Augmentation(20, 0.1, 0.1, True), preprocessing, seeded(s)) for s in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.shape == (5, 3, 8, 12) and 0 <= first.min() < first.max() <= 1


def test_mixed_precision_changes_nothing():
    with torch.autocast("cpu"):
        mixed = augment(spots(2), Augmentation(rotate=20), WIDE, seeded())
    assert torch.equal(mixed, augment(spots(2), Augmentation(rotate=20), WIDE, seeded()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_host_never_waits_for_the_device():
    images, generator = torch.zeros(5, 3, 12, 16, dtype=torch.uint8, device="cuda"), torch.Generator("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert augment(images, Augmentation(20, 0.1, 0.1, True), Preprocessing(8, 12, 3, margin=2), generator).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("name", "value"), [("rotate", -1), ("rotate", 400), ("scale", 1), ("shift", 4), ("flip", "no")]
)
def test_bad_amounts_are_named(name, value):
    with pytest.raises(CapsulateError, match=name):
        Augmentation(**{name: value})


def changed(images, **amounts):
    preprocessing = Preprocessing(*images.shape[2:], images.shape[1])
    return augment(images, Augmentation(**amounts), preprocessing, torch.Generator().manual_seed(0))


def test_inset_moves_and_shrinks_but_keeps_every_corner():
    images = torch.zeros(200, 4, 40, 60, dtype=torch.uint8)
    for channel, (top, left) in enumerate([(1, 1), (1, 55), (35, 1), (35, 55)]):
        images[:, channel, top : top + 4, left : left + 4] = 255
    result = changed(images, inset=0.3)
    areas = result.sum((2, 3)) / 16
    assert 0.45 < areas.min() < 0.55 < 0.95 < areas.max() < 1.05
    assert result[:, 0].sum(1).argmax(1).max() > 12


def test_color_jitter_keeps_the_hue_and_stays_within_its_amount():
    result = changed(
        torch.tensor([120, 100, 80], dtype=torch.uint8).view(1, 3, 1, 1).repeat(300, 1, 2, 2), color_jitter=0.2
    )
    red, green, blue = 255 * result[:, :, 0, 0].T
    torch.testing.assert_close(red - green, green - blue, atol=1e-3, rtol=0)
    assert 80 <= green.min() < 82 < 118 < green.max() <= 120
    assert 0.64 <= ((red - green) / green / 0.2).min() < 0.75


def test_erasing_covers_one_rectangle_in_its_share_of_the_images(noise):
    images = torch.from_numpy(noise(400, 1, 40, 20))
    covered = (changed(images, erase=0.25) != images / 255)[:, 0]
    rows, columns = covered.any(2).sum(1), covered.any(1).sum(1)
    assert torch.equal(covered.sum((1, 2)), rows * columns)
    assert 80 < (rows > 0).sum() < 120
    assert (rows.max(), columns.max()) == (20, 10)
