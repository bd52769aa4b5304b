"""Where a pretrained backbone beats training from scratch on small images, which decides `--backbone auto`.

    python benchmarks/backbone_rule.py plankton/ belgium-tsc yale-b cifar-10 fashion-mnist mnist

Each set is given to `train` as a user's own images. Whole groups of its training images are set aside and scored, so
no test split has a part in the choice. Set CAPSULATE_FEATURES, so that each image passes through the backbone once.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import capsulate
from capsulate import console
from capsulate.data import Manifest, scan
from capsulate.data.sizing import typical_side
from capsulate.options.data import Reading
from capsulate.options.matrix import DEFAULT_BACKBONE

SCORED = 600


def set_aside(manifest: Manifest) -> tuple[list[int], list[int]]:
    """Return the images to score, and the other training images in a random order."""
    indices = manifest.indices("train")
    groups = defaultdict(list)
    for index, group in zip(indices.tolist(), manifest.groups_at(indices) or indices.tolist(), strict=True):
        groups[group].append(index)
    scored, others = [], []
    for group in random.Random(0).sample(list(groups.values()), len(groups)):
        (scored if len(scored) < SCORED else others).extend(group)
    return scored, others


def first_of_each_class(manifest: Manifest, indices: list[int], count: int) -> list[int]:
    classes = defaultdict(list)
    for index in indices:
        classes[manifest.labels[index]].append(index)
    return [index for members in classes.values() for index in members[:count]]


def accuracy(manifest: Manifest, trained: list[int], scored: list[int], backbone: str) -> float:
    data = {
        split: ([manifest.image(index) for index in indices], [manifest.labels[index] for index in indices])
        for split, indices in (("train", trained), ("test", scored))
    }
    with TemporaryDirectory() as scratch, console.silenced():
        run = capsulate.train(
            data, out=Path(scratch) / "run", backbone=backbone, val_fraction=0, cross_fit=0, report=False
        )
        return run.metrics["test_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--images", nargs="+", type=int, default=[20], help="the most of a class")
    arguments = parser.parse_args()
    print("| Data | Side | Training images | From scratch | On the backbone |\n|---|---|---|---|---|")
    for data in arguments.data:
        manifest = scan(data, Reading())
        scored, others = set_aside(manifest)
        for count in arguments.images:
            trained = first_of_each_class(manifest, others, count)
            scores = [f"{100 * accuracy(manifest, trained, scored, name):.1f}" for name in ("none", DEFAULT_BACKBONE)]
            cells = [Path(data).name, f"{typical_side(manifest):.0f}", f"{len(trained):,}", *scores]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
