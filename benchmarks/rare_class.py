"""Whether a class that is 50 times rarer than the others is found with default settings.

Usage: python benchmarks/rare_class.py FOLDER SCRATCH [--validate] [--from-scratch]

FOLDER has train/ and test/, with a folder for each class. Each class in turn is cut to a fiftieth of the others' mean.
With --validate, training images that were set aside are scored in place of the test split.
Set CAPSULATE_FEATURES, so that each image passes through the backbone once for all runs.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

import capsulate
from capsulate import console

RATIO, SET_ASIDE = 50, 60


def files_by_class(folder: Path) -> dict[str, list[Path]]:
    return {group.name: sorted(group.iterdir()) for group in sorted(folder.iterdir()) if group.is_dir()}


def as_pairs(files: dict[str, list[Path]]) -> tuple[list[Path], list[str]]:
    return [file for group in files.values() for file in group], [name for name, group in files.items() for _ in group]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--from-scratch", action="store_true")
    arguments = parser.parse_args()
    train, scored = files_by_class(arguments.folder / "train"), files_by_class(arguments.folder / "test")
    for files in train.values():
        random.Random(0).shuffle(files)
    if arguments.validate:
        scored = {name: files[:SET_ASIDE] for name, files in train.items()}
        train = {name: files[SET_ASIDE:] for name, files in train.items()}

    def recalls(name: str, files: dict[str, list[Path]]) -> dict[str, float]:
        out = arguments.scratch / name
        if not out.exists():
            data = {"train": as_pairs(files), "test": as_pairs(scored)}
            with console.silenced():
                capsulate.train(data, out=out, backbone="none" if arguments.from_scratch else "auto", report=False)
        return capsulate.Run(out).evaluation("test").recall

    whole = recalls("whole", train)
    found, lost = [], []
    for rare, files in train.items():
        others = [name for name in train if name != rare]
        count = round(fmean(len(train[name]) for name in others) / RATIO)
        cut = recalls(f"rare-{rare}", train | {rare: files[:count]})
        found.append(cut[rare])
        lost.append(fmean(whole[name] - cut[name] for name in others))
        print(
            f"{rare}, {count} images: recall {found[-1]:.1%}; the others lose {100 * lost[-1]:.1f} points", flush=True
        )
    print(f"Mean: recall {fmean(found):.1%}; the others lose {100 * fmean(lost):.1f} points")


if __name__ == "__main__":
    main()
