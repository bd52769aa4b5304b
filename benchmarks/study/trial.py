"""One run of one task."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import designs  # noqa: F401
from tasks import Metrics, Stage, Task, data_of, recipe_of

from capsulate import console
from capsulate.training import launch
from capsulate.training.distributed import Distributed
from capsulate.training.plan import make_plan


def trial(task: Task, changes: dict[str, Any], stage: Stage) -> Metrics:
    """The last epoch is scored, on this stage's images alone."""
    settings = task.settings | changes | {"keep": "last"}
    with console.silenced(), TemporaryDirectory() as scratch:
        data, recipe = data_of(task), recipe_of(settings)
        # A few training images stand in for validation, which only fits the temperature here.
        given = replace(data, val=data.train.at_most(128), test=data.splits[stage])
        run = launch.start(make_plan(recipe, given), Path(scratch, "run"), Distributed())
        costs = {"parameters": run.metrics["parameters"], "seconds": run.metrics["train_seconds"]}
        return task.metrics(run, data, stage) | costs
