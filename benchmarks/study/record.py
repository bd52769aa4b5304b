"""A task's runs, as rows of a CSV file. A run that is there is not made again."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

from joblib import Parallel, delayed
from tasks import TASKS, Metrics, Stage, Task
from trial import trial

from capsulate.files import csv_text, write_atomically

Row = dict[str, str]


class Entry(NamedTuple):
    """What identifies one run."""

    contender: str
    settings: dict[str, Any]
    stage: Stage
    seed: int

    def cells(self) -> Row:
        return self._asdict() | {"settings": json.dumps(self.settings), "seed": str(self.seed)}


class Record:
    def __init__(self, folder: Path, task: str) -> None:
        self.path = folder / f"{task}.csv"
        self.task = TASKS[task]
        self.rows: list[Row] = []
        if self.path.exists():
            self.rows = list(csv.DictReader(self.path.read_text("utf-8-sig").splitlines()))

    def complete(self, entries: list[Entry], jobs: int = 1) -> None:
        """Make the runs that are missing, and save the file after each."""
        missing = [delayed(_run)(self.task, entry) for entry in entries if self.metrics(entry) is None]
        for finished in Parallel(jobs, return_as="generator_unordered", batch_size=1)(missing):
            self.rows.append(finished)
            write_atomically(self.path, csv_text([list(finished), *(list(row.values()) for row in self.rows)]))
            entry_and_first_metric = list(finished.values())[: len(Entry._fields) + 1]
            print(*entry_and_first_metric, flush=True)

    def metrics(self, entry: Entry) -> Metrics | None:
        """Return a run's metrics, or None if it has not been made."""
        for row in self.rows:
            if entry.cells().items() <= row.items():
                return {name: float(value) for name, value in row.items() if name not in Entry._fields}
        return None


def _run(task: Task, entry: Entry) -> Row:
    metrics = trial(task, entry.settings | {"seed": entry.seed}, entry.stage)
    return entry.cells() | {name: f"{value:.6g}" for name, value in metrics.items()}
