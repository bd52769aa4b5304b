"""How well and how fast copies and groups are found. Usage: copies.py PHOTOS [DATA ...]

PHOTOS is a folder of at least 1,000 photographs, of which copies are made. For each DATA it lists the groups and the
pairs of copies that are found, to be looked at.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from capsulate.data import DataOptions, find_images, load_dataset, scan, warp
from capsulate.data.near_duplicates import find_matches

COPIES = 1000
SCALES = 0.5, 0.6, 0.75, 0.9, 1, 1.3, 2
FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS
QUALITIES = 30, 40, 50, 60, 75, 90
SIZES = (32, 32), (56, 56), (40, 64), (168, 168)
COUNTS = 20_000, 50_000, 100_000, 200_000


def load(data, **settings):
    options = DataOptions(**settings)
    return load_dataset(scan(data, options), options)


def write_copies(photos, folder):
    """Write photographs to train/, and to test/ each in a random orientation, size and JPEG quality."""
    chance = random.Random(1)
    for number, path in enumerate(chance.sample(find_images([photos]), COPIES)):
        original, copy = (folder / split / "ab"[number % 2] for split in ("train", "test"))
        original.mkdir(parents=True, exist_ok=True)
        copy.mkdir(parents=True, exist_ok=True)
        (original / f"{number}{Path(path).suffix}").write_bytes(Path(path).read_bytes())

        picture = Image.open(path).convert("RGB")
        turn = chance.choice([None, *Image.Transpose])
        if turn is not None:
            picture = picture.transpose(turn)
        scale = chance.choice(SCALES)
        picture = picture.resize([round(side * scale) for side in picture.size], chance.choice(FILTERS))
        picture.save(copy / f"{number}.jpg", quality=chance.choice(QUALITIES))


def report_recall(photos):
    with tempfile.TemporaryDirectory() as folder:
        write_copies(photos, Path(folder))
        for height, width in SIZES:
            found = 0
            for copies in load(folder, size=(height, width), val_fraction=0).duplicates.sets:
                numbers = [Path(copy.name).stem for copy in copies]
                found += len(numbers) - len(set(numbers))
            print(f"Decoded at {height}×{width}: {found / COPIES:.1%} of {COPIES:,} copies are found")


def report_findings(data):
    dataset = load(data)
    groups = set(dataset.manifest.groups) - {None}
    pairs = list(dataset.duplicates.csv_rows())[1:]
    print(f"{data}: {len(groups):,} groups by {dataset.manifest.grouped_by}, and {len(pairs)} pairs of copies")
    for image, _, _, copy, *_ in pairs:
        print(f"  {image} = {copy}")


def report_times(name, images):
    def seconds(count):
        started = time.process_time()
        find_matches(images, np.arange(count), np.zeros(count, np.intp), lambda index, side: images[index])
        return time.process_time() - started

    times = ", ".join(f"{min(seconds(count), seconds(count)):.2f} s for {count:,}" for count in COUNTS)
    print(f"{name}: {times}")


def main(photos, *others):
    report_recall(photos)
    for data in others:
        report_findings(data)

    chance = np.random.default_rng(0)
    clothes = torch.from_numpy(load("fashion-mnist").train.pixels)
    tilted = [warp(clothes.float(), degrees).byte() for degrees in (-8, 8)]
    report_times("Fashion-MNIST, some tilted", chance.permutation(torch.cat([clothes, *tilted]).numpy()))
    noise = chance.integers(0, 8, (max(COUNTS), *clothes.shape[1:]), np.uint8)
    report_times("One picture with noise, as from a fixed camera", clothes[0].numpy() // 2 + noise)


if __name__ == "__main__":
    main(*sys.argv[1:])
