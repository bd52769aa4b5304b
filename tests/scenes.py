"""Pictures for the tests of copies and groups."""

import numpy as np
from PIL import Image


def scene(seed, side=120):
    """Return a picture with detail at every scale, as a photograph has."""
    random = np.random.default_rng(seed)
    mixed = np.zeros((side, side, 3))
    for cells, weight in (3, 0.5), (8, 0.35), (24, 0.15):
        layer = Image.fromarray(random.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        mixed += weight * np.asarray(layer.resize((side, side), Image.BICUBIC))
    return Image.fromarray(mixed.astype(np.uint8))


def view(seed, number):
    """Return one of several views of a scene. They are alike, and no copies."""
    return scene(seed, 48).crop((2 * number, number, 2 * number + 32, number + 32))


def part(seed, cracked=False, noise=3):
    """Return a striped part under a fixed camera, with the sensor's noise and perhaps a crack one pixel wide."""
    random = np.random.default_rng(seed)
    levels = random.normal(170, noise, (128, 128))
    levels[np.arange(128) % 32 < 5] -= 110
    if cracked:
        top, left = random.integers(8, 90, 2)
        levels[top : top + 24, left] *= 0.6
    return Image.fromarray(levels.astype(np.uint8))


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
