"""Time this checkout against a git revision, on two threads, and print the table of docs/performance.md.

    python benchmarks/compare.py f1e61d1

The sides take turns, since a shared machine's speed drifts. A ratio is the median over turns, with their range.
Whole commands have default settings, and another seed in each turn. CAPSULATE_DATA has to hold trashnet/.
"""

import argparse
import compileall
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, mkdtemp
from typing import Any

import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
THREADS = 2
VECTOR_MODELS = "capsnet", "residual-capsnet", "dcnet", "dcnet++"
VECTOR_STEPS = ("residual-capsnet", 100, 1, 28), ("dcnet", 32, 1, 28), ("dcnet++", 32, 3, 32)

Times = list[float]


class Side:
    """One version of Capsulate, which runs in processes of its own."""

    def __init__(self, source: Path, scratch: Path) -> None:
        compileall.compile_dir(source, quiet=1)  # as installing does
        self.environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": str(THREADS)}
        self.source, self.scratch, self.metrics = source, scratch, dict[str, list[dict[str, Any]]]()
        self.peak_megabytes, self.output, self.last_run = 0.0, "", Path()

    @cached_property
    def _worker(self) -> "subprocess.Popen[str]":
        command = [sys.executable, ROOT / "benchmarks/worker.py"]
        return subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def work(self, name: str, *arguments: object, threads: int = THREADS, seconds: float = 0.5) -> float:
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps([name, arguments, threads, seconds], default=str), file=self._worker.stdin, flush=True)
        return float(self._worker.stdout.readline())

    def python(self, *arguments: str | Path) -> float:
        """Return the time of a whole process, and keep its peak memory and its output."""
        with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, *arguments], env=self.environment, stdout=output, stderr=errors)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            output.seek(0)
            errors.seek(0)
            if status:
                sys.exit(errors.read())
            self.peak_megabytes, self.output = usage.ru_maxrss / 1e3, output.read()
        return seconds

    def train(self, arguments: str) -> float:
        """Return the time of the whole command, with the next seed."""
        self.last_run, earlier = Path(mkdtemp(dir=self.scratch)), self.metrics.setdefault(arguments, [])
        words = *arguments.split(), "--seed", str(len(earlier)), "--out", self.last_run
        seconds = self.python("-m", "capsulate", "train", *words)
        earlier.append(json.loads((self.last_run / "metrics.json").read_text()) | {"megabytes": self.peak_megabytes})
        return seconds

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


def outcome(old: Side, new: Side, arguments: str) -> str:
    """Return a row for the test accuracy of each seed, and one for the peak memory."""
    accuracies = (
        ", ".join(f"{value:.2%}" for value in side.reported(arguments, "test_accuracy")) for side in (old, new)
    )
    return f"| Its test accuracy | {' | '.join(accuracies)} | |\n" + memory_row(
        *(max(side.reported(arguments, "megabytes")) for side in (old, new))
    )


def memory_row(before: float, now: float) -> str:
    return f"| Its peak memory | {before:,.0f} MB | {now:,.0f} MB | {before / now:.2f} |"


def photographs(old: Side, new: Side, turns: int) -> Iterator[str]:
    data = Path(os.environ["CAPSULATE_DATA"]) / "trashnet"
    for side in old, new:  # which downloads the backbone, and compiles the kernels
        side.python("-m", "capsulate", "train", few_images(side, data, 2), "--out", mkdtemp(dir=side.scratch))
    before, now = in_turns(turns, *(partial(side.train, str(data)) for side in (old, new)))
    yield row("`train trashnet`: revision / now", before, now)
    yield outcome(old, new, str(data))
    script = new.python(ROOT / "benchmarks/short_script.py", data)
    yield row(f"A short script, once, to {float(new.output):.2%} / `train trashnet` now", [script], now[-1:])

    files = sorted(data.glob("train/*/*"))[::3][:500]
    commands = (partial(side.python, "-m", "capsulate", "predict", side.last_run, *files) for side in (old, new))
    yield row("`predict` on 500 photographs: revision / now", *in_turns(turns, *commands))
    yield memory_row(old.peak_megabytes, new.peak_megabytes)


def small_data(old: Side, new: Side, turns: int) -> Iterator[str]:
    for count in 5, 20, 100:
        folder = few_images(new, Path(os.environ["CAPSULATE_DATA"]) / "trashnet", count)
        times = in_turns(turns, *(partial(side.train, str(folder)) for side in (old, new)))
        yield row(f"`train` on {count} images of each class of it: revision / now", *times)


def few_images(side: Side, data: Path, count: int) -> Path:
    """Return a new folder with the first training images of each class."""
    folder = Path(mkdtemp(dir=side.scratch))
    for group in (data / "train").iterdir():
        (folder / group.name).mkdir()
        for file in sorted(group.iterdir())[:count]:
            shutil.copy(file, folder / group.name)
    return folder


def steps(old: Side, new: Side, turns: int) -> Iterator[str]:
    for batch, side_length, classes in (128, 24, 10), (16, 40, 62):
        sides = (partial(side.work, "step", "normalized", batch, side_length, classes) for side in (old, new))
        title = f"`matrix` step, {batch} images of {side_length}×{side_length}, {classes} classes: revision / now"
        yield row(title, *in_turns(5 * turns, *sides))
    sides = partial(old.work, "step", "plain"), partial(new.work, "step", "normalized")
    yield row("The first of those: plain PyTorch / now", *in_turns(turns, *sides))


def vector_steps(old: Side, new: Side, turns: int) -> Iterator[str]:
    """Where bfloat16 would only be emulated, it is left out."""
    for name, batch, channels, length in VECTOR_STEPS:
        for in_bfloat16 in [False, True] if torch.cpu.get_capabilities().get("avx512_bf16") else [False]:
            work = "vector_step", name, batch, channels, length
            times = in_turns(3 * turns, partial(old.work, *work, False), partial(new.work, *work, in_bfloat16))
            now = "now in bfloat16" if in_bfloat16 else "now"
            yield row(f"`{name}` step, {batch} images of {length}×{length}: revision / {now}", *times)


def threads(old: Side, new: Side, turns: int) -> Iterator[str]:
    works = ("step", "normalized"), ("products",)
    times = in_turns(5 * turns, *(partial(new.work, *work, threads=count) for work, count in product(works, (1, 2))))
    yield row("`normalized` 212 step: one thread / two", *times[:2])
    yield row("A matrix product: one thread / two", *times[2:])


def epoch(old: Side, new: Side, turns: int) -> Iterator[str]:
    matrix, cnn = "fashion-mnist --epochs 1", "fashion-mnist --epochs 1 --model cnn --no-report"
    assert old.default_run and new.default_run
    times = in_turns(turns, partial(old.train, matrix), partial(new.train, matrix), partial(new.train, cnn))
    yield row(f"`train {matrix}`: revision / now", *times[:2])
    yield outcome(old, new, matrix)
    yield row("Its training now: `matrix` / `cnn`", *(new.reported(line, "train_seconds") for line in (matrix, cnn)))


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


PARTS = {
    part.__name__: part for part in (photographs, small_data, steps, vector_steps, epoch, threads, prediction, vectors)
}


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
