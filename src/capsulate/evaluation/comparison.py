"""Whether a difference in accuracy is real: between two models on the same images, or over folds and seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Z, t_quantile
from capsulate.validation import require

_SURE = 0.05


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    difference: float
    """The first's accuracy less the second's."""
    interval: tuple[float, float] | None
    p_value: float | None
    test: str
    """Which gave `p_value`."""
    only_first: int | None = None
    """Images that only the first gets right."""
    only_second: int | None = None
    mcnemar_p: float | None = None

    @property
    def conclusion(self) -> str:
        points = f"{100 * self.difference:+.2f} points"
        if self.interval is None or self.p_value is None:
            return f"One observation cannot show whether {self.first} and {self.second} differ ({points})."
        low, high = (100 * each for each in self.interval)
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        grounds = f"({points}, 95% interval {low:+.2f} to {high:+.2f}; {self.test}, {chance})"
        if self.p_value >= _SURE:
            return f"{self.first} cannot be told apart from {self.second} {grounds}."
        return f"{self.first} is {'more' if self.difference > 0 else 'less'} accurate than {self.second} {grounds}."


def on_images(first: Predictions, second: Predictions, names: tuple[str, str]) -> Comparison:
    from scipy.stats import binomtest

    same = set(first.classes) == set(second.classes) and np.array_equal(first.names, second.names)
    require(same, "A comparison needs both models' answers on the same images. Compare models of the same classes.")
    gains = first.correct.astype(int) - second.correct
    count, won, lost = len(gains), int((gains > 0).sum()), int((gains < 0).sum())
    mcnemar = float(binomtest(won, won + lost).pvalue) if won + lost else 1.0
    # Agresti and Min (2005) add half an image to each cell, which keeps it from collapsing where few answers differ.
    middle, size = (won - lost) / (count + 2), count + 2
    error = math.sqrt(won + lost + 1 - (won - lost) ** 2 / size) / size
    difference, units = float(gains.mean()), first.units()
    if (groups := int(units.max()) + 1) == count:
        wald = _within(middle, Z * error)
        return Comparison(*names, difference, wald, mcnemar, "McNemar's test", won, lost, mcnemar)
    spread = math.sqrt(np.square(np.bincount(units, gains - difference)).sum() * groups / max(groups - 1, 1)) / count
    interval, chance = _t_test(difference, max(spread, error), groups - 1)
    return Comparison(*names, difference, interval, chance, f"t-test over {groups:,} groups", won, lost, mcnemar)


def over_runs(differences: Sequence[float], overlap: float, names: tuple[str, str]) -> Comparison:
    """Runs that share training images vary too little, which Nadeau and Bengio (2003) correct by `overlap`.

    That is the number of images that each was scored on, over the number of the others.
    """
    count, mean = len(differences), float(np.mean(differences))
    error = math.sqrt(np.var(differences, ddof=1) * (1 / count + overlap)) if count > 1 else math.nan
    test = f"corrected t-test over {count} folds" if overlap else f"paired t-test over {count} seeds"
    return Comparison(*names, mean, *_t_test(mean, error, count - 1), test)


def _t_test(mean: float, error: float, freedom: int) -> tuple[tuple[float, float] | None, float | None]:
    from scipy.special import stdtr

    if not freedom:
        return None, None
    return _within(mean, t_quantile(freedom) * error), float(2 * stdtr(freedom, -abs(mean) / max(error, 1e-12)))


def _within(middle: float, reach: float) -> tuple[float, float]:
    return max(-1.0, middle - reach), min(1.0, middle + reach)
