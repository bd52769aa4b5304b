"""Every figure with its 95% interval. docs/papers.md has the methods.

A figure is a function of weighted sums over images, so all resamples are worked out at once. The tests hold each to
scikit-learn, which would take minutes over a thousand resamples of every class.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsulate.evaluation.predictions import Predictions

Array = NDArray[Any]

BINS = 15  # of equal width, for calibration
Z = 1.959964  # standard errors on each side of a 95% interval
_MOST_RESAMPLES, _LEAST_RESAMPLES = 2000, 200
_MOST_DRAWS, _MOST_SUMS = 5e6, 1e9
_MEANS = {
    "balanced_accuracy": "sensitivity",
    "macro_precision": "precision",
    "macro_specificity": "specificity",
    "macro_f1": "f1",
    "roc_auc": "roc_auc",
    "average_precision": "average_precision",
}


class Metric(NamedTuple):
    """None stands for what is undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None


Metrics = dict[str, Metric]


class _Resamples:
    """Sums over the images as they are, in column 0, and over each resample of their units."""

    def __init__(self, answers: Predictions, with_intervals: bool) -> None:
        self.units = answers.units()
        self.count, random = int(self.units.max()) + 1, np.random.default_rng(0)
        resamples = min(_MOST_DRAWS / self.count, _MOST_SUMS / answers.y_true.size)
        resamples = int(np.clip(resamples, _LEAST_RESAMPLES, _MOST_RESAMPLES)) * (with_intervals and self.count > 1)
        draws = (
            np.bincount(random.integers(self.count, size=self.count), minlength=self.count) for _ in range(resamples)
        )
        self.weights = np.stack([np.ones(self.count), *draws], 1)

    def by_bin(self, bins: Array, count: int, values: Array) -> Array:
        """[count, 1 + resamples], of `values` [N] that fall into `bins` [N]."""
        from scipy.sparse import csr_array

        some = np.flatnonzero(values)
        entries = values[some].astype(float), (bins[some], self.units[some])
        return np.asarray(csr_array(entries, (count, self.count)) @ self.weights)

    def total(self, values: Array) -> Array:
        return np.asarray(self.by_bin(np.zeros(len(values), int), 1, values)[0])

    def calibration_error(self, probabilities: Array, outcomes: Array) -> Array:
        gaps = self.by_bin(bins_of(probabilities), BINS, probabilities - outcomes)
        return np.asarray(np.abs(gaps).sum(0) / self.total(np.ones(len(outcomes))))

    def ranking(self, probabilities: Array, truth: Array) -> tuple[Array, Array]:
        """ROC AUC and average precision. Both change only at the probabilities of the class's own images."""
        levels = np.unique(-probabilities[truth])
        bins = np.searchsorted(levels, -probabilities)
        is_tied = np.append(levels, np.inf)[bins] == -probabilities
        own, others, tied = (self.by_bin(bins, len(levels) + 1, each) for each in (truth, ~truth, ~truth & is_tied))
        found, wrong = own.cumsum(0), others.cumsum(0)
        area = (own * (wrong[-1] - wrong + tied / 2)).sum(0) / (found[-1] * wrong[-1])
        return area, (own * found / np.maximum(found + wrong, 1)).sum(0) / found[-1]

    def percentiles(self, values: Array) -> Metric:
        """Widened as a t-interval is, since plain percentiles are too narrow for few units (Hesterberg 2015)."""
        from scipy.special import ndtr

        others = values[1:][np.isfinite(values[1:])]
        if not np.isfinite(values[0]) or not len(others) or np.ptp(others) < 1e-12:
            return Metric(float(values[0]) if np.isfinite(values[0]) else None)
        tail = ndtr(-np.sqrt(self.count / (self.count - 1)) * t_quantile(self.count - 1))
        low, high = np.quantile(others, [tail, 1 - tail]).tolist()
        return Metric(float(values[0]), min(low, float(values[0])), max(high, float(values[0])))

    def around(self, values: Array) -> Metric:
        """For calibration error, which resampling raises: its percentiles would lie above it."""
        value, low, high = measure = self.percentiles(values)
        if value is None or low is None or high is None:
            return measure
        return Metric(value, max(0.0, value - (high - low) / 2), min(1.0, value + (high - low) / 2))

    def proportion(self, hits: Array, among: Array) -> Metric:
        """Wilson's interval. Groups shrink the count to what their spread is worth (Korn and Graubard 1998)."""
        if not (count := float(among.sum())):
            return Metric(None)
        share, units = float((hits & among).sum()) / count, len(np.unique(self.units[among]))
        if self.weights.shape[1] == 1 and self.count > 1:
            return Metric(share)
        if units < count:
            if units == 1:
                return Metric(share)
            variance = np.nanvar((self.total(hits & among) / self.total(among))[1:]) * units / (units - 1)
            count = min(count, share * (1 - share) / variance) if variance > 1e-15 else units
            count *= (Z / t_quantile(units - 1)) ** 2
        middle, spread = share + Z**2 / (2 * count), Z * np.sqrt(share * (1 - share) / count + (Z / count / 2) ** 2)
        low, high = (float(each / (1 + Z**2 / count)) for each in (middle - spread, middle + spread))
        return Metric(share, min(max(low, 0.0), share), max(min(high, 1.0), share))


def bins_of(probabilities: Array) -> Array:
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], probabilities)


def t_quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def measure(answers: Predictions, with_intervals: bool = True) -> tuple[Metrics, dict[str, Metrics]]:
    """The overall figures, and those of each class."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # 0 / 0 is how a figure is undefined
        return _measure(answers, _Resamples(answers, with_intervals))


def _measure(answers: Predictions, resamples: _Resamples) -> tuple[Metrics, dict[str, Metrics]]:
    truth, decided, everyone = answers.y_true, answers.y_pred, np.ones(len(answers), bool)
    probabilities, images = answers.probabilities.astype(float), resamples.total(everyone)
    hits, true, said = (np.stack(list(map(resamples.total, each.T))) for each in (truth & decided, truth, decided))
    excess = images * hits - true * said  # over what chance would get right
    by_class = {
        "precision": hits / said,
        "sensitivity": hits / true,
        "specificity": 1 - (said - hits) / (images - true),
        "f1": 2 * hits / (true + said),
        "mcc": excess / np.sqrt(true * said * (images - true) * (images - said)),
        "kappa": 2 * excess / (true * (images - said) + said * (images - true)),
    } | {name: np.full_like(hits, np.nan) for name in ("roc_auc", "average_precision", "calibration_error")}
    if is_known := np.isfinite(probabilities).all():
        for label, pair in enumerate(zip(probabilities.T, truth.T, strict=True)):
            by_class["roc_auc"][label], by_class["average_precision"][label] = resamples.ranking(*pair)
            by_class["calibration_error"][label] = resamples.calibration_error(*pair)

    overall = {name: np.nanmean(by_class[source], 0) for name, source in _MEANS.items()}
    shares = {"accuracy": answers.correct}
    if answers.multilabel:
        overall |= {name: np.nanmean(by_class[name], 0) for name in ("mcc", "kappa", "calibration_error")}
        overall["micro_f1"] = 2 * hits.sum(0) / (true + said).sum(0)
        ranks, count = (-probabilities).argsort(1).argsort(1), truth.sum(1)
        found = (truth & (ranks < count[:, None])).sum(1)
        shares["top_match"], overall["top_recall"] = found == count, resamples.total(found) / resamples.total(count)
    else:
        spreads = (images**2 - (true**2).sum(0)) * (images**2 - (said**2).sum(0))
        overall["mcc"] = excess.sum(0) / np.sqrt(spreads)
        overall["kappa"] = excess.sum(0) / (images**2 - (true * said).sum(0))
        overall["calibration_error"] = (
            resamples.calibration_error(probabilities[decided], answers.correct) if is_known else images * np.nan
        )

    def with_interval(name: str, values: Array) -> Metric:
        return resamples.around(values) if name == "calibration_error" else resamples.percentiles(values)

    classes = {}
    for label, name in enumerate(answers.classes):
        own, chosen = truth[:, label], decided[:, label]
        ratios = {"precision": (own, chosen), "sensitivity": (chosen, own), "specificity": (~chosen, ~own)}
        classes[name] = {
            key: resamples.proportion(*ratios[key]) if key in ratios else with_interval(key, values[label])
            for key, values in by_class.items()
        }
    figures = {name: resamples.proportion(values, everyone) for name, values in shares.items()}
    return figures | {name: with_interval(name, values) for name, values in overall.items()}, classes
