import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def noise():
    random = np.random.default_rng(0)
    return lambda *shape: random.integers(0, 256, shape, dtype=np.uint8)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


@pytest.fixture
def write(root):
    """Write plain images under `root`, each of its own grey, and return those greys by name."""
    greys = itertools.count(1)

    def write(*names, size=(8, 8)):
        written = {}
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            written[name] = next(greys) % 256
            Image.new("L", size, written[name]).save(root / name)
        return written

    return write


@pytest.fixture
def fill(write):
    """Write so many images into each folder."""

    def fill(counts, **options):
        return write(*(f"{folder}/{i}.png" for folder, count in counts.items() for i in range(count)), **options)

    return fill


@pytest.fixture
def labels_of():
    return lambda classes, split: {n: classes[label] for n, label in zip(split.names, split.labels, strict=True)}
