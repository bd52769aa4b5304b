"""Where the time of a `matrix` 212 step goes: python benchmarks/step_profile.py"""

from collections import Counter

import worker
from torch.profiler import profile, record_function

STEPS = 20
PARTS = {
    "Routing kernels, backward": ("em_layer_backward",),
    "Routing kernels, forward": ("em_layer",),
    "The stem and the primary capsules": ("convolution", "mm"),
    "BatchNorm": ("batch_norm",),
}

step, seconds = worker.step("normalized"), Counter[str]()
for _ in range(STEPS):
    step()
with profile() as recorded, record_function("step"):
    for _ in range(STEPS):
        step()
for event in recorded.key_averages():
    named = (part for part, names in PARTS.items() if any(name in event.key for name in names))
    seconds[next(named, "Other operations, and Python")] += event.self_cpu_time_total
print("| Part | Share of the time |\n|---|---|")
for part, spent in seconds.most_common():
    print(f"| {part} | {spent / seconds.total():.0%} |")
