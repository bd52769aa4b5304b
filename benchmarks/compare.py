"""Time this checkout against a git revision, on two threads, and print the table of docs/performance.md.

    python benchmarks/compare.py e7fe2d0

The sides take turns, since a shared machine's speed drifts. A ratio is the median over turns, with their range.
"""

import argparse
import compileall
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
THREADS = 2
VECTOR_MODELS = "capsnet", "residual-capsnet", "dcnet", "dcnet++"

Times = list[float]


class Side:
    """One version of Capsulate, which runs in processes of its own."""

    def __init__(self, source: Path, scratch: Path) -> None:
        compileall.compile_dir(source, quiet=1)  # as installing does
        self.environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": str(THREADS)}
        self.source, self.scratch, self.metrics = source, scratch, dict[str, list[dict[str, Any]]]()

    @cached_property
    def _worker(self) -> "subprocess.Popen[str]":
        command = [sys.executable, ROOT / "benchmarks/worker.py"]
        return subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def work(self, name: str, *arguments: object, threads: int = THREADS, seconds: float = 0.5) -> float:
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps([name, arguments, threads, seconds], default=str), file=self._worker.stdin, flush=True)
        return float(self._worker.stdout.readline())

    def python(self, *arguments: str | Path) -> float:
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], env=self.environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - start

    def train(self, arguments: str) -> float:
        """The time of the whole command."""
        out = Path(mkdtemp(dir=self.scratch))
        seconds = self.python("-m", "capsulate", "train", *arguments.split(), "--precision", "float32", "--out", out)
        self.metrics.setdefault(arguments, []).append(json.loads((out / "metrics.json").read_text()))
        return seconds

    def recipe(self, name: str) -> dict[str, Any]:
        return tomllib.loads((self.source / f"capsulate/training/recipes/{name}.toml").read_text(encoding="utf-8"))

    def reported(self, arguments: str, key: str) -> Times:
        return [metrics[key] for metrics in self.metrics[arguments]]

    @cached_property
    def default_run(self) -> Path:
        """Making it also compiles the kernels and the fonts' cache."""
        out = Path(mkdtemp(dir=self.scratch))
        self.python("-m", "capsulate", "train", "--epochs", "1", "--limit", "500", "--out", out)
        return out


def in_turns(turns: int, *sides: Callable[[], float]) -> list[Times]:
    times: list[Times] = [[] for _ in sides]
    for turn in range(turns):
        for side, own in list(zip(sides, times, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(side())
    return times


def ratios(first: Times, second: Times) -> Times:
    return [a / b for a, b in zip(first, second, strict=True)]


def row(title: str, first: Times, second: Times) -> str:
    each = ratios(first, second)
    medians = (statistics.median(times) for times in (first, second))
    cells = (f"{1e3 * median:.3g} ms" if median < 1 else f"{median:.3g} s" for median in medians)
    return f"| {title} | {' | '.join(cells)} | {statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f}) |"


def steps(old: Side, new: Side, turns: int) -> Iterator[str]:
    for variant in "normalized", "hasani":
        times = in_turns(5 * turns, *(partial(side.work, "step", variant) for side in (old, new)))
        yield row(f"`{variant}` 212 step: revision / now", *times)
    sides = partial(old.work, "step", "plain"), *(partial(new.work, "step", name) for name in ("normalized", "hasani"))
    plain, normalized, hasani = in_turns(2 * turns, *sides)
    yield row("Step: plain PyTorch / `normalized`", plain, normalized)
    yield row("Step: plain PyTorch / `hasani`", plain, hasani)


def threads(old: Side, new: Side, turns: int) -> Iterator[str]:
    works = ("step", "normalized"), ("products",)
    times = in_turns(5 * turns, *(partial(new.work, *work, threads=count) for work, count in product(works, (1, 2))))
    yield row("`normalized` 212 step: one thread / two", *times[:2])
    yield row("A matrix product: one thread / two", *times[2:])


def epoch(old: Side, new: Side, turns: int) -> Iterator[str]:
    matrix, cnn = "fashion-mnist --epochs 1", "fashion-mnist --epochs 1 --model cnn --no-report"
    assert old.default_run and new.default_run
    times = in_turns(turns, *(partial(side.train, line) for line, side in product((matrix, cnn), (old, new))))
    scores = " / ".join(f"{side.reported(matrix, 'test_accuracy')[0]:.2%}" for side in (old, new))
    yield row(f"`train {matrix}`, to {scores}: revision / now", *times[:2])
    for name, side in ("in the revision", old), ("now", new):
        training = (side.reported(line, "train_seconds") for line in (matrix, cnn))
        yield row(f"Its training {name}: `matrix` / `cnn`", *training)
    yield row("Training of `cnn`: revision / now", *(side.reported(cnn, "train_seconds") for side in (old, new)))


def prediction(old: Side, new: Side, turns: int) -> Iterator[str]:
    Image.effect_noise((28, 28), 64).save(image := new.scratch / "image.png")
    sides = (partial(side.work, "prediction", side.default_run, image, seconds=0.2) for side in (old, new))
    yield row("Predicting one image: revision / now", *in_turns(10 * turns, *sides))
    commands = (partial(side.python, "-m", "capsulate", "predict", side.default_run, image) for side in (old, new))
    before, now, bare = in_turns(3 * turns, *commands, partial(new.python, "-c", "import torch"))
    yield row("`capsulate predict` in the revision / `import torch`", before, bare)
    yield row("`capsulate predict` now / `import torch`", now, bare)


def vectors(old: Side, new: Side, turns: int) -> Iterator[str]:
    for name, trains in product(VECTOR_MODELS, (False, True)):
        times = {}
        for batch in 1, 2, 4, 8:
            sides = (
                partial(new.work, "vector", name, batch, trains, way, seconds=0.1) for way in ("reference", "auto")
            )
            times[batch] = in_turns(2 * turns, *sides)
        worst = min(times, key=lambda batch: statistics.median(ratios(*times[batch])))
        work = "step" if trains else "prediction"
        yield row(f"`{name}` {work}, at its worst batch of {worst}: reference / default", *times[worst])


def accuracy(old: Side, new: Side, turns: int) -> Iterator[str]:
    """Whole runs could not take turns, so one epoch of each counts for as many as its recipe has."""
    recipes = {old: "best-fashion-mnist", new: "quick-fashion-mnist"}
    lines = {side: f"--recipe {name} --epochs 1 --no-report" for side, name in recipes.items()}
    assert old.default_run and new.default_run
    in_turns(turns, *(partial(side.train, line) for side, line in lines.items()))
    times = (
        [seconds * side.recipe(name)["epochs"] for seconds in side.reported(lines[side], "train_seconds")]
        for side, name in recipes.items()
    )
    yield row("Training: the revision's `best-fashion-mnist` / `quick-fashion-mnist`", *times)


PARTS = {part.__name__: part for part in (steps, threads, epoch, prediction, vectors, accuracy)}


def source_of(revision: str) -> Path:
    """It stays under build/, and its compiled kernels with it."""
    commit = subprocess.check_output(["git", "rev-parse", "--verify", f"{revision}^{{commit}}"], cwd=ROOT, text=True)
    folder = ROOT / "build/revisions" / commit.strip()
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", commit.strip(), "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder / "src"


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts of the table")
    parser.add_argument("--turns", type=int, default=3, help="of the epochs; shorter work takes more")
    arguments = parser.parse_args(words)
    with TemporaryDirectory() as scratch:
        old, new = (Side(source, Path(scratch)) for source in (source_of(arguments.revision), ROOT / "src"))
        print("| Work: first / second | First | Second | Ratio |\n|---|---|---|---|")
        for name in arguments.only:
            for line in PARTS[name](old, new, arguments.turns):
                print(line, flush=True)


if __name__ == "__main__":
    main()
