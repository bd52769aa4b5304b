"""Whether wrong labels come to the top of suspects.csv, with default settings.

    python benchmarks/wrong_labels.py flowers/train [--images 100]

One label in twenty is changed to another class at random.
"""

import argparse
import csv
import random
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import capsulate
from capsulate import console

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, help="with a folder for each class")
parser.add_argument("--images", type=int, help="the most of a class")
arguments = parser.parse_args()

draws = random.Random(0)
classes = sorted(group.name for group in arguments.folder.iterdir() if group.is_dir())
files = [file for name in classes for file in sorted((arguments.folder / name).iterdir())[: arguments.images]]
changed = set(draws.sample(files, round(len(files) / 20)))

with TemporaryDirectory() as scratch:
    data, wrong = Path(scratch) / "images", set()
    for number, file in enumerate(files):
        label = file.parent.name
        if file in changed:
            label = draws.choice([name for name in classes if name != label])
            wrong.add(f"{label}/{number}{file.suffix}")
        (data / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, data / label / f"{number}{file.suffix}")
    with console.silenced():
        run = capsulate.train(data, out=Path(scratch) / "run", report=False)
    ranked = [row["image"] for row in csv.DictReader((run.path / "suspects.csv").read_text().splitlines())]

found = wrong.intersection(ranked[: len(ranked) // 10])
print(f"{len(found)} of {len(wrong)} wrong labels are in the first tenth of {len(ranked):,} rows.")
