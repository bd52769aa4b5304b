"""Time one image through a model's float C and through its ONNX export, in turns and on one thread.

python benchmarks/exports.py RUN...
"""

import ctypes
import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from compare import in_turns, row

import capsulate

TURNS, CALLS = 15, 20
WORKSPACE_BYTES = 2**28  # more than any needs; pages that are not touched cost nothing


def compared(run: str, folder: Path) -> str:
    classifier = capsulate.load(run)
    for name in "net.c", "net.onnx":
        classifier.export(folder / name)
    subprocess.run(
        ["cc", "-O3", "-march=native", "-shared", "-fPIC", "net.c", "-o", "net.so", "-lm"], cwd=folder, check=True
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(folder / "net.onnx", options)
    pixels = np.random.default_rng(0).integers(0, 256, classifier.preprocessing.input_shape, np.uint8)
    probabilities, workspace = np.empty(len(classifier.classes), np.float32), np.empty(WORKSPACE_BYTES, np.uint8)
    addresses = (ctypes.c_void_p(each.ctypes.data) for each in (probabilities, workspace))
    works = (
        partial(runtime.run, ["probabilities"], {"images": pixels[None].astype(np.float32) / 255}),
        partial(ctypes.CDLL(str(folder / "net.so")).net_predict, pixels.transpose(1, 2, 0).tobytes(), *addresses),
    )
    sides = (lambda work=work: statistics.median(timeit.repeat(work, number=1, repeat=CALLS)) for work in works)
    return row(Path(run).name, *in_turns(TURNS, *sides))


if __name__ == "__main__":
    print("| Model | onnxruntime | C | Ratio |\n|---|---|---|---|")
    for run in sys.argv[1:]:
        with TemporaryDirectory() as folder:
            print(compared(run, Path(folder)), flush=True)
