import numpy as np
import pytest
from PIL import Image
from sources import load_source

from capsulate.data import DataOptions, load_split
from capsulate.data.signatures import seen, signatures


@pytest.mark.parametrize("shape", [(50, 70), (50, 70, 3)])
@pytest.mark.parametrize("options", [{}, {"size": (20, 24), "margin": 2, "fit": "crop"}])
def test_training_images_are_recognised_under_other_names_and_formats(tmp_path, noise, shape, options):
    pictures = [noise(*shape) for _ in range(12)]
    for number, picture in enumerate(pictures):
        for folder, name in ("first", f"{number}.png"), ("second", f"renamed-{number}.bmp"):
            path = tmp_path / folder / "ab"[number % 2] / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(path)
    dataset = load_source(tmp_path / "first", DataOptions(val_fraction=0.3, **options))
    again = load_split(tmp_path / "second", dataset.preprocessing, dataset.classes)

    recognised = np.array(again.names)[seen(again, signatures(dataset.train))]
    assert {name.replace("renamed-", "").replace("bmp", "png") for name in recognised} == set(dataset.train.names)
    assert (len(recognised), len(again)) == (8, 12)


def test_signatures_take_eight_bytes_an_image_and_mistake_no_other_image():
    dataset = load_source("sample", DataOptions())
    stored = signatures(dataset.train)
    assert stored.nbytes == 8 * len(dataset.train)
    assert seen(dataset.train, stored).all()
    assert not seen(dataset.test, stored).any()
    assert not seen(dataset.train, stored[:0]).any()
