"""Training on 10 GiB of images from the cache, beside the same from memory. Usage: beyond_memory.py SCRATCH

It writes CIFAR-10 as files, which are 10 GiB at 245×245. It needs Linux, that much disk, and 20 GB of memory.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from PIL import Image

from capsulate.data import DataOptions, load_dataset, scan
from capsulate.training.distributed import Distributed
from capsulate.training.plan import load_data, make_plan
from capsulate.training.run import Run
from capsulate.training.state import Progress
from capsulate.training.trainer import Trainer

scratch = Path(sys.argv[1]).absolute()
os.environ["CAPSULATE_CACHE"] = str(scratch / "cache")
for split in load_dataset(scan("cifar-10"), DataOptions(val_fraction=0)).splits.values():
    for name, image, label in zip(split.names, split.images, split.labels.tolist(), strict=True):
        (file := scratch / "photos" / str(label) / f"{name.replace('/', '-')}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, quality=95)

flags = "--backbone", "none", "--size", "245", "--minutes", "0.3", "--out", scratch / "run"
started, peak = time.monotonic(), 0
with subprocess.Popen([sys.executable, "-m", "capsulate", "train", scratch / "photos", *flags]) as command:
    while command.poll() is None:
        memory = psutil.Process(command.pid).memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
[cached] = (scratch / "cache").glob("*.images")
print(f"{cached.stat().st_size / 2**30:.2f} GiB: the command took {time.monotonic() - started:.0f} s")
print(f"Its peak besides the page cache: {peak / 2**30:.2f} GiB")

trainers = {}
for name, gigabytes in ("cache", "16"), ("memory", "100"):
    os.environ["CAPSULATE_MEMORY_GB"] = gigabytes
    run = Run(scratch / "run")
    trainers[name] = Trainer(make_plan(run.recipe, load_data(run.recipe, run.manifest())), Distributed())
    trainers[name].begin_epoch(Progress("", 1))
trainers["disk"] = trainers["cache"]


def seconds(name, turn):
    if name == "disk":  # as if the page cache had no room
        trainers[name].plan.dataset.train.pixels._mmap.madvise(4)  # MADV_DONTNEED
        with cached.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    batches, started = trainers[name].batches(turn)[:8], time.perf_counter()
    for step, batch in enumerate(batches):
        trainers[name].train_step(batch, step, 1e-3)
    return time.perf_counter() - started


for name in "cache", "disk":
    ratios = [seconds("memory", turn) / seconds(name, turn) for turn in range(7)]
    print(f"Speed from {name} over memory: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
