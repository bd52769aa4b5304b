"""A sweep's figures: each run's, their mean and spread over seeds, and which schedule to choose."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from capsulate.evaluation.comparison import Comparison, over_runs
from capsulate.evaluation.statistics import t_quantile
from capsulate.markup import html_table
from capsulate.nn.routing import VARIANTS
from capsulate.training.run import Run
from capsulate.training.state import Epoch

CONTROLS = "cnn", "linear-probe", "attention-pooling"
FIGURES = {
    "epochs_to_threshold": ("Epochs to threshold", ".1f"),
    "seconds_to_threshold": ("Seconds to it", ".1f"),
    "best_val_accuracy": ("Best validation", ".2%"),
    "best_epoch": ("Best epoch", ".1f"),
    "seconds_to_best": ("Seconds to it", ".1f"),
    "test_accuracy": ("Test", ".2%"),
    "seconds_per_epoch": ("Seconds an epoch", ".2f"),
}
_LARGEST_GAP = 0.05  # or a schedule that fails on some seeds would hide in its own spread
_DEFAULT_THRESHOLD = 0.98  # of the best accuracy


def configuration_name(variant: str | None, iterations: Sequence[int] | None, model: str) -> str:
    """Such as `hasani-212`, `capsnet-3` or `cnn`."""
    counts = iterations or () if variant not in VARIANTS or VARIANTS[variant].takes_iterations else ()
    schedule = ("" if all(count < 10 for count in counts) else ",").join(map(str, counts))
    return "-".join(filter(None, [variant or model, schedule]))


@dataclass(frozen=True)
class Outcome:
    """One finished run."""

    configuration: str
    seed: int
    history: Sequence[Epoch]
    test_accuracy: float | None = None
    parameters: int = 0
    diverged: bool = False
    fold: int | None = None
    folds: int | None = None

    @classmethod
    def of(cls, run: Run) -> Self:
        recipe, metrics = run.recipe, run.metrics
        name = configuration_name(recipe.variant, recipe.iterations, recipe.model)
        diverged = metrics["stopped"] == "diverged"
        figures = metrics["test_accuracy"], metrics["parameters"], diverged
        return cls(name, recipe.seed, run.history, *figures, recipe.fold, recipe.folds)

    @property
    def best(self) -> Epoch | None:
        """The first epoch with the highest validation accuracy."""
        return max(self.history, key=lambda epoch: epoch.val_accuracy or 0, default=None)

    def crossing(self, threshold: float) -> Epoch | None:
        return next((epoch for epoch in self.history if (epoch.val_accuracy or 0) >= threshold), None)

    def figures(self, threshold: float) -> dict[str, float | None]:
        """By the names in `FIGURES`; None for what never happened."""
        crossing, best = self.crossing(threshold), self.best
        return {
            "epochs_to_threshold": crossing.epoch if crossing else None,
            "seconds_to_threshold": crossing.seconds if crossing else None,
            "best_val_accuracy": best.val_accuracy if best else None,
            "best_epoch": best.epoch if best else None,
            "seconds_to_best": best.seconds if best else None,
            "test_accuracy": self.test_accuracy,
            "seconds_per_epoch": self.history[-1].seconds / len(self.history) if best else None,
        }


class Estimate(NamedTuple):
    mean: float
    spread: float | None  # the sample standard deviation; None with one seed
    seeds: int


@dataclass(frozen=True)
class Row:
    configuration: str
    outcomes: tuple[Outcome, ...]
    figures: dict[str, Estimate]
    """Each over the seeds that have it, and absent if none has."""

    @property
    def reached(self) -> int:
        return self.figures["epochs_to_threshold"].seeds if "epochs_to_threshold" in self.figures else 0

    @property
    def diverged(self) -> int:
        return sum(outcome.diverged for outcome in self.outcomes)

    @property
    def accuracy(self) -> Estimate:
        return self.figures["best_val_accuracy"]


@dataclass(frozen=True)
class Table:
    threshold: float
    rows: tuple[Row, ...]

    @classmethod
    def of(cls, outcomes: Iterable[Outcome], threshold: float | None = None) -> Self:
        """The default threshold is 98% of the best run's accuracy, rounded down to a whole percent."""
        groups = defaultdict(list)
        for outcome in sorted(
            outcomes, key=lambda each: (each.configuration in CONTROLS, each.configuration, each.seed)
        ):
            groups[outcome.configuration].append(outcome)
        if threshold is None:
            accuracies = (epoch.val_accuracy or 0 for runs in groups.values() for run in runs for epoch in run.history)
            threshold = math.floor(100 * _DEFAULT_THRESHOLD * max(accuracies, default=0)) / 100
        return cls(threshold, tuple(_row(name, runs, threshold) for name, runs in groups.items()))

    def text_rows(self) -> list[list[str]]:
        """For people, with the header first."""
        rows = [["Schedule", "Reached", *(title for title, _ in FIGURES.values()), "Parameters"]]
        for row in self.rows:
            name = row.configuration + (f" ({row.diverged} diverged)" if row.diverged else "")
            cells = (_cell(row.figures.get(key), key) for key in FIGURES)
            rows.append([name, f"{row.reached} of {len(row.outcomes)}", *cells, f"{row.outcomes[0].parameters:,}"])
        return rows

    def csv_rows(self) -> list[list[object]]:
        header = ["schedule", "parameters", "seeds", "diverged", "threshold", "reached"]
        rows: list[list[object]] = [[*header, *(f"{key}{part}" for key in FIGURES for part in ("", "_spread"))]]
        for row in self.rows:
            counts = row.outcomes[0].parameters, len(row.outcomes), row.diverged, self.threshold, row.reached
            values = (value for key in FIGURES for value in row.figures.get(key, (None, None))[:2])
            rows.append([row.configuration, *counts, *map(_rounded, values)])
        return rows

    def run_rows(self) -> list[list[object]]:
        """As `csv_rows`, with a row for each run."""
        rows: list[list[object]] = [["schedule", "seed", "parameters", "epochs", "diverged", "threshold", *FIGURES]]
        rows[0] += ["fold"] * self.has_folds
        for run in (outcome for row in self.rows for outcome in row.outcomes):
            facts = run.configuration, run.seed, run.parameters, len(run.history), int(run.diverged), self.threshold
            rows.append([*facts, *map(_rounded, run.figures(self.threshold).values()), *[run.fold] * self.has_folds])
        return rows

    def _repr_html_(self) -> str:
        return html_table(self.text_rows(), self.verdict())

    @property
    def has_folds(self) -> bool:
        return any(outcome.fold for row in self.rows for outcome in row.outcomes)

    def comparisons(self) -> list[Comparison]:
        """In test accuracy, of the schedule with routing that validates best against each control, run by run."""
        unrouted = [row for row in self._schedules if re.search("-1+$", row.configuration)]
        best = next((row for row in self._schedules if row not in unrouted), next(iter(unrouted), None))
        controls = [row for row in self.rows if row.configuration in CONTROLS and not row.diverged]
        if best is None:
            return []
        found, variant = [], best.configuration.rpartition("-")[0]
        own = [row for row in unrouted if row is not best and row.configuration.rpartition("-")[0] == variant]
        for control in own + controls:
            theirs = {(each.seed, each.fold): each.test_accuracy for each in control.outcomes}
            pairs = ((each.test_accuracy, theirs.get((each.seed, each.fold))) for each in best.outcomes)
            if differences := [a - b for a, b in pairs if a is not None and b is not None]:
                overlap = 1 / (folds - 1) if (folds := best.outcomes[0].folds) else 0
                found.append(over_runs(differences, overlap, (best.configuration, control.configuration)))
        return found

    @property
    def _schedules(self) -> list[Row]:
        """Those that never diverged, the most accurate first."""
        sound = (row for row in self.rows if row.configuration not in CONTROLS and not row.diverged)
        return sorted(sound, key=lambda row: -row.accuracy.mean)

    @property
    def _level_with_best(self) -> list[Row]:
        schedules = self._schedules
        repeated = (row for row in schedules if min(row.accuracy.seeds, schedules[0].accuracy.seeds) > 1)
        close = (row for row in repeated if schedules[0].accuracy.mean - row.accuracy.mean <= _LARGEST_GAP)
        return [row for row in close if not measurably_worse(row.accuracy, schedules[0].accuracy)]

    @property
    def recommended(self) -> str | None:
        """The schedule with the shortest epoch, of those not measurably worse than the best. None with one seed."""
        cheapest = min(self._level_with_best, key=lambda row: row.figures["seconds_per_epoch"].mean, default=None)
        return cheapest.configuration if cheapest else None

    def verdict(self) -> list[str]:
        """The recommendation and its grounds, a sentence each."""
        if not self._schedules:
            return ["No schedule has finished without diverging, so none is recommended."]
        best, level = self._schedules[0], [row.configuration for row in self._level_with_best]
        lines = [f"{best.configuration} has the best validation accuracy, {best.accuracy.mean:.2%}."]
        if not level:
            return [*lines, "One seed cannot tell schedules apart, so none is recommended. Use --seeds 3."]
        if len(level) > 1:
            lines.append(
                f"These {'folds' if self.has_folds else 'seeds'} cannot tell it apart from {', '.join(level[1:])}."
            )
        lines.append(f"Recommended: {self.recommended}, the cheapest schedule that is not measurably worse.")
        tested = [
            f"On the test {'folds' if self.has_folds else 'split'}, {each.conclusion}" for each in self.comparisons()
        ]
        if self.has_folds:  # which overlap, as Welch's test does not allow for
            return lines + tested
        for control in (row for row in self.rows if row.configuration in CONTROLS and not row.diverged):
            if measurably_worse(control.accuracy, best.accuracy):
                relation = "is measurably worse than the best schedule"
            elif measurably_worse(best.accuracy, control.accuracy):
                relation = "is measurably better than every schedule"
            else:
                relation = "cannot be told apart from the best schedule"
            lines.append(f"The {control.configuration} control, at {control.accuracy.mean:.2%}, {relation}.")
        return lines + tested


def measurably_worse(candidate: Estimate, best: Estimate) -> bool:
    """By Welch's test, two-sided at 5%."""
    if candidate.spread is None or best.spread is None:
        return False
    first, second = candidate.spread**2 / candidate.seeds, best.spread**2 / best.seeds
    if not first + second:
        return candidate.mean < best.mean
    freedom = (first + second) ** 2 / (first**2 / (candidate.seeds - 1) + second**2 / (best.seeds - 1))
    return best.mean - candidate.mean > t_quantile(freedom) * math.sqrt(first + second)


def _row(name: str, outcomes: list[Outcome], threshold: float) -> Row:
    figures, estimates = [outcome.figures(threshold) for outcome in outcomes], {}
    for key in FIGURES:
        if values := [value for each in figures if (value := each[key]) is not None]:
            spread = statistics.stdev(values) if len(values) > 1 else None
            estimates[key] = Estimate(statistics.fmean(values), spread, len(values))
    return Row(name, tuple(outcomes), estimates)


def _cell(estimate: Estimate | None, key: str) -> str:
    if estimate is None:
        return "never" if key.endswith("threshold") else "none"
    style = FIGURES[key][1]
    return f"{estimate.mean:{style}}" + ("" if estimate.spread is None else f" ± {estimate.spread:{style}}".rstrip("%"))


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 5)
