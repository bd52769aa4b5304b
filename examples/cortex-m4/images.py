"""python images.py MODEL DATA COUNT FILE: write so many test images as the firmware reads them."""

import sys
from pathlib import Path

import capsulate
from capsulate.data import load_split

model, data, count, file = sys.argv[1:]
classifier = capsulate.load(model)
split = load_split(data, classifier.preprocessing, classifier.classes).at_most(int(count))
images = classifier.preprocessing.centre(split.images).permute(0, 2, 3, 1).numpy()
with Path(file).open("wb") as out:
    for label, pixels in zip(split.labels.tolist(), images, strict=True):
        out.write(label.to_bytes(4, "little") + pixels.tobytes())
