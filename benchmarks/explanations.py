"""How often a map's peak is on the digit, for MNIST digits among clutter. Usage: explanations.py RUN [KEY=VALUE ...]

It trains RUN unless that exists.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch

import capsulate
from capsulate.data import DataOptions, load_dataset, scan

SIDE, SCRAPS = 60, 6


def cluttered(split, count, seed):
    """Images with scraps of other digits, their labels, and the box round each digit's ink as a mask."""
    random, digits = np.random.default_rng(seed), split.images[:, 0].numpy()
    images, boxes = np.zeros((2, count, SIDE, SIDE), np.uint8)
    corners = random.integers(0, SIDE - 27, (count, 2))
    for image, box, digit, (top, left) in zip(images, boxes, digits, corners, strict=False):
        for _ in range(SCRAPS):
            other, (a, b), (c, d) = (
                random.integers(len(digits)),
                random.integers(6, 15, 2),
                random.integers(0, SIDE - 7, 2),
            )
            np.maximum(
                image[c : c + 8, d : d + 8], digits[other, a : a + 8, b : b + 8], out=image[c : c + 8, d : d + 8]
            )
        np.maximum(image[top : top + 28, left : left + 28], digit, out=image[top : top + 28, left : left + 28])
        rows, columns = np.nonzero(digit)
        box[top + rows.min() : top + rows.max() + 1, left + columns.min() : left + columns.max() + 1] = 1
    return images, split.labels[:count].numpy(), boxes


run, settings = Path(sys.argv[1]), dict(each.split("=") for each in sys.argv[2:])
mnist = load_dataset(scan("mnist"), DataOptions())
if not run.exists():
    capsulate.train(
        cluttered(mnist.train, 20_000, 0)[:2], out=run, epochs=5, optimizer="muon", report=False, **settings
    )
images, labels, boxes = cluttered(mnist.test, 1000, 2)
trained = capsulate.load(run)
untrained = copy.deepcopy(trained)
torch.manual_seed(0)
fresh = capsulate.create_model(trained.model.name, (1, SIDE, SIDE), 10, **trained.model.options.to_dict())
untrained.model.load_state_dict(dict(fresh.named_parameters()), strict=False)
ours, random = (capsulate.explain(each, list(images)) for each in (trained, untrained))
right = np.flatnonzero([each.label == str(label) for each, label in zip(ours, labels, strict=True)])
print(f"{len(right)} of 1,000 answers are right. The box is {boxes.mean():.1%} of an image.")
for name in ["routed"] * (ours[0].routed is not None) + ["grad_cam"]:
    maps, others = (np.stack([getattr(each[index], name).ravel() for index in right]) for each in (ours, random))
    hits = [
        boxes[right].reshape(len(right), -1)[np.arange(len(right)), each.argmax(1)].mean() for each in (maps, others)
    ]
    likeness = np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(maps, others, strict=True) if a.any() and b.any()])
    print(f"{name}: on the digit {hits[0]:.1%}; with random weights {hits[1]:.1%}, and a correlation of {likeness:.2f}")
