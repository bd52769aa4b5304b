"""Whether a difference in accuracy is real: between two models on the same images, or over folds and seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capsulate.evaluation.intervals import Z_95
from capsulate.evaluation.predictions import Predictions
from capsulate.validation import require

Interval = tuple[float, float]

_SIGNIFICANCE_LEVEL = 0.05
_SMALLEST_ERROR = 1e-12  # Differences that are all alike have no spread, and a t-test divides by it.


@dataclass(frozen=True)
class Comparison:
    """A paired difference in accuracy. Its interval excludes zero exactly when its p-value is below 0.05."""

    first: str
    second: str
    difference: float
    """The accuracy of the first model less that of the second."""
    interval: Interval | None
    """The 95% interval of the difference. One observation gives none, and no p-value."""
    p_value: float | None
    test: str
    """The name of the test that gave `p_value`."""
    only_first: int | None = None
    """The number of images that only the first model gets right."""
    only_second: int | None = None
    mcnemar_p: float | None = None
    """The p-value of McNemar's test, which takes every image as independent."""

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < _SIGNIFICANCE_LEVEL

    @property
    def conclusion(self) -> str:
        """Return the result as one sentence."""
        points = f"{100 * self.difference:+.2f} points"
        if self.interval is None or self.p_value is None:
            return f"One observation cannot show whether {self.first} and {self.second} differ ({points})."
        low, high = self.interval
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        evidence = f"({points}, 95% interval {100 * low:+.2f} to {100 * high:+.2f}; {self.test}, {p_value})"
        if not self.is_significant:
            return f"{self.first} cannot be told apart from {self.second} {evidence}."
        more_or_less = "more" if self.difference > 0 else "less"
        return f"{self.first} is {more_or_less} accurate than {self.second} {evidence}."


def on_images(first: Predictions, second: Predictions, names: tuple[str, str]) -> Comparison:
    """Compare two models on the same images: by McNemar's test, or by a t-test if the images come in groups."""
    require(
        set(first.classes) == set(second.classes) and np.array_equal(first.names, second.names),
        "A comparison needs both models' answers on the same images. Compare models of the same classes.",
    )
    scored = first.scored & second.scored
    require(scored.any(), "Every label of these images is uncertain. Compare the models on other images.")
    first, second = first.taken(scored), second.taken(scored)

    gains = first.correct.astype(int) - second.correct
    images = len(gains)
    only_first, only_second = int((gains > 0).sum()), int((gains < 0).sum())
    difference = float(gains.mean())
    mcnemar_interval, mcnemar_p = mcnemar(only_first, only_second, images)
    units = first.units()
    groups = int(units.max()) + 1
    if groups == images:
        test = "McNemar's test"
        return Comparison(*names, difference, mcnemar_interval, mcnemar_p, test, only_first, only_second, mcnemar_p)

    residuals = np.bincount(units, gains - difference)
    clustered_error = math.sqrt(np.square(residuals).sum() * groups / max(groups - 1, 1)) / images
    # Groups are never better evidence than as many independent images would be.
    _, independent_error = _agresti_min(only_first, only_second, images)
    interval, p_value = _t_test(difference, max(clustered_error, independent_error), groups - 1)
    test = f"t-test over {groups:,} groups"
    return Comparison(*names, difference, interval, p_value, test, only_first, only_second, mcnemar_p)


def over_runs(differences: Sequence[float], overlap: float, names: tuple[str, str]) -> Comparison:
    """Compare two models by a paired t-test, given the difference in accuracy for each seed or fold.

    Folds share training images and so vary too little, which Nadeau and Bengio (2003) correct by `overlap`. That is
    the number of images that a fold tests, divided by the number of the others. For seeds it is 0.
    """
    count = len(differences)
    mean = float(np.mean(differences))
    test = f"corrected t-test over {count} folds" if overlap else f"paired t-test over {count} seeds"
    if count == 1:
        return Comparison(*names, mean, None, None, test)
    standard_error = math.sqrt(np.var(differences, ddof=1) * (1 / count + overlap))
    interval, p_value = _t_test(mean, standard_error, count - 1)
    return Comparison(*names, mean, interval, p_value, test)


def mcnemar(only_first: int, only_second: int, images: int) -> tuple[Interval, float]:
    """Return the 95% interval of the difference in accuracy, and the p-value of McNemar's exact test.

    Agresti and Min's interval alone can exclude zero where the test finds no difference. So it is widened to hold the
    interval that inverts the test. That one would be too narrow alone, since it takes the number of disagreements as
    fixed.
    """
    from scipy.stats import binomtest

    centre, standard_error = _agresti_min(only_first, only_second, images)
    low, high = centre - Z_95 * standard_error, centre + Z_95 * standard_error
    disagreements = only_first + only_second
    if disagreements == 0:
        return _clipped(low, high), 1.0
    test = binomtest(only_first, disagreements)
    share_won = test.proportion_ci(method="exact")
    low = min(low, (2 * share_won.low - 1) * disagreements / images)
    high = max(high, (2 * share_won.high - 1) * disagreements / images)
    return _clipped(low, high), float(test.pvalue)


def _agresti_min(only_first: int, only_second: int, images: int) -> tuple[float, float]:
    """Return the difference and its standard error, with half an image added to each cell (Agresti and Min 2005).

    That keeps the error from collapsing where the two models rarely disagree.
    """
    total = images + 2
    lead = only_first - only_second
    return lead / total, math.sqrt(only_first + only_second + 1 - lead**2 / total) / total


def _t_test(mean: float, standard_error: float, degrees_of_freedom: int) -> tuple[Interval | None, float | None]:
    """Return the 95% interval of a mean, and its two-sided p-value against zero."""
    from scipy.stats import t

    if degrees_of_freedom == 0:
        return None, None
    scale = max(standard_error, _SMALLEST_ERROR)
    low, high = t.interval(0.95, degrees_of_freedom, loc=mean, scale=scale)
    return _clipped(low, high), float(2 * t.sf(abs(mean), degrees_of_freedom, scale=scale))


def _clipped(low: float, high: float) -> Interval:
    return max(-1.0, float(low)), min(1.0, float(high))
