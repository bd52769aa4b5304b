"""The commands that train: train, resume, sweep, and the report of what they did."""

from pathlib import Path
from typing import TYPE_CHECKING

import capsulate
from capsulate.cli.flags import Integer, StringList, SweepFlags, TrainFlags, typed
from capsulate.cli.output import say, say_table

if TYPE_CHECKING:
    from capsulate import Run


def train(
    data: str | None = None,
    /,
    *,
    recipe: str | None = None,
    out: Path | None = None,
    no_report: bool = False,
    flags: TrainFlags = None,
) -> None:
    """Train a model, and score it once on the test split.

    Args:
        data: A dataset's name, a folder, a CSV file or an .npz file. Default: a bundled sample of Fashion-MNIST
        recipe: A shipped recipe's name, or a TOML file. Flags win over it
        out: A new folder for the run. Default: the next one in runs/
        no_report: Do not write report.html
    """
    _summarize(capsulate.train(data, recipe=recipe, out=out, report=not no_report, **typed(flags)))


def resume(run: Path, /, *, data: str | None = None, device: str | None = None, no_report: bool = False) -> None:
    """Finish a run that was stopped.

    Args:
        run: Its folder
        data: Where its images are now, if they have moved
        device: Another device than the one it began on
        no_report: Do not write report.html
    """
    _summarize(capsulate.resume(run, data=data, device=device, report=not no_report))


def sweep(
    data: str | None = None,
    /,
    *,
    out: Path,
    iterations: StringList = None,
    max_iterations: Integer | None = None,
    variants: StringList = None,
    seeds: Integer | None = None,
    threshold: float | None = None,
    jobs: Integer = 1,
    no_controls: bool = False,
    recipe: str | None = None,
    no_report: bool = False,
    flags: SweepFlags = None,
) -> None:
    """Compare routing schedules and controls over variants, seeds and folds. The same command goes on after a stop.

    Args:
        data: As for train
        out: The sweep's folder
        iterations: Schedules, as 222 212 112. Default: the model's own
        max_iterations: Also every schedule with at most so many iterations in a layer
        variants: Variants, as hasani normalized
        seeds: How many, counted from --seed. Default 3, or 1 with --folds
        threshold: The validation accuracy to which epochs and time are counted, as 0.87. Default: near the best
        jobs: How many runs share the cores or GPUs at once. Default 1
        no_controls: Leave out the models without capsules, and the schedule without routing
        recipe: As for train
        no_report: Do not write report.html
    """
    table = capsulate.sweep(
        data,
        out=out,
        iterations=iterations or (),
        max_iterations=max_iterations,
        variants=variants or (),
        seeds=seeds,
        threshold=threshold,
        jobs=jobs,
        controls=not no_controls,
        recipe=recipe,
        report=not no_report,
        **typed(flags),
    ).table
    over = "folds" if table.has_folds else "seeds"
    say(f"Threshold: {table.threshold:.1%} validation accuracy. Mean ± standard deviation over {over}.")
    say_table(table.text_rows())
    for line in ["", *table.verdict()]:
        say(line)
    if table.has_folds:
        say(f"Tables and plots of all folds together: {out / 'evaluations'}")


def report(folder: Path, /, *, data: str | None = None) -> None:
    """Write report.html, one page that needs no network.

    Args:
        folder: Of a run or a sweep
        data: Where the run's images are now, if they have moved
    """
    from capsulate.api import write_report

    say(write_report(folder, data=data))


def _summarize(run: "Run") -> None:
    from capsulate.training.distributed import is_main_process

    if not is_main_process():
        return
    metrics = run.metrics
    say(f"Run: {run.path}")
    for split, title in ("val", "Validation"), ("test", "Test"):
        accuracy = metrics[f"{split}_accuracy"]
        if accuracy is None:
            continue
        macro_f1 = metrics.get(f"{split}_macro_f1")
        without_leaks = metrics.get(f"{split}_accuracy_without_duplicates")
        aside = "" if without_leaks is None else f" ({without_leaks:.2%} without leaked images)"
        if macro_f1 is not None:
            say(f"{title} exact match: {accuracy:.2%}{aside}, macro F1: {macro_f1:.3f}")
        elif weakest := metrics.get(f"{split}_weakest_class"):
            balanced = metrics[f"{split}_balanced_accuracy"]
            name, recall, images = weakest["name"], weakest["recall"], weakest["images"]
            say(f"{title} balanced accuracy: {balanced:.2%}, accuracy: {accuracy:.2%}{aside}")
            say(f"  Weakest class: {name}, found in {recall:.1%} of its {images:,} images")
        else:
            say(f"{title} accuracy: {accuracy:.2%}{aside}")
