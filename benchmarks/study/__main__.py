"""Where routing pays. Usage: python benchmarks/study FOLDER [TASK ...] [--jobs N]

It makes the runs that FOLDER lacks, and prints each task's table. docs/choosing.md has the method.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from contenders import NO_ROUTING, contenders
from record import Entry, Record
from tasks import TASKS

from capsulate.evaluation.comparison import over_runs
from capsulate.sweeps.table import CONTROLS

TUNING_SEED, FRESH_SEEDS = 0, range(1, 6)

Scores = dict[str, np.ndarray]  # a figure of each fresh seed, by column or by contender


def confirmed(record: Record, jobs: int) -> dict[str, Scores]:
    """Each contender's figures on the test images, by the settings and methods that validated best."""
    tries = [[Entry(name, each, "val", TUNING_SEED) for each in own] for name, own in contenders(record.task).items()]
    record.complete([each for own in tries for each in own], jobs)
    chosen = [max(own, key=lambda each: next(iter(record.figures(each).values()))) for own in tries]
    record.complete([each._replace(stage="test", seed=seed) for seed in FRESH_SEEDS for each in chosen], jobs)

    def columns(best: Entry) -> Scores:
        runs = [record.figures(best._replace(stage="test", seed=seed)) for seed in FRESH_SEEDS]
        keys = record.task.columns(record.figures(best))
        return {column: np.array([run[key] for run in runs]) for column, key in keys.items()}

    return {each.contender: columns(each) for each in chosen}


def with_interval(values: np.ndarray, is_difference: bool = False) -> str:
    """A star marks a difference whose interval excludes zero."""
    tested = over_runs(list(values), 0, ("", ""))
    mean, reach = tested.difference, tested.difference - tested.interval[0]
    star = " *" if is_difference and abs(mean) > reach else ""
    return f"{100 * mean:{'+' * is_difference}.1f} ± {100 * reach:.1f}{star}"


def print_column(title: str, scores: Scores) -> None:
    rival = max(scores.keys() & set(CONTROLS), key=lambda name: scores[name].mean())
    print(f"\n| {title} | Mean | Less no routing | Less {rival} |\n|---|---|---|---|")
    for name, own in scores.items():
        gains = ("" if name == other else with_interval(own - scores[other], True) for other in (NO_ROUTING, rival))
        print("|", " | ".join([name, with_interval(own), *gains]), "|")


parser = ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
parser.add_argument("--jobs", type=int, default=1, help="runs at once")
asked = parser.parse_args()
asked.folder.mkdir(parents=True, exist_ok=True)
for task in asked.tasks or TASKS:
    results = confirmed(Record(asked.folder, task), asked.jobs)
    for column in results[NO_ROUTING]:
        print_column(f"{task}, {column}", {name: columns[column] for name, columns in results.items()})
