"""Measure where routing pays. Usage: python benchmarks/study FOLDER [TASK ...] [--jobs N]

It makes the runs that FOLDER lacks, and prints each task's table. docs/choosing.md has the method.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from contenders import NO_ROUTING, contenders
from record import Entry, Record
from tasks import TASKS

from capsulate.evaluation.comparison import over_runs
from capsulate.sweeps.configuration import CONTROLS

TUNING_SEED, FRESH_SEEDS = 0, range(1, 6)

Scores = dict[str, np.ndarray]  # Each contender's score for every fresh seed.


def tune(record: Record, jobs: int) -> list[Entry]:
    """Try all settings of every contender, and return for each the run that validated best."""
    tries = [
        [Entry(contender, settings, "val", TUNING_SEED) for settings in candidates]
        for contender, candidates in contenders(record.task).items()
    ]
    record.complete([entry for entries in tries for entry in entries], jobs)

    def first_metric(entry: Entry) -> float:
        return next(iter(record.metrics(entry).values()))

    return [max(entries, key=first_metric) for entries in tries]


def confirm(record: Record, chosen: list[Entry], jobs: int) -> dict[str, Scores]:
    """Repeat the chosen runs with fresh seeds, and return their test scores under each of the task's columns."""
    record.complete([entry._replace(stage="test", seed=seed) for seed in FRESH_SEEDS for entry in chosen], jobs)
    columns: dict[str, Scores] = {}
    for entry in chosen:
        runs = [record.metrics(entry._replace(stage="test", seed=seed)) for seed in FRESH_SEEDS]
        for column, metric in record.task.columns(record.metrics(entry)).items():
            columns.setdefault(column, {})[entry.contender] = np.array([run[metric] for run in runs])
    return columns


def with_interval(values: np.ndarray, is_difference: bool = False) -> str:
    """Return the mean and half its 95% interval, in points. A star marks a difference that is significant."""
    result = over_runs(list(values), 0, ("", ""))
    mean, half_width = 100 * result.difference, 100 * (result.difference - result.interval[0])
    if not is_difference:
        return f"{mean:.1f} ± {half_width:.1f}"
    star = " *" if result.is_significant else ""
    return f"{mean:+.1f} ± {half_width:.1f}{star}"


def print_table(title: str, scores: Scores) -> None:
    """Print in Markdown each contender's score, and its lead over no routing and over the best control."""
    best_control = max(scores.keys() & set(CONTROLS), key=lambda name: scores[name].mean())
    print(f"\n| {title} | Mean | Less no routing | Less {best_control} |\n|---|---|---|---|")
    for contender, values in scores.items():
        cells = [contender, with_interval(values)]
        for rival in NO_ROUTING, best_control:
            cells.append("" if contender == rival else with_interval(values - scores[rival], is_difference=True))
        print("|", " | ".join(cells), "|")


parser = ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
parser.add_argument("--jobs", type=int, default=1, help="runs at once")
arguments = parser.parse_args()
arguments.folder.mkdir(parents=True, exist_ok=True)
for task in arguments.tasks or TASKS:
    record = Record(arguments.folder, task)
    chosen = tune(record, arguments.jobs)
    for column, scores in confirm(record, chosen, arguments.jobs).items():
        print_table(f"{task}, {column}", scores)
