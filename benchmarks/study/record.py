"""A task's runs, as rows of a CSV file. A run that is there is not made again."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

from joblib import Parallel, delayed
from tasks import TASKS, Figures, Stage, Task
from trial import trial

from capsulate.files import csv_text, write_atomically


class Entry(NamedTuple):
    contender: str
    settings: dict[str, Any]
    stage: Stage
    seed: int

    def cells(self) -> dict[str, str]:
        return self._asdict() | {"settings": json.dumps(self.settings), "seed": str(self.seed)}


class Record:
    def __init__(self, folder: Path, task: str) -> None:
        self.path, self.task = folder / f"{task}.csv", TASKS[task]
        self.rows = list(csv.DictReader(self.path.read_text("utf-8-sig").splitlines())) if self.path.exists() else []

    def complete(self, entries: list[Entry], jobs: int = 1) -> None:
        missing = [delayed(_row)(self.task, each) for each in entries if self.figures(each) is None]
        for row in Parallel(jobs, return_as="generator_unordered", batch_size=1)(missing):
            self.rows.append(row)
            write_atomically(self.path, csv_text([list(row), *(list(each.values()) for each in self.rows)]))
            print(*list(row.values())[: len(Entry._fields) + 1], flush=True)

    def figures(self, entry: Entry) -> Figures | None:
        row = next((row for row in self.rows if entry.cells().items() <= row.items()), None)
        return row and {name: float(value) for name, value in row.items() if name not in Entry._fields}


def _row(task: Task, entry: Entry) -> dict[str, str]:
    figures = trial(task, entry.settings | {"seed": entry.seed}, entry.stage)
    return entry.cells() | {name: f"{value:.6g}" for name, value in figures.items()}
