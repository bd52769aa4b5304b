"""A task's runs, as rows of a CSV file. A run that is there is not made again."""

import csv
import json
from pathlib import Path
from typing import Any

from tasks import TASKS, Figures, Stage
from trial import trial

from capsulate.files import csv_text, write_atomically

_KEYS = "contender", "settings", "stage", "seed"


class Record:
    def __init__(self, folder: Path, task: str) -> None:
        self.path, self.task = folder / f"{task}.csv", TASKS[task]
        self.rows = list(csv.DictReader(self.path.read_text("utf-8-sig").splitlines())) if self.path.exists() else []

    def figures(self, contender: str, settings: dict[str, Any], stage: Stage, seed: int) -> Figures:
        key = [contender, json.dumps(settings), stage, str(seed)]
        row = next((row for row in self.rows if [row[each] for each in _KEYS] == key), None)
        if row is None:
            figures = trial(self.task, settings | {"seed": seed}, stage)
            row = dict(zip(_KEYS, key, strict=True)) | {name: f"{value:.6g}" for name, value in figures.items()}
            self.rows.append(row)
            write_atomically(self.path, csv_text([list(row), *(list(each.values()) for each in self.rows)]))
            print(*list(row.values())[: len(_KEYS) + 1], flush=True)
        return {name: float(value) for name, value in row.items() if name not in _KEYS}
