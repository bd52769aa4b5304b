"""A sweep's folder, and bringing all its runs to their end. See docs/studies.md."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from capsulate import console
from capsulate.data import Dataset
from capsulate.data.readers.given import keep_given
from capsulate.evaluation import Evaluation, Predictions
from capsulate.evaluation.writing import comparisons_csv
from capsulate.files import csv_text, locked, make_folder, read_json, write_atomically, write_json
from capsulate.options.data import GIVEN
from capsulate.options.declaration import names_in
from capsulate.sweeps.grid import runs_of
from capsulate.sweeps.jobs import finish_all, threads_per_job
from capsulate.sweeps.table import Outcome, Table
from capsulate.training.devices import backend_of, choose_device, thread_count, training_on
from capsulate.training.distributed import Distributed
from capsulate.training.feature_file import discard_features
from capsulate.training.loaders import FeatureLoader, OneImageLoader
from capsulate.training.plan import Plan, dataset_of, make_plan, start_of
from capsulate.training.predictions_file import read_predictions
from capsulate.options.recipe import Recipe
from capsulate.training.run import DUPLICATES_FILE, METRICS_FILE, Run, require_unused
from capsulate.training.state import Progress
from capsulate.training.trainer import FROZEN_SHARE, Trainer
from capsulate.validation import require

FORMAT = 2
SWEEP_FILE, TABLE_FILE, RUNS_FILE = "sweep.json", "table.csv", "runs.csv"
COMPARISONS_FILE, EVALUATIONS_FOLDER = "comparisons.csv", "evaluations"
_MOST_JOBS = 256
_TIMED_STEPS = 3
_SCORING_OVER_TRAINING = 1 / 3  # the cost of an image


@dataclass(frozen=True)
class Sweep:
    """A sweep's folder, read afresh at each question."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))
        require((self.path / SWEEP_FILE).is_file(), f"{self.path} is not a sweep folder: it has no {SWEEP_FILE}.")

    @property
    def description(self) -> dict[str, Any]:
        """The settings that all runs share, and the threshold."""
        description = read_json(path := self.path / SWEEP_FILE, FORMAT)
        require({"settings", "threshold"} <= set(description), f"{path} is damaged. Restore it from a copy.")
        return description

    @property
    def runs(self) -> list[Run]:
        """Those that have finished."""
        return [Run(path.parent) for path in sorted(self.path.glob(f"*/{METRICS_FILE}"))]

    @property
    def table(self) -> Table:
        return Table.of(map(Outcome.of, self.runs), self.description["threshold"])

    def evaluations(self) -> dict[str, Evaluation]:
        """By schedule or control, of the first seed. With folds, each image is answered by the fold that tested it."""
        folds: dict[str, list[Predictions]] = defaultdict(list)
        outcomes = {run: Outcome.of(run) for run in self.runs}
        first = min((each.seed for each in outcomes.values()), default=0)
        for run, outcome in outcomes.items():
            if outcome.seed == first and (answers := read_predictions(run.path)):
                own = answers.get("test") or answers["val"]
                fold = {"fold": np.full(len(own), str(outcome.fold), object)} if outcome.fold else {}
                folds[outcome.configuration].append(replace(own, columns={**own.columns, **fold}))
        count = self.description["settings"].get("folds", 1)
        return {name: Evaluation(Predictions.joined(parts)) for name, parts in folds.items() if len(parts) == count}

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def run_sweep(
    out: Path, base: Recipe, configurations: dict[str, Recipe], seeds: int, threshold: float | None, jobs: int
) -> Sweep:
    require(threshold is None or 0 < threshold <= 1, f"threshold is an accuracy such as 0.87, not {threshold}.")
    require(1 <= jobs <= _MOST_JOBS, f"jobs must be from 1 to {_MOST_JOBS}, not {jobs}.")
    runs = {out / name: recipe for name, recipe in runs_of(configurations, seeds).items()}
    if not (out / SWEEP_FILE).exists():
        require_unused(out)
    require(not base.fold, "A sweep runs every fold. Leave out fold.")
    dataset = dataset_of(replace(base, fold=base.folds and 1), to_train=True)
    require(dataset.val is not None, "A sweep compares on validation images, and there are none. Set --val-fraction.")
    description = _describe(out, base, dataset, threshold)
    pending = {folder: recipe for folder, recipe in runs.items() if not (folder / METRICS_FILE).exists()}
    counts = Counter(folder.name.rpartition("-seed")[0] for folder in pending)
    with thread_count(threads_per_job(jobs)):
        plans = ((make_plan(configurations[name], start_of(base), dataset=dataset), n) for name, n in counts.items())
        seconds = sum(count * _seconds_of(plan) for plan, count in plans) / max(1, min(jobs, len(pending)))
    make_folder(out)
    with locked(out):
        write_json(out / SWEEP_FILE, description)
        keep_given(dataset.source, out)
        if leaks := dataset.leaks():
            console.warn(f"{leaks} {DUPLICATES_FILE} in each run lists every pair.")
        if pending and base.backbone:  # here it has every core, and a progress bar
            plan, device = make_plan(base, start_of(base), dataset=dataset), choose_device(base)
            with training_on(device):
                FeatureLoader(replace(plan, model=plan.model.to(device)), out, Distributed())
        estimate = f", in about {console.duration(seconds)}" if pending else ""
        console.notify(f"{len(runs)} runs in {out}: {len(pending)} to do{estimate}.")
        _finish(pending, jobs)
        discard_features(out)
        sweep = Sweep(out)
        table = sweep.table
        write_atomically(out / TABLE_FILE, csv_text(table.csv_rows()))
        write_atomically(out / RUNS_FILE, csv_text(table.run_rows()))
        if comparisons := table.comparisons():
            write_atomically(out / COMPARISONS_FILE, comparisons_csv(comparisons))
        if base.folds:
            for name, evaluation in sweep.evaluations().items():
                evaluation.save(out / EVALUATIONS_FOLDER / name)
    return sweep


def _describe(out: Path, base: Recipe, dataset: Dataset, threshold: float | None) -> dict[str, Any]:
    """What sweep.json will hold. Runs that join a sweep must be comparable with those already there."""
    shared = {key: value for key, value in base.given().items() if key not in ("iterations", *names_in("Machine"))}
    settings = json.loads(json.dumps(shared | {"data": GIVEN if dataset.name == GIVEN else dataset.source}))
    description = {"format": FORMAT, "settings": settings, "fingerprint": dataset.fingerprint(), "threshold": threshold}
    if (out / SWEEP_FILE).exists():
        before = Sweep(out).description
        # A sweep that is older than a setting ran as its default does.
        stored = Recipe(as_is=True).given() | before["settings"]
        for key in sorted({*settings, *before["settings"]} - {"data"}):
            old, new = stored.get(key, "unset"), settings.get(key, "unset")
            require(old == new, f"{out} holds a sweep with {key} {old}, not {new}. Keep that, or choose another --out.")
        same_data = before.get("fingerprint") == description["fingerprint"]
        require(same_data, f"{out} holds a sweep on other images or labels. Choose another --out.")
        description |= {"format": before["format"], "threshold": threshold or before["threshold"]}
    return description


def _seconds_of(plan: Plan) -> float:
    """A whole run's, from a few timed steps. A frozen backbone's one pass over the images is not counted."""
    assert plan.recipe.epochs and plan.dataset.val
    with backend_of(plan.recipe), training_on(choose_device(plan.recipe)):
        trainer, times = Trainer(plan, Distributed()), []
        batch = trainer.batches(0)[0]
        trainer.begin_epoch(Progress("", 1))
        if plan.recipe.backbone and not plan.recipe.finetune:
            trainer.feed = OneImageLoader(plan, trainer.device)
        for step in range(_TIMED_STEPS):
            started = time.monotonic()
            trainer.train_step(batch, step, 0.0).item()
            times.append(time.monotonic() - started)
    scoring = _SCORING_OVER_TRAINING * len(plan.dataset.val) / len(plan.dataset.train)
    share = 1 - FROZEN_SHARE if plan.recipe.finetune else 1
    return min(share * min(times) * trainer.steps, 60 * (plan.recipe.minutes or math.inf)) * (1 + scoring)


def _finish(pending: Mapping[Path, Recipe], jobs: int) -> None:
    try:
        for number, run in enumerate(finish_all(pending, jobs), 1):
            metrics = run.metrics
            outcome = "diverged" if metrics["stopped"] == "diverged" else f"validation {metrics['val_accuracy']:.2%}"
            console.notify(f"Finished {number} of {len(pending)}: {run.path.name}, {outcome}")
    except KeyboardInterrupt:
        console.notify("The same sweep command goes on from here.")
        raise
