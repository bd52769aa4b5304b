"""The calls that join the packages: a run and its report, a sweep and its table."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from capsulate import console
from capsulate.data import Data, Dataset, on_disk
from capsulate.errors import CapsulateError
from capsulate.files import PathLike
from capsulate.models import own_backbone
from capsulate.sweeps.grid import Schedule, configurations
from capsulate.sweeps.sweep import SWEEP_FILE, Sweep, run_sweep
from capsulate.training import launch
from capsulate.training.callbacks import Callback, checked
from capsulate.training.distributed import joined, process_count
from capsulate.training.plan import choose_recipe, make_plan
from capsulate.training.run import RECIPE_FILE, Run, require_unused
from capsulate.validation import coerce, require


def train(
    data: Data | None = None,
    *,
    recipe: PathLike | None = None,
    out: PathLike | None = None,
    backbone: nn.Module | PathLike | None = None,
    report: bool = True,
    callbacks: Iterable[Callback] = (),
    **settings: Any,
) -> Run:
    """Train a model, and write its run folder. Under `torchrun` the folder is on the first process's machine.

    Args:
        data: A dataset's name, a folder, a CSV file or an .npz file. Or `(images, labels)`, a map-style torch
            `Dataset`, or a mapping of splits to either, of which the run keeps a copy. By default the recipe's, or
            the bundled sample.
        recipe: A shipped recipe's name, or a TOML file.
        out: A new or empty folder. By default runs/<n>-<name>.
        backbone: "auto", "none", or a pretrained network's name or folder. Or, for `matrix` and `cnn`, a module from
            images to features [N, channels, H, W], to be the trunk.
        report: Whether to write report.html.
        callbacks: Each is called after every epoch, with its row of history.csv. One that returns True ends training.
        settings: Keys of a recipe, which win over `recipe`. An unknown one is an error. See docs/training.md.
    """
    folder, callbacks = None if out is None else Path(out), checked(callbacks)
    with own_backbone(backbone, settings) as settings, joined() as peers, on_disk(data) as data:
        if folder and peers.restarted() and peers.from_main((folder / RECIPE_FILE).exists):
            run, dataset = Run(folder), launch.resume(folder, peers, callbacks=callbacks)
        else:
            if folder:
                peers.from_main(lambda: require_unused(folder))
            chosen, start = choose_recipe(recipe, {"data": data, **settings})
            plan = make_plan(chosen, start)
            run, dataset = launch.start(plan, folder, peers, callbacks=callbacks), plan.dataset
        if peers.is_main:
            _conclude(run, dataset, report)
    return run


def resume(
    run: PathLike,
    *,
    data: Data | None = None,
    device: str | None = None,
    backbone: nn.Module | None = None,
    report: bool = True,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Finish a run that was stopped. Give `data` if the images have moved, and `device` on another machine."""
    folder = Path(run)
    require(not (folder / SWEEP_FILE).exists(), f"{folder} is a sweep. Its own sweep command goes on with it.")
    with joined() as peers, own_backbone(backbone), on_disk(data) as source:
        dataset = launch.resume(
            folder, peers, device=device, data=source and os.fspath(source), callbacks=checked(callbacks)
        )
        if dataset is None:
            console.notify(f"{folder} has already finished.")
        if peers.is_main:
            _conclude(Run(folder), dataset, report and dataset is not None)
    return Run(folder)


def sweep(
    data: Data | None = None,
    *,
    out: PathLike,
    iterations: Iterable[Schedule] = (),
    max_iterations: int | None = None,
    variants: Iterable[str] = (),
    seeds: int | None = None,
    threshold: float | None = None,
    jobs: int = 1,
    controls: bool = True,
    recipe: PathLike | None = None,
    report: bool = True,
    **settings: Any,
) -> Sweep:
    """Train every schedule under every variant and seed. Called again, it goes on, or adds the runs that are new.

    Args:
        iterations: Schedules, such as ["212", (2, 2, 2)]. By default the model's own.
        max_iterations: Also every schedule with at most this many iterations in a layer.
        seeds: How many. By default 3, or 1 with `folds`.
        threshold: The validation accuracy to which epochs and time are counted. By default near the best.
        jobs: How many runs share the cores or GPUs at once.
        controls: Whether to add the schedule without routing, and `cnn` or, on a backbone, the two other heads.
        settings: As for `train`. `seed` is the first seed, and `folds` cross-validates.
    """
    require(process_count() == 1, "A sweep starts its own processes. Use --jobs, not torchrun.")
    schedules = [iterations] if isinstance(iterations, str | int) else list(iterations)
    up_to = coerce("max_iterations", max_iterations, int | None)
    names = [variants] if isinstance(variants, str) else list(variants)
    later = {"iterations": next(iter(schedules), None), "variant": next(iter(names), "normalized" if up_to else None)}
    # A sweep of format 1 began before the data had a say in the defaults, or in how it is read.
    by_data = not (Path(out) / SWEEP_FILE).exists() or Sweep(Path(out)).description["format"] > 1
    with on_disk(data) as source:
        settings = {"data": source, **({} if by_data else {"as_is": True}), **settings}
        base, _ = choose_recipe(recipe, settings, by_data=by_data, also_asked=later)
        finished = run_sweep(
            Path(out),
            base,
            configurations(base, schedules, up_to, names, controls),
            coerce("seeds", (1 if base.folds else 3) if seeds is None else seeds, int),
            coerce("threshold", threshold, float | None),
            coerce("jobs", jobs, int),
        )
    if report:
        _report_if_possible(finished.path)
    return finished


def write_report(folder: Path, dataset: Dataset | None = None, data: str | None = None) -> Path:
    """report.html, in the folder of a run or a sweep."""
    # Matplotlib is slow to import, so it waits until there is something to draw.
    from capsulate.reports.run_report import write_run_report
    from capsulate.reports.sweep_report import write_sweep_report

    if (folder / SWEEP_FILE).exists():
        return write_sweep_report(Sweep(folder))
    return write_run_report(Run(folder), dataset, data)


def _conclude(run: Run, dataset: Dataset | None, report: bool) -> None:
    launch.check_divergence(run)
    if report:
        _report_if_possible(run.path, dataset)


def _report_if_possible(folder: Path, dataset: Dataset | None = None) -> None:
    try:
        console.notify(f"Report: {write_report(folder, dataset)}")
    except CapsulateError as error:
        console.warn(f"Training has finished, but there is no report. {error}")
