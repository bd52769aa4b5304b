"""Whether the answers of a default run can be trusted on 5, 20 and 100 images a class.

    python benchmarks/small_data.py DATA SCRATCH --side now
    python benchmarks/small_data.py DATA SCRATCH --side f1e61d1
    python benchmarks/small_data.py DATA SCRATCH

DATA holds flowers/, trashnet/ and plankton/, each with train/ and test/. A side adds its runs to a table in SCRATCH,
and goes on after a stop. Without a side, the table is printed. Each run gets a folder with only so many images.

The runs share the backbone's outputs through SCRATCH, which changes no answer but leaves their times meaningless.
compare.py measures those.
"""

import argparse
import csv
import hashlib
import os
import random
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

import numpy as np
import torch
from compare import ROOT, source_of

SETS = "flowers", "trashnet", "plankton"
FOREIGN_IMAGES = 100  # of each other set
CASE = "side", "data", "images", "backbone", "seed"
FIGURES = "accuracy", "confidence", "refused", "foreign_accepted", "estimate", "low", "high"


def remember_backbone_outputs(folder: Path) -> None:
    """Make each image pass through the frozen backbone once for all runs."""
    from capsulate.models.backbone import Backbone

    folder.mkdir(exist_ok=True)
    compute = Backbone.forward

    def forward(backbone: Backbone, images: torch.Tensor) -> torch.Tensor:
        if images.is_meta or images.requires_grad or not images.any():
            return compute(backbone, images)
        files = [folder / f"{hashlib.sha256(image.numpy().tobytes()).hexdigest()}.npy" for image in images]
        new = [index for index, file in enumerate(files) if not file.exists()]
        if new:
            for index, features in zip(new, compute(backbone, images[new]), strict=True):
                unfinished = folder / f"{os.getpid()}.npy"
                np.save(unfinished, features.numpy())
                unfinished.rename(files[index])
        return torch.from_numpy(np.stack([np.load(file) for file in files]))

    Backbone.forward = forward


def images_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*"))


def draw_images(source: Path, count: int, seed: int, target: Path) -> list[Path]:
    """Copy `count` images of each class into `target`, and return those that were not drawn."""
    others = []
    for group in sorted(source.iterdir()):
        files = sorted(group.iterdir())
        random.Random(seed).shuffle(files)
        (target / group.name).mkdir(parents=True)
        for file in files[:count]:
            shutil.copy(file, target / group.name)
        others += files[count:]
    return others


def measure(root: Path, name: str, count: int, backbone: str, seed: int, validates: bool) -> dict[str, float | None]:
    import capsulate

    with TemporaryDirectory() as scratch:
        images = Path(scratch) / name
        others = draw_images(root / name / "train", count, seed, images)
        scored = random.Random(seed).sample(others, 500) if validates else images_in(root / name / "test")
        run = capsulate.train(images, out=Path(scratch) / "run", seed=seed, backbone=backbone, report=False)
        metrics, classifier = run.metrics, capsulate.load(run)
    foreign = []
    for other in SETS:
        if other != name:
            files = images_in(root / other / ("train" if validates else "test"))
            foreign += random.Random(0).sample(files, FOREIGN_IMAGES)

    answers = classifier.predict(scored, reject=True)
    likeliest = [max(answer.probabilities, key=answer.probabilities.get) for answer in answers]
    low, high = metrics.get("val_accuracy_interval") or (None, None)
    return {
        "accuracy": fmean(label == file.parent.name for label, file in zip(likeliest, scored, strict=True)),
        "confidence": fmean(max(answer.probabilities.values()) for answer in answers),
        "refused": fmean(answer.label is None for answer in answers),
        "foreign_accepted": fmean(answer.label is not None for answer in classifier.predict(foreign, reject=True)),
        "estimate": metrics["val_accuracy"],
        "low": low,
        "high": high,
    }


def read_rows(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text().splitlines()))


def run_side(arguments: argparse.Namespace, file: Path) -> None:
    remember_backbone_outputs(arguments.scratch / f"features-{arguments.side}")
    for seed, count, name in product(arguments.seeds, arguments.images, arguments.sets):
        case = [arguments.side, name, str(count), arguments.backbone, str(seed)]
        if any([row[key] for key in CASE] == case for row in read_rows(file)):
            continue
        figures = measure(arguments.data, name, count, arguments.backbone, seed, arguments.validate)
        with file.open("a", newline="") as table:
            cells = ["" if figures[key] is None else f"{figures[key]:.4f}" for key in FIGURES]
            csv.writer(table, lineterminator="\n").writerow(case + cells)


def print_table(file: Path) -> None:
    cases = defaultdict(list)
    for row in read_rows(file):
        cases[row["backbone"], row["data"], int(row["images"]), row["side"]].append(row)
    print(
        "| Backbone | Data | Images a class | Side | Runs | Accuracy | Confidence | Estimate | Interval holds "
        "| Refused (most) | Others accepted |\n" + "|---" * 11 + "|"
    )
    for case, rows in sorted(cases.items()):
        values = {key: [100 * float(row[key]) for row in rows if row[key]] for key in FIGURES}
        accuracies = values["accuracy"]
        intervals = zip(values["low"], accuracies, values["high"], strict=False)
        cells = [
            len(rows),
            f"{fmean(accuracies):.1f} ± {stdev(accuracies) if len(rows) > 1 else 0:.1f}",
            f"{fmean(values['confidence']):.1f}",
            f"{fmean(values['estimate']):.1f}",
            sum(low <= accuracy <= high for low, accuracy, high in intervals) if values["low"] else "",
            f"{fmean(values['refused']):.1f} ({max(values['refused']):.1f})",
            f"{fmean(values['foreign_accepted']):.1f}",
        ]
        print("|", " | ".join(map(str, [*case, *cells])), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--side", help="now, or a git revision")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--images", nargs="+", type=int, default=[5, 20, 100], help="of a class")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--backbone", default="auto", help="none trains from scratch")
    parser.add_argument("--validate", action="store_true", help="score training images that were not drawn")
    arguments = parser.parse_args()
    file = arguments.scratch / ("small-data-validation.csv" if arguments.validate else "small-data.csv")
    if not file.exists():
        arguments.scratch.mkdir(parents=True, exist_ok=True)
        file.write_text(",".join(CASE + FIGURES) + "\n")
    if arguments.side is None:
        print_table(file)
        return
    source = ROOT / "src" if arguments.side == "now" else source_of(arguments.side)
    if os.environ.get("PYTHONPATH") == str(source):
        run_side(arguments, file)
    else:
        subprocess.run([sys.executable, *sys.argv], env=os.environ | {"PYTHONPATH": str(source)}, check=True)


if __name__ == "__main__":
    main()
