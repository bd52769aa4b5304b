"""Measuring time, memory and the machine."""

import os
import platform
import re
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch

Work = Callable[[], object]

_CPU_INFO = Path("/proc/cpuinfo")


def best_seconds(work: Work, device: torch.device, repeats: int) -> float:
    """Return the shortest of `repeats` runs, as other programs can only add time. Warm `work` up first."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        started = now()
        work()
        times.append(now() - started)
    return min(times)


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """Return the most that PyTorch holds during `work` beyond what it held before, or None if that is not known."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))


def matmul_gflops(device: torch.device) -> float:
    """Return the float32 rate of a large matrix product, which bounds what any kernel can reach."""
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.arange(side * side, device=device).view(side, side).sin()  # a GPU is quicker on equal values
    product = torch.empty(side, side, device=device)
    return 2e-9 * side**3 / best_seconds(lambda: torch.mm(matrix, matrix, out=product), device, 6)


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    if device.type == "mps":
        return f"Apple GPU, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.+)", _CPU_INFO.read_text()) if _CPU_INFO.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({instructions}), {threads}, torch {torch.__version__}"
