"""Where routing pays. Usage: python benchmarks/study FOLDER [TASK ...]

It makes the runs that FOLDER lacks, and prints each task's table. docs/choosing.md has the method.
"""

import sys
from pathlib import Path

import numpy as np
from contenders import NO_ROUTING, contenders
from record import Record
from tasks import TASKS

from capsulate.evaluation.comparison import over_runs
from capsulate.study.table import CONTROLS

TUNING_SEED, FRESH_SEEDS = 0, range(1, 6)

Scores = dict[str, np.ndarray]  # a figure of each fresh seed, by column or by contender


def confirmed(record: Record) -> dict[str, Scores]:
    """Each contender's figures on the test images, by the settings and methods that validated best."""
    chosen = {}
    for name, tries in contenders(record.task).items():
        tuned = [(each, record.figures(name, each, "val", TUNING_SEED)) for each in tries]
        settings, figures = max(tuned, key=lambda pair: next(iter(pair[1].values())))
        chosen[name] = settings, record.task.columns(figures)
    runs = [{name: record.figures(name, chosen[name][0], "test", seed) for name in chosen} for seed in FRESH_SEEDS]
    return {
        name: {column: np.array([run[name][key] for run in runs]) for column, key in columns.items()}
        for name, (_, columns) in chosen.items()
    }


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


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for task in sys.argv[2:] or TASKS:
    results = confirmed(Record(folder, task))
    for column in results[NO_ROUTING]:
        print_column(f"{task}, {column}", {name: columns[column] for name, columns in results.items()})
