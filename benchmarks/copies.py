"""How well and how fast copies are found. Usage: copies.py PHOTOS [DATA ...]

PHOTOS is a folder of at least 1,000 photographs. Each DATA should have no copies, so that its pairs count as false.
"""

import io
import random
import sys
import time

import numpy as np
import torch
from PIL import Image

from capsulate.data import DataOptions, Preprocessing, decode_images, find_images, load_dataset, scan, warp
from capsulate.data.near_duplicates import find_copies


def degraded(path):
    picture, scale = Image.open(path).convert("RGB"), random.choice([0.5, 0.6, 0.75, 0.9, 1.3, 2])
    resampling = random.choice([Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
    picture = picture.resize([round(side * scale) for side in picture.size], resampling)
    picture.save(file := io.BytesIO(), "jpeg", quality=random.choice([30, 40, 50, 60, 75, 90]))
    return Image.open(file)


def seconds(held):
    started = time.perf_counter()
    find_copies(held, np.arange(len(held)))
    return time.perf_counter() - started


photos, *others = sys.argv[1:]
random.seed(1)
files = random.sample(find_images([photos]), 1000)
sources = [*files, *map(degraded, files)]
for side in 32, 56, 168:
    sets = find_copies(decode_images(sources, Preprocessing(side, side, 3)).images.numpy(), np.arange(2000))
    print(f"Held at {side}: {np.mean(sets[:1000] == sets[1000:]):.1%} of 1,000 copies are found")

for data in others:
    dataset = load_dataset(scan(data), DataOptions())
    pairs = list(dataset.duplicates.csv_rows())[1:]
    print(f"{data}: {len(pairs)} pairs among {len(dataset.train.pixels):,} images", [row[:4:3] for row in pairs[:3]])

clothes = torch.from_numpy(load_dataset(scan("fashion-mnist"), DataOptions()).train.pixels)
print(f"Fashion-MNIST: {min(seconds(clothes.numpy()) for _ in range(3)):.2f} s")
many = torch.cat([clothes, *(warp(clothes.float(), degrees).byte() for degrees in (-8, 8))]).numpy()
many = many[np.random.default_rng(0).permutation(len(many))]
for count in 20_000, 50_000, 100_000, 200_000:
    print(f"{count:,} such images, some turned: {min(seconds(many[:count]) for _ in range(3)):.2f} s")
