"""What adding a class with --from costs the others, on BelgiumTS. Usage: new_class.py SCRATCH [val] [KEY=VALUE ...]

For each of three classes, it trains on the other 61, and then on five images of each of the 62. With `val` it scores
the first run's validation images, to choose settings by.
"""

import sys
from pathlib import Path

import numpy as np

import capsulate
from capsulate import console
from capsulate.data import DataOptions, load_dataset, scan

scratch, settings = Path(sys.argv[1]), dict(each.split("=") for each in sys.argv[2:] if "=" in each)
signs = load_dataset(scan("belgium-tsc"), DataOptions())
names = np.array(signs.classes)


def pairs(split, chosen):
    return split.images[chosen].numpy(), names[split.labels[chosen]]


for seed, new in enumerate([19] if "val" in sys.argv else [19, 38, 61]):
    scored, first = signs.val if "val" in sys.argv else signs.test, scratch / f"without-{new}"
    few = load_dataset(scan("belgium-tsc"), DataOptions(per_class=5, seed=0)).train
    with console.silenced():
        if not first.exists():
            data = {
                "train": pairs(signs.train, signs.train.labels != new),
                "val": pairs(signs.val, signs.val.labels != new),
            }
            capsulate.train(data, out=first, recipe="default-matrix", seed=seed, report=False)
        out = scratch / f"with-{new}-{len(list(scratch.iterdir()))}"
        second = capsulate.train(pairs(few, slice(None)), out=out, start_from=first, report=False, **settings)
        before, after = (capsulate.load(run).evaluate(pairs(scored, scored.labels != new)) for run in (first, second))
        added = capsulate.load(second).evaluate(pairs(scored, scored.labels == new))
    print(
        f"Class {new} {settings}: the others go from {before.accuracy:.2%} to {after.accuracy:.2%}, "
        f"and it gets {added.accuracy:.1%} of {added.images}"
    )
